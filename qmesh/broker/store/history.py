"""Searches the log's files, settled messages included. Every call blocks, and must not overlap with compaction.

It takes about a megabyte at a time, and walks the records only of a chunk that holds the bytes it is looking for.
Where a segment has a key index, a search for a key reads only the blocks that this names.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, pairwise
from typing import NamedTuple

from qmesh.broker.messages.message import Message
from qmesh.broker.store import records
from qmesh.broker.store.disk import IFile
from qmesh.broker.store.errors import DamageError, StoreError
from qmesh.broker.store.key_index import WHOLE, hashes_of, read_block
from qmesh.broker.store.key_indexer import KeyIndexer
from qmesh.broker.store.segments import HEADER_BYTES, Segment, Segments

_CHUNK_BYTES = 1 << 20
_INDEXES_PER_CHUNK = 256
_MESSAGE = int(records.Kind.MESSAGE)

_Match = tuple[int, int, int]  # a record's place in a chunk, its length and its position


class NoRecordError(StoreError):
    """A search was to go on from a position at which no record starts."""


class Stored(NamedTuple):
    message: Message
    targets: Sequence[tuple[int, int]]
    """The (stream id, offset) pairs that it joined."""
    end: int = 0
    """The position after it, if `History` found it."""


class Query(NamedTuple):
    """What to search for. Other messages that contain a needle may be found too."""

    needles: Sequence[bytes]
    keys: Sequence[str] = ()
    """Without any, no index is used."""
    positions: Sequence[int] = ()
    bases: Sequence[int] | None = None
    """If given, only what was written to the segments that began at these ascending positions."""


class SearchChunk(NamedTuple):
    found: Iterable[Stored]
    resume: int
    """The position from which the search goes on, once all of `found` is used."""
    size: int


class History:
    """Searches the log for messages whose record contains one of some `needles`. Positions must be synced."""

    def __init__(self, segments: Segments, key_indexer: KeyIndexer) -> None:
        self._key_indexer = key_indexer
        self._segments = segments
        self._disk = segments.disk

    def before(self, end: int, query: Query) -> SearchChunk:
        """The last chunk below a position, newest first. It resumes at 0 when the log has no more."""
        hashes = list(hashes_of(query.keys, query.positions))
        for _ in range(_INDEXES_PER_CHUNK):
            if (segment := self._last_below(end, query.bases)) is None:
                return SearchChunk((), 0, 0)
            blocks = self._key_indexer.blocks(segment, hashes) if hashes else None
            if blocks is None:
                return self._scan_before(segment, HEADER_BYTES, end, query.needles)
            if blocks.end < min(end - segment.base, WHOLE):
                return self._scan_before(segment, blocks.end, end, query.needles)
            if blocks.places:
                return self._read_blocks_before(segment, blocks.places, end, query.needles)
            end = segment.base
        return SearchChunk((), end, 0)

    def _last_below(self, end: int, bases: Sequence[int] | None) -> Segment | None:
        if bases is None:
            return self._segments.holding(end - 1)
        below = bisect_left(bases, end)
        return self._segments.holding(bases[below - 1]) if below else None

    def _read_blocks_before(
        self, segment: Segment, blocks: list[int], end: int, needles: Sequence[bytes]
    ) -> SearchChunk:
        found: list[Iterable[Stored]] = []
        size = 0
        with closing(self._disk.open(segment.name)) as file:
            while blocks and size < _CHUNK_BYTES:
                if len(data := read_block(file, start := blocks.pop())) < records.HEADER.size:
                    raise self._damage(segment, start)
                if (first := records.HEADER.unpack_from(data)[2]) < end:
                    data = data[: end - first]  # what follows may not be written yet
                    matches = [match for match in self._search(segment, start, data, needles)[0] if match[2] < end]
                    found.append(self._load(segment, start, data, reversed(matches)))
                    end, size = first, size + len(data)
        return SearchChunk(chain.from_iterable(found), end if blocks else segment.base, size)

    def _scan_before(self, segment: Segment, floor: int, end: int, needles: Sequence[bytes]) -> SearchChunk:
        with closing(self._disk.open(segment.name)) as file:
            if segment.packed:
                start, data = HEADER_BYTES, file.read(HEADER_BYTES, file.size())
            else:
                start, data = _last_batches(file, segment, floor, min(end - segment.base, file.size()))
        matches = []
        if needles := [needle for needle in needles if needle in data]:
            matches = [match for match in self._search(segment, start, data, needles)[0] if match[2] < end]
        resume = segment.base if start == HEADER_BYTES else segment.base + start
        return SearchChunk(self._load(segment, start, data, reversed(matches)), resume, len(data))

    def after(self, first: int, end: int, needles: Sequence[bytes]) -> SearchChunk:
        """The first chunk from one position up to another, oldest first."""
        segment = self._segments.holding(first)
        if segment is None or first >= self._segments.end(segment):
            return SearchChunk((), min([end, *(each.base for each in self._segments.all() if each.base > first)]), 0)
        with closing(self._disk.open(segment.name)) as file:
            if segment.packed:
                start, data = HEADER_BYTES, file.read(HEADER_BYTES, file.size())
            else:
                start = max(first - segment.base, HEADER_BYTES)
                data = _first_records(file, segment, start, min(end - segment.base, file.size()))
        matches, walked = self._search(segment, start, data, [needle for needle in needles if needle in data])
        matches = [match for match in matches if first <= match[2] < end]
        resume = segment.end if segment.packed else segment.base + start + walked
        return SearchChunk(self._load(segment, start, data, matches), min(resume, end), len(data))

    def bytes_before(self, end: int) -> int:
        """About how much of the log lies below a position."""
        return sum(min(self._segments.size(each), end - each.base) for each in self._segments.all() if each.base < end)

    def whole_from(self) -> int:
        """The position from which compaction has removed nothing."""
        for later, earlier in pairwise(reversed(self._segments.all())):
            if earlier.packed or self._segments.end(earlier) != later.base:
                return later.base
        return self._segments.all()[0].base

    def _search(self, segment: Segment, start: int, data: bytes, needles: Sequence[bytes]) -> tuple[list[_Match], int]:
        """The records in a chunk that contain a needle, and where its last whole record ends."""
        matches, place, size = [], 0, len(data)
        unpack, header_bytes = records.HEADER.unpack_from, records.HEADER.size
        while place + header_bytes <= size:
            _, length, position, kind = unpack(data, place)
            is_in_place = segment.packed or position == segment.base + start + place
            if length <= header_bytes or not is_in_place:
                raise self._damage(segment, start + place)
            if place + length > size:
                if segment.packed and start + place + length > self._segments.size(segment):
                    raise self._damage(segment, start + place)
                break
            if kind == _MESSAGE:
                for needle in needles:
                    if data.find(needle, place, place + length) >= 0:
                        matches.append((place, length, position))
                        break
            place += length
        return matches, place

    def _load(self, segment: Segment, start: int, data: bytes, matches: Iterable[_Match]) -> Iterator[Stored]:
        view = memoryview(data)
        for place, length, position in matches:
            if records.check(view, place) is None:
                raise self._damage(segment, start + place)
            message = records.decode_message(view, place, length, position)
            yield Stored(message, records.decode_metadata(view, place)[3], position + length)

    def _damage(self, segment: Segment, place: int) -> DamageError:
        return DamageError(self._disk.path(segment.name), place, "a record fails its checksum")


def _last_batches(file: IFile, segment: Segment, floor: int, end: int) -> tuple[int, bytes]:
    """Read a chunk that ends at `end`. It starts at `floor` or a SYNCED record, as no other is found from behind."""
    size = _CHUNK_BYTES
    while (start := end - size) > floor:
        data = file.read(start, size)
        at = records.SYNCED_BYTES - len(segment.salt) - 1
        while (at := data.find(segment.salt, at + 1)) >= 0:
            place = at + len(segment.salt) - records.SYNCED_BYTES
            if data.startswith(records.encode(records.Kind.SYNCED, segment.base + start + place, segment.salt), place):
                return start + place, data[place:]
        size *= 2
    return floor, file.read(floor, max(end - floor, 0))


def _first_records(file: IFile, segment: Segment, start: int, end: int) -> bytes:
    head = file.read(start, records.HEADER.size)
    if len(head) == records.HEADER.size:
        _, length, position, _ = records.HEADER.unpack(head)
        if position == segment.base + start and start + length <= end:
            return file.read(start, min(max(length, _CHUNK_BYTES), end - start))
    raise NoRecordError(f"no record of the log starts at position {segment.base + start}")
