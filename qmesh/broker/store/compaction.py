"""Gives space back by deleting dead segments and packing mostly dead ones.

It works from the disk alone, and drops only what the older of the last two checkpoints shows dead, so the store can
still be rebuilt from that one if the newest is damaged.

Its work follows what is freed. A small file is packed again only with neighbours of about its own size, so a message
that waits while thousands of segments come and go is copied only a few times.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, count

import msgspec
from msgspec import msgpack
from twisted.logger import Logger

from qmesh.broker.store.appender import OUT_OF_SPACE
from qmesh.broker.store.checkpoint import SavedExtent, load_page, stream_pages
from qmesh.broker.store.errors import DamageError
from qmesh.broker.store.index import BY_POSITION, ROW, Index, Row, move_rows, positions_in
from qmesh.broker.store.reader import Reader
from qmesh.broker.store.segments import HEADER_BYTES, Segment, Segments, checkpoint_body, write_draft

_log = Logger()
_WRITE_BYTES = 1 << 20
_BLOCK_BYTES = 4096  # copying less than this costs no less

_decode_extents = msgpack.Decoder(list[tuple[int, SavedExtent]]).decode


class _Live(msgspec.Struct):
    """What a checkpoint shows to be live in one segment."""

    count: int = 0
    stored_bytes: int = 0
    """A lower bound, since it counts only these streams' share of a record that others have settled."""
    extents: dict[int, list[bytes]] = msgspec.field(default_factory=dict)
    """Its extents by page, still encoded: few are ever needed, and decoded they take five times the memory."""


class _LivePart(msgspec.Struct, frozen=True):
    """What one page of a checkpoint adds to a `_Live`."""

    count: int
    stored_bytes: int
    extents: bytes


class _Rows(msgspec.Struct):
    """The index rows of one page's streams in one segment.

    A broadcast has a row for each of its streams, so they stay packed and are handled a column at a time.
    """

    data: bytearray = msgspec.field(default_factory=bytearray)
    parts: list[tuple[int, slice]] = msgspec.field(default_factory=list)
    """Each stream's id, and its part of `data`."""


class _Usage(msgspec.Struct, frozen=True):
    live_count: int
    live_bytes: int
    file_bytes: int

    @property
    def mostly_dead(self) -> bool:
        return self.live_bytes < self.file_bytes // 2


class Compacted(msgspec.Struct):
    """The outcome of one pass of compaction."""

    wants_checkpoint: bool = False
    """Whether another checkpoint would let compaction free more."""
    merged: list[tuple[range, list[int]]] = msgspec.field(default_factory=list)
    """The bases of segments that are now one file, and the streams with entries in it."""


