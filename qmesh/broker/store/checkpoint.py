"""A catalog as a checkpoint record holds it: [next stream id, streams, tables].

There is an object here for each queue and each of its extents, so they are kept out of the garbage collector's way.
"""

from typing import Any

from msgspec import Raw, Struct, msgpack

from qmesh.broker.store.catalog import Catalog, Extent, Stream
from qmesh.broker.store.ranges import RangeSet


class SavedExtent(Struct, array_like=True, gc=False):
    segment: int
    first: int
    end: int
    oldest_ms: int
    newest_ms: int
    record_bytes: int
    settled_count: int
    settled: tuple[int, ...]

    def load(self) -> Extent:
        times = self.oldest_ms, self.newest_ms
        return Extent(
            self.segment, self.first, self.end, *times, self.record_bytes, self.settled_count, RangeSet(self.settled)
        )


class SavedStream(Struct, array_like=True, gc=False):
    id: int
    durable: bool
    next_offset: int
    has_ttls: bool
    extents: tuple[SavedExtent, ...]


_decode = msgpack.Decoder(tuple[int, list[SavedStream], Raw]).decode


def save_catalog(catalog: Catalog) -> list[Any]:
    streams = [
        SavedStream(each.id, each.durable, each.next_offset, each.has_ttls, tuple(map(_save_extent, each.extents)))
        for each in catalog.streams.values()
    ]
    return [catalog.next_stream_id, streams, catalog.tables]


def load_catalog(body: memoryview) -> Catalog:
    catalog = Catalog()
    catalog.next_stream_id, streams, tables = _decode(body)
    catalog.tables = msgpack.decode(tables)
    for each in streams:
        extents = [extent.load() for extent in each.extents]
        catalog.streams[each.id] = Stream(each.id, each.durable, each.next_offset, each.has_ttls, extents)
    return catalog


def load_streams(body: memoryview) -> list[SavedStream]:
    """Much cheaper than the whole catalog."""
    return _decode(body)[1]


def _save_extent(extent: Extent) -> SavedExtent:
    settled = tuple(extent.settled.bounds)
    return SavedExtent(
        extent.segment,
        extent.first,
        extent.end,
        extent.oldest_ms,
        extent.newest_ms,
        extent.record_bytes,
        extent.settled_count,
        settled,
    )
