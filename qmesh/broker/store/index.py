"""Where each stream's entries lie in one segment. Derived from that segment alone, so it is never synced.

    u32 length | u32 CRC-32 | directory (MessagePack) | pages of rows

The directory holds the segment's salt and, for each stream, the first offset, place, length and CRC-32 of each page.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from operator import itemgetter
from typing import TYPE_CHECKING
from zlib import crc32

import msgspec

from qmesh.broker.store import records
from qmesh.broker.store.disk import IDisk

if TYPE_CHECKING:
    from qmesh.broker.store.segments import Segment

ROW = struct.Struct("<QQIIqI")
Row = tuple[int, int, int, int, int, int]
"""offset, position, place in the file, length of the record, time in ms, body bytes"""

BY_POSITION = 0
"""No stream has this id. A packed segment lists every message under it, with the position as its offset."""

_PAGE_BYTES = 256 * ROW.size
_PREFIX = struct.Struct("<II")
_Page = tuple[int, int, int, int]
_directory = msgspec.msgpack.Decoder(tuple[bytes, dict[int, list[_Page]]])


class BadIndexError(Exception):
    """The index file is missing, damaged or another segment's."""


def collect_rows(segment: Segment, data: memoryview, start: int) -> tuple[dict[int, bytearray], int]:
    """The rows of a segment's contents by stream, and the place where its sound records end."""
    rows: dict[int, bytearray] = defaultdict(bytearray)
    end = start
    for place, length, position, kind in records.walk(data, start):
        end = place + length
        if kind == records.Kind.MESSAGE:
            time_ms, _, body_bytes, targets = records.decode_facts(data, place)
            for stream_id, offset in [*targets, (BY_POSITION, position)] if segment.packed else targets:
                rows[stream_id] += ROW.pack(offset, position, place, length, time_ms, body_bytes)
    return rows, end


class Index:
    def __init__(self, disk: IDisk, segment: Segment, pages: dict[int, list[_Page]], source: bytes | int) -> None:
        self._disk = disk
        self._segment = segment
        self._pages = pages
        self._source = source  # where the pages start in the file, or the pages themselves until they are saved

    @classmethod
    def build(cls, disk: IDisk, segment: Segment, rows: Mapping[int, bytearray]) -> Index:
        pages: dict[int, list[_Page]] = {}
        place = 0
        for stream_id, data in rows.items():
            pages[stream_id] = []
            for start in range(0, len(data), _PAGE_BYTES):
                page = data[start : start + _PAGE_BYTES]
                pages[stream_id].append((ROW.unpack_from(page)[0], place, len(page), crc32(page)))
                place += len(page)
        return cls(disk, segment, pages, b"".join(rows.values()))

    @classmethod
    def read(cls, disk: IDisk, segment: Segment) -> Index:
        try:
            with closing(disk.open(segment.index_name)) as file:
                length, crc = _PREFIX.unpack(file.read(0, _PREFIX.size))
                directory = file.read(_PREFIX.size, min(length, file.size()))
            if crc32(directory) != crc:
                raise BadIndexError
            salt, pages = _directory.decode(directory)
        except (OSError, struct.error, msgspec.DecodeError) as error:
            raise BadIndexError from error
        if salt != segment.salt:
            raise BadIndexError
        return cls(disk, segment, pages, _PREFIX.size + length)

    @property
    def in_memory(self) -> bool:
        return isinstance(self._source, bytes)

    def save(self) -> None:
        """Move a built index from memory to its file, if the disk has room: consumers must be served either way."""
        assert isinstance(self._source, bytes)
        directory = msgspec.msgpack.encode((self._segment.salt, self._pages))
        try:
            with closing(self._disk.create(self._segment.index_name)) as file:
                file.append(_PREFIX.pack(len(directory), crc32(directory)) + directory)
                file.append(self._source)
        except OSError:
            with suppress(OSError):
                self._disk.delete(self._segment.index_name)
        else:
            self._source = _PREFIX.size + len(directory)

    def rows(self, stream_id: int, wanted: Iterable[range]) -> list[Row]:
        """The rows that exist within ascending ranges of offsets."""
        pages = self._pages.get(stream_id, [])
        found: list[Row] = []
        loaded, rows = -1, list[Row]()
        for offsets in wanted:
            at = max(bisect_right(pages, offsets.start, key=_first) - 1, 0)
            while at < len(pages) and pages[at][0] < offsets.stop:
                if at != loaded:
                    loaded, rows = at, list(self._load(pages[at]))
                start = bisect_right(rows, offsets.start - 1, key=_first)
                found += rows[start : bisect_right(rows, offsets.stop - 1, key=_first)]
                at += 1
        return found

    def _load(self, page: _Page) -> Iterator[Row]:
        _, place, length, crc = page
        if isinstance(self._source, bytes):
            return ROW.iter_unpack(self._source[place : place + length])
        try:
            with closing(self._disk.open(self._segment.index_name)) as file:
                data = file.read(self._source + place, length)
        except OSError as error:
            raise BadIndexError from error
        if len(data) != length or crc32(data) != crc:
            raise BadIndexError
        return ROW.iter_unpack(data)


_first = itemgetter(0)