class Compactor:
    def __init__(self, segments: Segments, reader: Reader, segment_bytes: int) -> None:
        self._segments = segments
        self._disk = segments.disk
        self._reader = reader
        self._segment_bytes = segment_bytes
        self._usages: dict[Segment, _Usage] = {}
        self._pages: dict[bytes, dict[int, _LivePart]] = {}  # of the newest checkpoint, which is the older next time
        self.stopping = False

    def run(self, segments: Sequence[Segment], pinned_bases: Sequence[range]) -> Compacted:
        """Make one pass over some segments, which must all be synced."""
        if len(segments) < 3:
            return Compacted()
        *closed, older, newest = segments
        if older.packed:
            return Compacted()
        # Both are read each time, since nothing may be dropped on the word of one that no longer checks out.
        live, live_now = self._read_live(older, closed), self._read_live(newest, segments)
        pinned = {segment for segment in closed if any(segment.base in bases for bases in pinned_bases)}
        kept = pinned | live.keys()
        self._segments.delete([segment for segment in closed if segment not in kept])
        self._usages = {segment: self._usages[segment] for segment in live if segment in self._usages}

        # Copying what consumers are about to finish would be wasted work.
        draining = {segment for segment in live if live_now[segment].count * 2 < live[segment].count}
        for segment in [each for each in closed if each in live and each not in draining and each not in pinned]:
            self._measure_usage(segment, live[segment], is_quiet=live_now[segment].count == live[segment].count)
        compacted = Compacted(wants_checkpoint=bool(draining))
        for group in self._groups([segment for segment in closed if segment in kept], draining | pinned):
            if not self.stopping and (len(group) > 1 or self._worth_packing_alone(group[0])):
                try:
                    compacted.merged.append(self._pack(group, live))
                except DamageError as error:
                    _log.error("Compaction left a segment as it is: {error}", error=error)
                except OSError as error:
                    if error.errno not in OUT_OF_SPACE:
                        raise
                    # A later group may be small enough to fit, and make room for this one.
                    _log.warn("Compaction had no room to pack a segment, and will try again: {error}", error=error)
                    compacted.wants_checkpoint = True
        return compacted

    def _read_live(self, checkpoint: Segment, segments: Sequence[Segment]) -> dict[Segment, _Live]:
        pages = stream_pages(checkpoint_body(self._disk, checkpoint))
        self._pages = {page: self._pages[page] if page in self._pages else _live_by_base(page) for page in pages}
        bases = [segment.base for segment in segments]
        found: dict[Segment, _Live] = defaultdict(_Live)
        for number, by_base in enumerate(self._pages.values()):
            for base, part in sorted(by_base.items()):
                live = found[segments[bisect_right(bases, base) - 1]]
                live.count += part.count
                live.stored_bytes += part.stored_bytes
                live.extents.setdefault(number, []).append(part.extents)
        return found

    def _groups(self, segments: list[Segment], untouchable: set[Segment]) -> Iterator[list[Segment]]:
        """Runs of mostly dead or small segments, each of which may be packed into one file."""
        stack: list[tuple[list[Segment], int]] = []
        for segment in segments:
            usage = None if segment in untouchable else self._usages.get(segment)
            if usage is None or not (usage.mostly_dead or usage.file_bytes < self._segment_bytes // 8):
                yield from (group for group, _ in stack)
                stack = []
                continue
            group, size = [segment], usage.live_bytes
            while stack and stack[-1][1] <= min(max(2 * size, _BLOCK_BYTES), self._segment_bytes // 2 - size):
                earlier, earlier_size = stack.pop()
                group, size = earlier + group, earlier_size + size
            stack.append((group, size))
        yield from (group for group, _ in stack)

    def _worth_packing_alone(self, segment: Segment) -> bool:
        usage = self._usages[segment]
        return usage.mostly_dead and usage.file_bytes - usage.live_bytes > self._segment_bytes // 64

    def _measure_usage(self, segment: Segment, live: _Live, is_quiet: bool) -> None:
        """Measure how much of a segment is live. While consumers work on it, only after they settle an eighth more."""
        last = self._usages.get(segment)
        if self.stopping or (last and live.count >= (last.live_count if is_quiet else last.live_count * 7 / 8)):
            return
        usage = _Usage(live.count, live.stored_bytes, self._segments.size(segment))
        try:
            if usage.mostly_dead:  # by a cheap lower bound, so look closely
                usage = msgspec.structs.replace(
                    usage, live_bytes=sum(row[3] for row in _records(self._rows(segment, live)))
                )
            self._usages[segment] = usage
        except DamageError as error:
            self._usages.pop(segment, None)
            _log.error("Compaction left a segment as it is: {error}", error=error)

    def _rows(self, segment: Segment, live: _Live) -> list[_Rows]:
        pages = []
        for extents in live.extents.values():
            pages.append(page := _Rows())
            with self._reader.files:  # for one page at a time, since consumers' reads wait meanwhile
                for stream_id, offsets in _offsets_by_stream(extents).items():
                    rows = self._reader.packed_rows(segment, stream_id, offsets)
                    if len(rows) != sum(map(len, offsets)) * ROW.size:
                        what = f"messages of stream {stream_id} are missing"
                        raise DamageError(self._disk.path(segment.name), 0, what)
                    page.parts.append((stream_id, slice(len(page.data), len(page.data) + len(rows))))
                    page.data += rows
        return pages

    def _pack(self, group: list[Segment], live: dict[Segment, _Live]) -> tuple[range, list[int]]:
        packed = Segment(group[0].base, packed=True, end=self._segments.end(group[-1]), epoch=group[-1].epoch)
        new_rows: dict[int, bytearray] = defaultdict(bytearray)
        write_draft(self._disk, packed, self._survivors(group, live, new_rows))
        index = Index.build(self._disk, packed, new_rows)
        with self._segments.reading:
            self._segments.install(packed)
            index.save()
        self._disk.sync_folder("log")
        self._segments.delete(group[1:])
        return range(packed.base, packed.end), sorted(new_rows.keys() - {BY_POSITION})

    def _survivors(
        self, group: list[Segment], live: dict[Segment, _Live], new_rows: dict[int, bytearray]
    ) -> Iterator[bytes]:
        """The contents of the packed file. Its index rows are added to `new_rows` on the way."""
        chunk, end = bytearray(), HEADER_BYTES
        for segment in group:
            pages, places = self._rows(segment, live[segment]), {}
            with closing(self._disk.open(segment.name)) as file:
                for data, place, row in self._reader.raw_records(segment, file, _records(pages)):
                    chunk += data[place : place + row[3]]
                    new_rows[BY_POSITION] += ROW.pack(row[1], row[1], end, *row[3:])
                    places[row[1]], end = end, end + row[3]
                    if len(chunk) >= _WRITE_BYTES:
                        yield bytes(chunk)
                        chunk.clear()
            for page in pages:
                move_rows(page.data, places)
                for stream_id, part in page.parts:
                    new_rows[stream_id] += page.data[part]
        yield bytes(chunk)


def _offsets_by_stream(extents: list[bytes]) -> dict[int, list[range]]:
    """The live offsets. A stream has several extents in a file that was packed after the checkpoint was taken."""
    found: dict[int, list[range]] = defaultdict(list)
    for stream_id, extent in chain.from_iterable(map(_decode_extents, extents)):
        earlier, offsets = found[stream_id], extent.live_ranges()
        if earlier and earlier[-1].stop == offsets[0].start:
            offsets[0] = range(earlier.pop().start, offsets[0].stop)
        earlier += offsets
    return found


def _records(pages: list[_Rows]) -> list[Row]:
    """One row for each record, in the order of the log."""
    by_position: dict[int, Row] = {}
    for page in pages:
        for position, at in dict(zip(positions_in(page.data), count(0, ROW.size))).items():
            by_position[position] = ROW.unpack_from(page.data, at)
    return [by_position[position] for position in sorted(by_position)]


def _live_by_base(page: bytes) -> dict[int, _LivePart]:
    """What a page shows to be live, by the base of the segment that each extent was first written to."""
    by_base: dict[int, list[tuple[int, SavedExtent]]] = defaultdict(list)
    for stream in load_page(page):
        for extent in stream.extents:
            by_base[extent.segment].append((stream.id, extent))
    return {
        base: _LivePart(
            count=sum([extent.live_count for _, extent in pairs]),
            stored_bytes=sum([extent.live_bytes for _, extent in pairs if not extent.estimated]),
            extents=msgpack.encode(pairs),
        )
        for base, pairs in by_base.items()
    }
