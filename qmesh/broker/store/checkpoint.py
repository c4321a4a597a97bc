"""The body of a checkpoint record: a MessagePack array of binary parts, each of which holds one MessagePack value.

    head | pages of streams | changes to tables, as [table, rows to put, keys to delete], to be applied in order

Parts are kept from one checkpoint to the next. So only what has changed is encoded again, a slice in each turn of the
core's loop, and no single call holds the interpreter for long.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any

import msgspec
from msgspec import Raw, Struct, msgpack

from qmesh.broker.store.ranges import RangeSet
from qmesh.broker.store.state import Extent, Key, StoreState, Stream

_PAGE_STREAMS = 128
_SLICE_EXTENTS = 16384
_STREAM_EXTENTS = 8  # what a stream itself counts for
_SLICE_ROWS = 4096
_PART_ROWS_MIN = 64  # what a part counts for, so that a table doesn't end up in thousands of tiny ones
_FORMAT_1_START = b"\x93"  # an array of three, where format 2 always writes an `_array_header`


class Head(Struct, array_like=True):
    next_stream_id: int
    page_count: int


class SavedExtent(Struct, array_like=True, gc=False):
    segment: int
    first: int
    end: int
    oldest_ms: int
    newest_ms: int
    live_count: int
    body_bytes: int
    live_bytes: int
    estimated: bool
    settled: tuple[int, ...]

    def load(self) -> Extent:
        places, times = (self.segment, self.first, self.end), (self.oldest_ms, self.newest_ms)
        return Extent(*places, *times, estimated=self.estimated, settled=RangeSet.of(self.settled))

    def live_ranges(self) -> list[range]:
        return (
            list(RangeSet.of(self.settled).gaps(self.first, self.end))
            if self.settled
            else [range(self.first, self.end)]
        )


class SavedStream(Struct, array_like=True, gc=False):
    id: int
    durable: bool
    next_offset: int
    has_ttls: bool
    extents: tuple[SavedExtent, ...]


_Format1Stream = tuple[int, bool, int, bool, list[tuple[int, int, int, int, int, int, int, tuple[int, ...]]]]
_decode_format_1 = msgpack.Decoder(tuple[int, list[_Format1Stream], Raw]).decode
_decode_parts = msgpack.Decoder(list[memoryview]).decode
_encode = msgpack.encode
load_page = msgpack.Decoder(list[SavedStream]).decode


class _SavedTable(msgspec.Struct):
    parts: list[bytes] = msgspec.field(default_factory=list)
    row_count: int = 0
    """How many rows those parts hold, counting rows that later parts replace."""
    pending: list[Key] = msgspec.field(default_factory=list)


class Checkpointer:
    """Makes checkpoints. It keeps an encoded copy of the store's state, and encodes again only what has changed."""

    def __init__(self, state: StoreState) -> None:
        self._state = state
        self._pages: dict[int, dict[int, bytes]] = defaultdict(dict)
        self._page_parts: dict[int, bytes] = {}  # of the pages that have not changed since they were joined
        self._tables: dict[str, _SavedTable] = defaultdict(_SavedTable)
        self._pace = 1  # slices in a turn
        self._pending_max: int | None = None  # with more than this to do, the last turn didn't gain enough
        state.changed_streams.update(state.streams)
        for name, rows in state.tables.items():
            self._tables[name].pending = list(rows)

    def collect_rows(self) -> None:
        """Take over the keys of changed rows. Call it now and then, so that those of deleted rows don't pile up."""
        for name, keys in self._state.changed_rows.items():
            rows, saved = self._state.tables[name], self._tables[name]
            saved.pending += keys
            if len(rows) <= _SLICE_ROWS or saved.row_count + len(saved.pending) > 2 * len(rows):
                self._tables[name] = _SavedTable(pending=list(rows))
        self._state.changed_rows.clear()

    def prepare(self) -> bool:
        """Encode a slice of the changes, and return whether that was all.

        The slice doubles whenever new changes undo half of the last, so it finishes however busy the broker is.
        """
        self.collect_rows()
        before = self._count_pending()
        if self._pending_max is not None and before > self._pending_max:
            self._pace *= 2
        self._encode_streams(self._pace * _SLICE_EXTENTS)
        self._encode_rows(self._pace * _SLICE_ROWS)
        left = self._count_pending()
        self._pending_max = (before + left) // 2
        return not left

    def take(self) -> list[bytes]:
        """The pieces of a checkpoint's body. It does at once whatever `prepare` has not done."""
        while not self.prepare():
            pass
        self._pace, self._pending_max = 1, None
        table_parts = [part for table in self._tables.values() for part in table.parts]
        head = _encode(_encode(Head(self._state.next_stream_id, len(self._pages))))
        pieces = [_array_header(1 + len(self._pages) + len(table_parts)), head]
        for number, page in self._pages.items():
            if number not in self._page_parts:
                self._page_parts[number] = _encode(b"".join([_array_header(len(page)), *page.values()]))
            pieces.append(self._page_parts[number])
        return pieces + table_parts

    def _count_pending(self) -> int:
        return len(self._state.changed_streams) + sum(len(table.pending) for table in self._tables.values())

    def _encode_streams(self, budget: int) -> None:
        changed, streams = self._state.changed_streams, self._state.streams
        while changed and budget > 0:
            stream_id = changed.pop()
            page = self._pages[stream_id // _PAGE_STREAMS]
            self._page_parts.pop(stream_id // _PAGE_STREAMS, None)
            if (stream := streams.get(stream_id)) is None:
                page.pop(stream_id, None)
                if not page:
                    del self._pages[stream_id // _PAGE_STREAMS]
            else:
                page[stream_id] = _encode_stream(stream)
                budget -= len(stream.extents)
            budget -= _STREAM_EXTENTS

    def _encode_rows(self, budget: int) -> None:
        for name, saved in self._tables.items():
            rows = self._state.tables[name]
            while saved.pending and budget > 0:
                keys = saved.pending[:_SLICE_ROWS]
                del saved.pending[:_SLICE_ROWS]
                deleted = list(filterfalse(rows.__contains__, keys))
                kept = list(filter(rows.__contains__, keys)) if deleted else keys
                changes = name, dict(zip(kept, map(rows.__getitem__, kept), strict=True)), deleted
                saved.parts.append(_encode(_encode(changes)))
                saved.row_count += max(len(keys), _PART_ROWS_MIN)
                budget -= len(keys)


def _encode_stream(stream: Stream) -> bytes:
    extents = [extent.encoded or _encode_extent(extent) for extent in stream.extents if extent.live_count]
    fields = _encode((stream.id, stream.durable, stream.next_offset, stream.has_ttls, None))[:-1]  # without the nil
    return b"".join([fields, _array_header(len(extents)), *extents])


def _encode_extent(extent: Extent) -> bytes:
    places, times = (extent.segment, extent.first, extent.end), (extent.oldest_ms, extent.newest_ms)
    totals = extent.live_count, extent.body_bytes, extent.live_bytes
    extent.encoded = _encode((*places, *times, *totals, extent.estimated, extent.settled.bounds))
    return extent.encoded


def _array_header(count: int) -> bytes:
    return b"\xdd" + count.to_bytes(4, "big")


def save_state(state: StoreState) -> list[bytes]:
    return Checkpointer(state).take()


def load_state(body: memoryview) -> StoreState:
    if body[:1] == _FORMAT_1_START:
        return _load_format_1(body)
    state = StoreState()
    head, pages, table_parts = _split(body)
    state.next_stream_id = head.next_stream_id
    for page in pages:
        _add_streams(state, load_page(page))
    state.streams = {stream_id: state.streams[stream_id] for stream_id in sorted(state.streams)}
    for part in table_parts:
        name, changed, deleted = msgpack.decode(part)
        rows = state.tables.setdefault(name, {})
        rows.update(changed)
        for key in deleted:
            rows.pop(tuple(key), None)
    return state


def stream_pages(body: memoryview) -> list[bytes]:
    """A checkpoint's pages, for `load_page`. A page whose streams don't change has the same bytes in the next."""
    if body[:1] == _FORMAT_1_START:
        body = memoryview(b"".join(save_state(_load_format_1(body))))
    return [bytes(page) for page in _split(body)[1]]


def _split(body: memoryview) -> tuple[Head, list[memoryview], list[memoryview]]:
    first, *parts = _decode_parts(body)
    head = msgpack.decode(first, type=Head)
    return head, parts[: head.page_count], parts[head.page_count :]


def _add_streams(state: StoreState, streams: Iterable[SavedStream]) -> None:
    for each in streams:
        stream = state.streams[each.id] = Stream(each.id, each.durable, each.next_offset, each.has_ttls)
        for saved in each.extents:
            stream.extents.append(extent := saved.load())
            stream.adjust(extent, saved.live_count, saved.body_bytes, saved.live_bytes)
            if saved.estimated:
                state.estimated_streams.add(each.id)


def _load_format_1(body: memoryview) -> StoreState:
    """Format 1 stored [next stream id, streams, tables], and one size for each extent, settled entries included."""

    def convert(segment: int, first: int, end: int, *rest: Any) -> SavedExtent:
        oldest_ms, newest_ms, record_bytes, settled_count, settled = rest
        count = end - first - settled_count
        size = record_bytes * count // (end - first)
        return SavedExtent(segment, first, end, oldest_ms, newest_ms, count, size, size, True, settled)

    state = StoreState()
    state.lacks_body_bytes = True
    state.next_stream_id, streams, tables = _decode_format_1(body)
    state.tables = msgpack.decode(tables)
    _add_streams(state, (SavedStream(*each[:4], tuple(convert(*old) for old in each[4])) for each in streams))
    return state
