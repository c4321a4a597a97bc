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
class Run:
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
    runs: list[Run] = attrs.Factory(list)
    """In order, leaving out sealed runs with nothing live."""
    open_run: Run | None = None

    @property
    def first_offset(self) -> int:
        """The lowest live offset, or `next_offset`."""
        return next((live.start for live in self.live_ranges()), self.next_offset)

    @property
    def live_count(self) -> int:
        return sum(run.live_count for run in self.runs)

    @property
    def live_bytes(self) -> int:
        """About how much of the log it holds."""
        return sum(run.bytes_of(run.live_count) for run in self.runs)

    def _index_from(self, offset: int) -> int:
        return bisect_right(self.runs, offset, key=attrgetter("end"))

    def run_at(self, offset: int) -> Run | None:
        at = self._index_from(offset)
        return self.runs[at] if at < len(self.runs) and self.runs[at].first <= offset else None

    def is_live(self, offset: int) -> bool:
        run = self.run_at(offset)
        return run is not None and offset not in run.settled

    def is_all_live(self, start: int, end: int) -> bool:
        for live in self.live_ranges(start):
            if live.start != start or live.stop >= end:
                return live.start == start
            start = live.stop
        return False

    def live_ranges(self, start: int = 0) -> Iterator[range]:
        for at in range(self._index_from(start), len(self.runs)):
            yield from self.runs[at].live_ranges(start)

    def live_offsets(self, start: int, count_max: int) -> list[int]:
        return list(islice(chain.from_iterable(self.live_ranges(start)), count_max))

    def settle(self, start: int, end: int) -> int:
        """Returns about how many bytes that frees."""
        freed_bytes = 0
        at = self._index_from(start)
        while at < len(self.runs) and (run := self.runs[at]).first < end:
            count = run.settled.add(max(start, run.first), min(end, run.end))
            run.settled_count += count
            freed_bytes += run.bytes_of(count)
            if run.live_count or run is self.open_run:
                at += 1
            else:
                del self.runs[at]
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
        run = stream.open_run
        if run is None:
            run = stream.open_run = Run(self.segment, offset, offset, time_ms, time_ms, rows=bytearray())
            stream.runs.append(run)
            self._written.append(stream)
        if time_ms > run.newest_ms:
            run.newest_ms = time_ms
        rows, segment, record_bytes = run.rows, run.segment, run.record_bytes
        assert rows is not None
        for position, length, body_bytes in placed:
            rows += _pack_row(offset, position, position - segment, length, time_ms, body_bytes)
            record_bytes += length // sharers
            offset += 1
        stream.next_offset = run.end = offset
        run.record_bytes = record_bytes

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
                stream.runs.clear()
            case Kind.PUT, (table, key, value):
                self.tables.setdefault(table, {})[tuple(key)] = value
            case Kind.DELETE, (table, key):
                del self.tables[table][tuple(key)]

    def seal(self, next_segment: int) -> dict[int, Run]:
        """End the open runs, and return those with something live, by stream id."""
        sealed = {}
        for stream in self._written:
            run, stream.open_run = stream.open_run, None
            if run is not None and stream.runs:
                if run.live_count:
                    sealed[stream.id] = run
                else:
                    stream.runs.pop()
        self._written = []
        self.segment = next_segment
        return sealed
