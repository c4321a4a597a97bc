"""Reads the leader's files for its followers, while compaction goes on beside it."""

from collections.abc import Callable, Collection
from contextlib import closing
from typing import TypeVar

from twisted.internet.defer import Deferred

from qmesh.broker.store.segments import Segment, Segments
from qmesh.replication.checksums import read_piece
from qmesh.replication.context import NodeContext
from qmesh.replication.messages import SegmentFile

T = TypeVar("T")


class CompactedError(Exception):
    """Compaction has replaced or deleted the segment, so the plan that named it is out of date."""


class LeaderFiles:
    def __init__(self, context: NodeContext, segments: Segments, epoch_starts: Collection[int]) -> None:
        self.epoch_starts = epoch_starts
        self._context = context
        self._segments = segments
        self._disk = segments.disk
        self._sizes: dict[Segment, int] = {}  # of closed segments

    def bases(self) -> set[int]:
        return {segment.base for segment in self._segments.all()}

    def bases_at(self, path: str) -> set[int]:
        return {segment.base for segment in self._segments.all() if self._disk.path(segment.name) == path}

    def up_to(self, position: int) -> Deferred[list[SegmentFile]]:
        """The files that hold the log up to a position in the segment that is being written."""
        *closed, last = [segment for segment in self._segments.all() if segment.base < position]

        def describe() -> list[SegmentFile]:
            self._sizes = {each: self._sizes.get(each) or self._size(each) for each in closed}
            indexes = set(self._disk.names("index"))
            files = [
                SegmentFile(each, size, each.index_name in indexes, has_key_index=each.key_index_name in indexes)
                for each, size in self._sizes.items()
            ]
            return [*files, SegmentFile(last, position - last.base)]

        return self._context.run(self._context.workers.read, describe)

    def piece(self, file: SegmentFile, place: int) -> Deferred[bytes]:
        size = self._context.settings.piece_bytes
        return self._read(file.segment, lambda: read_piece(self._disk, file.segment, place, file.size, size))

    def index_piece(self, segment: Segment, place: int, of_keys: bool) -> Deferred[bytes]:
        def read() -> bytes:
            try:
                with closing(self._disk.open(segment.key_index_name if of_keys else segment.index_name)) as file:
                    return file.read(place, self._context.settings.piece_bytes)
            except OSError:
                return b""

        return self._read(segment, read)

    def _size(self, segment: Segment) -> int:
        return self._while_present(segment, lambda: self._segments.size(segment))

    def _read(self, segment: Segment, job: Callable[[], bytes]) -> Deferred[bytes]:
        return self._context.run(self._context.workers.read, lambda: self._while_present(segment, job))

    def _while_present(self, segment: Segment, job: Callable[[], T]) -> T:
        with self._segments.reading:
            if self._segments.holding(segment.base) != segment:
                raise CompactedError
            return job()
