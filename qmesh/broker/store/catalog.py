"""What the log adds up to: which entries of which streams are live, and the tables. A checkpoint is a copy of it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import attrs

from qmesh.broker.store.index import ROW
from qmesh.broker.store.ranges import RangeSet
from qmesh.broker.store.records import Kind, Placed

Key = tuple[str | int | bytes, ...]

_pack_row = ROW.pack


@attrs.define(eq=False)
class Extent:
    """The consecutive entries of one stream that were written to one segment."""

    segment: int
    """The position at which that segment began."""
    first: int
    end: int
    oldest_ms: int
    newest_ms: int
    record_bytes: int = 0
    """A record that several streams share counts for its share in each."""
    settled_count: int = 0
    settled: RangeSet = attrs.Factory(RangeSet)
    rows: bytearray | None = None
    """Its part of the index, until that is in a file."""

    @property
    def live_count(self) -> int:
        return self.end - self.first - self.settled_count

    def bytes_of(self, count: int) -> int:
        """About how much of the log `count` of its entries take."""
        return self.record_bytes * count // (self.end - self.first)

    def live_ranges(self, start: int = 0) -> Iterator[range]:
        return self.settled.gaps(max(start, self.first), self.end)


@attrs.define(eq=False)
class Stream:
    """A numbered sequence of messages. An entry is live until it is settled."""

    id: int
    durable: bool
    next_offset: int = 0
    has_ttls: bool = False
    """Whether any of its messages ever had a TTL."""
    extents: list[Extent] = attrs.Factory(list)
    """In order, leaving out sealed extents with nothing live."""
    open_extent: Extent | None = None

    @property
    def first_offset(self) -> int:
        """The lowest live offset, or `next_offset`."""
        return next((live.start for live in self.live_ranges()), self.next_offset)

    @property
    def live_count(self) -> int:
        return sum(extent.live_count for extent in self.extents)

    @property
    def live_bytes(self) -> int:
        """About how much of the log it holds."""
        return sum(extent.bytes_of(extent.live_count) for extent in self.extents)

    def _index_from(self, offset: int) -> int:
        return bisect_right(self.extents, offset, key=attrgetter("end"))

    def extent_at(self, offset: int) -> Extent | None:
        at = self._index_from(offset)
        return self.extents[at] if at < len(self.extents) and self.extents[at].first <= offset else None

    def is_live(self, offset: int) -> bool:
        extent = self.extent_at(offset)
        return extent is not None and offset not in extent.settled

    def is_all_live(self, start: int, end: int) -> bool:
        for live in self.live_ranges(start):
            if live.start != start or live.stop >= end:
                return live.start == start
            start = live.stop
        return False

    def live_ranges(self, start: int = 0) -> Iterator[range]:
        for at in range(self._index_from(start), len(self.extents)):
            yield from self.extents[at].live_ranges(start)

    def live_offsets(self, start: int, count_max: int) -> list[int]:
        return list(islice(chain.from_iterable(self.live_ranges(start)), count_max))

    def settle(self, start: int, end: int) -> int:
        """Returns about how many bytes that frees."""
        freed_bytes = 0
        at = self._index_from(start)
        while at < len(self.extents) and (extent := self.extents[at]).first < end:
            count = extent.settled.add(max(start, extent.first), min(end, extent.end))
            extent.settled_count += count
            freed_bytes += extent.bytes_of(count)
            if extent.live_count or extent is self.open_extent:
                at += 1
            else:
                del self.extents[at]
        return freed_bytes


class Catalog:
    """Changed by the same calls while the broker runs and while recovery replays the log."""

    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.tables: dict[str, dict[Key, Any]] = {}
        self.next_stream_id = 1
        self.freed_bytes = 0
        """About how much has been settled since the store was opened."""
        self.segment = 0
        """Where the segment being written began."""
        self._written: list[Stream] = []

    def add(self, stream: Stream, placed: Sequence[Placed], sharers: int, time_ms: int) -> None:
        """Enter messages at the end of a stream. Each record belongs to that many `sharers`."""
        offset = stream.next_offset
        extent = stream.open_extent
        if extent is None:
            extent = stream.open_extent = Extent(self.segment, offset, offset, time_ms, time_ms, rows=bytearray())
            stream.extents.append(extent)
            self._written.append(stream)
        if time_ms > extent.newest_ms:
            extent.newest_ms = time_ms
        rows, segment, record_bytes = extent.rows, extent.segment, extent.record_bytes
        assert rows is not None
        for position, length, body_bytes in placed:
            rows += _pack_row(offset, position, position - segment, length, time_ms, body_bytes)
            record_bytes += length // sharers
            offset += 1
        stream.next_offset = extent.end = offset
        extent.record_bytes = record_bytes

    def apply(self, kind: int, fields: Sequence[Any]) -> None:
        match kind, fields:
            case Kind.SETTLE, (stream_id, bounds):
                for start, end in zip(bounds[::2], bounds[1::2], strict=True):
                    self.freed_bytes += self.streams[stream_id].settle(start, end)
            case Kind.CREATE_STREAM, (stream_id, durable):
                self.streams[stream_id] = Stream(stream_id, durable)
                self.next_stream_id = stream_id + 1
            case Kind.DROP_STREAM, (stream_id,):
                stream = self.streams.pop(stream_id)
                self.freed_bytes += stream.live_bytes
                stream.extents.clear()
            case Kind.PUT, (table, key, value):
                self.tables.setdefault(table, {})[tuple(key)] = value
            case Kind.DELETE, (table, key):
                del self.tables[table][tuple(key)]

    def seal(self, next_segment: int) -> dict[int, Extent]:
        """End the open extents, and return those with something live, by stream id."""
        sealed = {}
        for stream in self._written:
            extent, stream.open_extent = stream.open_extent, None
            if extent is not None and stream.extents:
                if extent.live_count:
                    sealed[stream.id] = extent
                else:
                    stream.extents.pop()
        self._written = []
        self.segment = next_segment
        return sealed
