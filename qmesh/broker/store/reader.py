"""Reads messages back from segments. Every call blocks, so none is made on the core's loop."""

import struct
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from qmesh.broker.messages.cache import weight
from qmesh.broker.messages.message import Message
from qmesh.broker.store import records
from qmesh.broker.store.disk import IFile
from qmesh.broker.store.errors import DamageError
from qmesh.broker.store.index import BY_POSITION, ROW, BadIndexError, Index, Row, collect_rows
from qmesh.broker.store.ranges import to_bounds
from qmesh.broker.store.segments import HEADER_BYTES, Segment, Segments
from qmesh.broker.store.state import Entry, Extent, Stream

_DIRECTORY_BYTES_CACHED = 16 << 20
_UNSAVED_INDEXES_CACHED = 3  # these are whole, since a full disk had no room for them
_FANOUT_STREAMS_MIN = 256
_FANOUT_BYTES_CACHED = 4 << 20
_OPEN_FILES_MAX = 32
_SPAN_BYTES = 1 << 20
_GAP_BYTES = 16 << 10  # reading this much in vain is cheaper than another system call
_MESSAGE = int(records.Kind.MESSAGE)
_position, _place = itemgetter(1), itemgetter(2)


class ExtentSlice(NamedTuple):
    """Some entries of one extent, described so that another thread can find them."""

    stream_id: int
    segment: int
    offsets: Sequence[range]
    rows: bytes | None

    @classmethod
    def of(cls, stream_id: int, extent: Extent, offsets: Sequence[range]) -> "ExtentSlice":
        rows = extent.rows
        if rows is None:
            return cls(stream_id, extent.segment, offsets, None)
        parts = [
            rows[(each.start - extent.first) * ROW.size : (each.stop - extent.first) * ROW.size] for each in offsets
        ]
        return cls(stream_id, extent.segment, offsets, b"".join(parts))

    def reaches(self, position: int) -> bool:
        """Whether it has an entry at or after a position in a segment that isn't indexed yet."""
        return bool(self.rows and ROW.unpack_from(self.rows, len(self.rows) - ROW.size)[1] >= position)


def slices_of(stream: Stream, offsets: Sequence[int]) -> list[ExtentSlice]:
    """Split ascending offsets into one slice for each extent that has some of them."""
    slices, start = [], 0
    while start < len(offsets):
        if (extent := stream.extent_at(offsets[start])) is None:
            start += 1
            continue
        end = bisect_left(offsets, extent.end, start)
        ranges = [range(offsets[start], offsets[end - 1] + 1)]
        if len(ranges[0]) != end - start:
            bounds = to_bounds(offsets[start:end])
            ranges = list(map(range, bounds[::2], bounds[1::2]))
        slices.append(ExtentSlice.of(stream.id, extent, ranges))
        start = end
    return slices


class Plan(NamedTuple):
    """Where the entries of one read lie."""

    parts: list[tuple[Segment, list[Row]]]
    size: int


