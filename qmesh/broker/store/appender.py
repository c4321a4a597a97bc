"""The writing end of the log on disk. Every call blocks, and is made on the sync thread."""

import errno
from collections.abc import Callable
from contextlib import suppress

from qmesh.broker.store.disk import IFile
from qmesh.broker.store.segments import Segment, Segments, write_draft

_BALLAST = "aside/ballast"
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)


class DiskFullError(Exception):
    """Nothing was written, and it is safe to try again."""


class Appender:
    """Also keeps a ballast file, to delete when something else fills the disk: freeing space takes a few writes."""

    def __init__(self, segments: Segments, ballast_bytes: int, reserve_bytes: int) -> None:
        self._segments = segments
        self._disk = segments.disk
        self._ballast_bytes = ballast_bytes
        self._reserve_bytes = reserve_bytes
        self._has_ballast = False
        self._file: IFile | None = None
        self._synced_bytes = 0

    def start_segment(self, segment: Segment, checkpoint: bytes) -> None:
        self._insist(lambda: write_draft(self._disk, segment, [checkpoint]))
        self._insist(lambda: self._segments.install(segment))  # a longer folder may need a block
        self._disk.sync_folder("log")
        self.close()
        self._file = self._disk.open(segment.name, writable=True)
        self._synced_bytes = self._file.size()

    def append(self, chunks: list[bytes]) -> None:
        file = self._file
        assert file is not None
        data = b"".join(chunks)

        def write() -> None:
            try:
                file.append(data)
            except OSError:
                file.truncate(self._synced_bytes)
                raise

        self._insist(write)
        try:
            file.sync()
        except OSError:
            # The kernel may now show pages as written that never were, and a restart would trust them.
            with suppress(OSError):
                file.truncate(self._synced_bytes)
            raise
        self._synced_bytes += len(data)

    def free_bytes(self, wants_ballast: bool) -> int:
        free_bytes = self._disk.space().free_bytes
        if wants_ballast and not self._has_ballast and free_bytes > self._reserve_bytes + 2 * self._ballast_bytes:
            try:
                self._disk.allocate(_BALLAST, self._ballast_bytes)
                self._has_ballast = True
            except OSError:
                self._disk.delete(_BALLAST)
        return free_bytes

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _insist(self, write: Callable[[], None]) -> None:
        for last_try in (False, True):
            try:
                return write()
            except OSError as error:
                if error.errno not in _OUT_OF_SPACE:
                    raise
                if last_try:
                    raise DiskFullError from error
                self._disk.delete(_BALLAST)
                self._has_ballast = False
