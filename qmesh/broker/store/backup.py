"""The log up to a checkpoint, as a tar archive.

A log that has lost its end looks like an older one. So the archive opens with a stub under the name of its last
segment, which no store accepts, and only its last member, that segment's header and checkpoint, replaces the stub.
"""

from collections.abc import Iterator
from contextlib import closing

import msgspec

from qmesh.broker.store.errors import DamageError
from qmesh.broker.store.segments import Segment, Segments

PIECE_BYTES = 1 << 20
_STUB = b"This backup was cut off before its end, and can't be used. Take another.\n"
_BLOCK_BYTES = 512
_TRAILER = bytes(2 * _BLOCK_BYTES)


class Pin(msgspec.Struct):
    """Keeps compaction off the segments that begin from `start` to `last`."""

    last: int
    last_bytes: int
    """The size of that segment's header and checkpoint."""
    start: int = 0

    @property
    def bases(self) -> range:
        return range(self.start, self.last + 1)


class Archive:
    """Yields a backup in pieces, and releases each segment from the pin once it is read. All its calls block."""

    def __init__(self, segments: Segments, pin: Pin, time_seconds: int) -> None:
        self._disk = segments.disk
        self._pin = pin
        self._time_seconds = time_seconds
        last = Segment(pin.last)
        self._members = [(each, segments.size(each)) for each in segments.all() if each.base < pin.last]
        self._members.append((last, pin.last_bytes))
        self._opening = self._header("log") + self._header(last.name, len(_STUB)) + _STUB + _padding(len(_STUB))
        member_bytes = sum(_BLOCK_BYTES + size + len(_padding(size)) for _, size in self._members)
        self.size = len(self._opening) + member_bytes + len(_TRAILER)

    def __iter__(self) -> Iterator[bytes]:
        between = self._opening
        for segment, size in self._members:
            self._pin.start = segment.base
            between += self._header(segment.name, size)
            for place in range(0, size, PIECE_BYTES):
                yield between + self._read(segment, place, min(PIECE_BYTES, size - place))
                between = b""
            between = _padding(size)
        yield between + _TRAILER

    def _read(self, segment: Segment, place: int, size: int) -> bytes:
        with closing(self._disk.open(segment.name)) as file:
            data = file.read(place, size)
        if len(data) < size:
            raise DamageError(self._disk.path(segment.name), place + len(data), "the file is cut short")
        return data

    def _header(self, name: str, size: int | None = None) -> bytes:
        """The tar header of a file, or with no size that of a folder."""
        import tarfile

        info = tarfile.TarInfo(name)
        info.mtime = self._time_seconds
        info.type, info.mode, info.size = (
            (tarfile.DIRTYPE, 0o700, 0) if size is None else (tarfile.REGTYPE, 0o600, size)
        )
        return info.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % _BLOCK_BYTES)