class OpenFiles:
    """The files of one read. Within `with`, which may be nested, each is opened once and compaction replaces none."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._files: dict[str, IFile] = {}
        self._depth = 0

    def __enter__(self) -> None:
        self._segments.reading.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        try:
            if not self._depth:
                self.close()
        finally:
            self._segments.reading.release()

    def open(self, name: str) -> IFile:
        if (file := self._files.get(name)) is None:
            if len(self._files) >= _OPEN_FILES_MAX:
                self.close()
            file = self._files[name] = self._segments.disk.open(name)
        return file

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class _FanoutCache:
    """Recently read messages that many streams share, by position.

    Such a record lists all those streams, so to read it again for each would cost the square of their number.
    """

    def __init__(self) -> None:
        self.messages: OrderedDict[int, Message] = OrderedDict()
        self._size = 0

    def add(self, message: Message) -> None:
        self.messages[message.position] = replace(message)
        self._size += weight([message])
        while self._size > _FANOUT_BYTES_CACHED:
            self._size -= weight([self.messages.popitem(last=False)[1]])


class Reader:
    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._disk = segments.disk
        self._indexes: dict[bytes, Index] = {}  # by the segment's salt, the least recently used first
        self._fanout_cache = _FanoutCache()
        self.files = OpenFiles(segments)

    def write_index(self, base: int, rows: Mapping[int, bytearray]) -> None:
        """Save the rows that were collected while a segment was written."""
        with self._segments.reading:
            segment = self._segments.file_for(base)
            if segment is not None and not segment.packed:
                self._indexes.pop(segment.salt, None)
                Index.build(self._disk, segment, rows).save()

    def rows(self, extent_slice: ExtentSlice) -> list[Row]:
        """The index rows of a slice, without entries that were settled and compacted away since it was made."""
        with self.files:
            segment = self._segments.file_for(extent_slice.segment)
            return self._rows(segment, extent_slice) if segment else []

    def plan(self, slices: Sequence[ExtentSlice], bytes_max: int) -> Plan:
        """Look up entries until they reach `bytes_max`. The plan holds for as long as the caller is within `files`."""
        parts, size = [], 0
        for extent_slice in slices:
            if (segment := self._segments.file_for(extent_slice.segment)) is None:
                continue
            parts.append((segment, rows := self._rows(segment, extent_slice)))
            for count, row in enumerate(rows, 1):
                size += row[3] if row[3] == row[6] else _shared_size(row)
                if size >= bytes_max:
                    del rows[count:]
                    return Plan(parts, size)
        return Plan(parts, size)

    def read_together(self, plans: Sequence[Plan]) -> dict[int, Message]:
        """The messages of several plans, by position. One queue's lie far apart, but often next to another's."""
        wanted: dict[Segment, dict[int, Row]] = defaultdict(dict)
        for plan in plans:
            for segment, rows in plan.parts:
                wanted[segment].update(zip(map(_position, rows), rows, strict=True))
        messages: dict[int, Message] = {}
        for segment, by_position in wanted.items():
            with suppress(Exception):  # `entries` raises it again, for only the plans that it concerns
                for row, message in self._decode(segment, sorted(by_position.values(), key=_place)):
                    messages[row[1]] = message
        return messages

    def entries(self, plan: Plan, known: Mapping[int, Message]) -> list[Entry]:
        """Read what is not `known`, within `files`. Damage raises only if nothing could be read before it."""
        entries: list[Entry] = []
        try:
            for segment, rows in plan.parts:
                if known and all(row[1] in known for row in rows):
                    entries += [(row[0], replace(known[row[1]])) for row in rows]
                else:
                    for row, message in self._decode(segment, rows):
                        entries.append((row[0], message))
        except DamageError:
            if not entries:
                raise
        return entries

    def targets_at(self, position: int) -> Sequence[tuple[int, int]]:
        """The (stream id, offset) pairs of what looks like a message at a position that anyone may have named."""
        with self.files:
            segment = self._segments.holding(position)
            if segment is None:
                return []
            place = position - segment.base
            if segment.packed:
                rows = self.packed_rows(segment, BY_POSITION, [range(position, position + 1)])
                if not rows:
                    return []
                place = ROW.unpack(rows)[2]
            with closing(self._disk.open(segment.name)) as file:
                head = file.read(place, records.HEADER.size) if place < file.size() else b""
                if len(head) < records.HEADER.size:
                    return []
                _, length, named, kind = records.HEADER.unpack(head)
                if (named, kind) != (position, records.Kind.MESSAGE):
                    return []
                data = memoryview(file.read(place, min(length, file.size())))
            try:
                return records.decode_metadata(data, 0)[3] if records.check(data, 0) else []
            except struct.error:  # a look-alike inside another message
                return []

    def raw_records(self, segment: Segment, file: IFile, rows: Sequence[Row]) -> Iterator[tuple[memoryview, int, Row]]:
        """Each row's record, checked, as the bytes around it and its place in them."""
        for data, start, span in _spans(file, rows):
            view = memoryview(data)
            for row in span:
                if records.check(view, row[2] - start) != (row[3], row[1], _MESSAGE):
                    what = f"the message at position {row[1]} fails its checksum"
                    raise DamageError(self._disk.path(segment.name), row[2], what)
                yield view, row[2] - start, row

    def _rows(self, segment: Segment, extent_slice: ExtentSlice) -> list[Row]:
        if extent_slice.rows is not None and not segment.packed:
            return list(ROW.iter_unpack(extent_slice.rows))
        return list(ROW.iter_unpack(self.packed_rows(segment, extent_slice.stream_id, extent_slice.offsets)))

    def _decode(self, segment: Segment, rows: Sequence[Row]) -> Iterator[tuple[Row, Message]]:
        cached = self._fanout_cache.messages
        known = {row[1]: cached[row[1]] for row in rows if row[1] in cached} if cached else {}
        unknown = [row for row in rows if row[1] not in known] if known else rows
        read = self.raw_records(segment, self.files.open(segment.name), unknown) if unknown else iter(())
        for row in rows:
            if row[1] in known:
                message = replace(known[row[1]])
            else:
                data, place, _ = next(read)
                message = records.decode_message(data, place, row[3], row[1])
                if row[3] >= _FANOUT_STREAMS_MIN * row[6]:
                    self._fanout_cache.add(message)
            yield row, message

    def packed_rows(self, segment: Segment, stream_id: int, offsets: Sequence[range]) -> bytes:
        """Some of a stream's rows in a segment's index, which is rebuilt if need be. Call it within `files`."""
        cached = self._indexes.pop(segment.salt, None)
        try:
            index = cached or Index.read(self._disk, segment)
            rows = index.rows(stream_id, offsets, self.files.open)
        except BadIndexError:
            self.files.close()  # the index file is about to be replaced
            index = self._rebuild_index(segment)
            rows = index.rows(stream_id, offsets, self.files.open)
            index.save()
        if index is not cached:
            self._make_room()
        self._indexes[segment.salt] = index
        return rows

    def _make_room(self) -> None:
        """Forget the indexes of segments that are gone, and the least recently used."""
        size = unsaved_count = 0
        for index in reversed(list(self._indexes.values())):
            size += len(index.directory)
            unsaved_count += index.in_memory
            is_too_much = size > _DIRECTORY_BYTES_CACHED or (
                index.in_memory and unsaved_count >= _UNSAVED_INDEXES_CACHED
            )
            if is_too_much or self._segments.holding(index.segment.base) is not index.segment:
                del self._indexes[index.segment.salt]

    def _rebuild_index(self, segment: Segment) -> Index:
        with closing(self._disk.open(segment.name)) as file:
            data = file.read(0, file.size())
        rows, end = collect_rows(segment, memoryview(data), HEADER_BYTES)
        if end < len(data):
            raise DamageError(self._disk.path(segment.name), end, "a record fails its checksum")
        return Index.build(self._disk, segment, rows)


def _shared_size(row: Row) -> int:
    """About the length of a record that several streams share, without its list of them."""
    _, _, _, length, _, body_bytes, stored_bytes = row
    return max(length - records.TARGET.size * (length // stored_bytes), body_bytes + stored_bytes)


def _spans(file: IFile, rows: Sequence[Row]) -> Iterator[tuple[bytes, int, Sequence[Row]]]:
    """Read neighbouring records together."""
    first = 0
    start = end = rows[0][2]
    for at, (_, _, place, length, _, _, _) in enumerate(rows):
        if place - end > _GAP_BYTES or end - start > _SPAN_BYTES:
            yield file.read(start, end - start), start, rows[first:at]
            first, start = at, place
        end = place + length
    yield file.read(start, end - start), start, rows[first:]
