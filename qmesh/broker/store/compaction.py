"""Gives space back by deleting dead segments and packing mostly dead ones.

It works from the disk alone, and drops only what the older of the last two checkpoints shows dead, so the store can
still be rebuilt from that one if the newest is damaged.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter

import attrs
from twisted.logger import Logger

from qmesh.broker.store.checkpoint import SavedExtent, load_streams
from qmesh.broker.store.errors import DamageError
from qmesh.broker.store.index import Row
from qmesh.broker.store.reader import Extract, Reader
from qmesh.broker.store.segments import Segment, Segments, checkpoint_body, write_draft

_log = Logger()
_WRITE_BYTES = 1 << 20


@attrs.define
class _Live:
    """What a checkpoint shows to be live in one segment."""

    count: int = 0
    stream_ids: list[int] = attrs.Factory(list)
    extents: list[SavedExtent] = attrs.Factory(list)


@attrs.frozen
class _Survey:
    live_count: int
    live_bytes: int
    file_bytes: int

    @property
    def mostly_dead(self) -> bool:
        return self.live_bytes < self.file_bytes // 2


class Compactor:
    def __init__(self, segments: Segments, reader: Reader, segment_bytes: int) -> None:
        self._segments = segments
        self._disk = segments.disk
        self._reader = reader
        self._segment_bytes = segment_bytes
        self._surveys: dict[Segment, _Survey] = {}
        self._parsed: dict[Segment, dict[int, _Live]] = {}  # the newest checkpoint, which is the older next time
        self.stopping = False

    def run(self, segments: Sequence[Segment], pinned_bases: Sequence[range]) -> bool:
        """One pass over segments that are all synced. Returns whether another checkpoint would let it free more."""
        if len(segments) < 3:
            return False
        *closed, older, newest = segments
        if older.packed:
            return False
        # Both are read each time, since nothing may be dropped on the word of one that no longer checks out.
        bodies = {each: checkpoint_body(self._disk, each) for each in (older, newest)}
        self._parsed = {each: self._parsed.get(each) or _live_by_base(body) for each, body in bodies.items()}
        live, live_now = _live_by_segment(self._parsed[older], closed), _live_by_segment(self._parsed[newest], segments)
        del self._parsed[older]
        pinned = {segment for segment in closed if any(segment.base in bases for bases in pinned_bases)}
        kept = pinned | live.keys()
        self._segments.delete([segment for segment in closed if segment not in kept])
        self._surveys = {segment: self._surveys[segment] for segment in live if segment in self._surveys}

        # Copying what consumers are about to finish would be wasted work.
        draining = {segment for segment in live if live_now[segment].count * 2 < live[segment].count}
        for group in self._groups([segment for segment in closed if segment in kept], live, draining | pinned):
            try:
                self._pack(group, live)
            except DamageError as error:
                _log.error("Compaction left a segment as it is: {error}", error=error)
        return bool(draining)

    def _groups(
        self, segments: list[Segment], live: dict[Segment, _Live], untouchable: set[Segment]
    ) -> Iterator[list[Segment]]:
        """Neighbours to pack into one file: the mostly dead, and the small, so that files don't pile up."""
        groups: list[list[Segment]] = [[]]
        group_bytes = 0
        for segment in segments:
            if self.stopping:
                return
            survey = None if segment in untouchable else self._survey(segment, live[segment])
            if survey is None or not (survey.mostly_dead or survey.file_bytes < self._segment_bytes // 16):
                groups.append([])
                group_bytes = 0
                continue
            if group_bytes + survey.live_bytes > self._segment_bytes // 2:
                groups.append([])
                group_bytes = 0
            groups[-1].append(segment)
            group_bytes += survey.live_bytes
        for group in groups:
            if not self.stopping and (len(group) > 1 or (group and self._worth_packing_alone(group[0]))):
                yield group

    def _worth_packing_alone(self, segment: Segment) -> bool:
        survey = self._surveys[segment]
        return survey.mostly_dead and survey.file_bytes - survey.live_bytes > self._segment_bytes // 64

    def _survey(self, segment: Segment, live: _Live) -> _Survey | None:
        survey = self._surveys.get(segment)
        if survey is None or survey.live_count != live.count:
            untouched_bytes = sum(extent.record_bytes for extent in live.extents if not extent.settled_count)
            survey = _Survey(live.count, untouched_bytes, self._segments.size(segment))
            if survey.mostly_dead:  # by a cheap lower bound, so look closely
                try:
                    survey = attrs.evolve(survey, live_bytes=sum(row[3] for row in self._live_rows(segment, live)))
                except DamageError as error:
                    _log.error("Compaction left a segment as it is: {error}", error=error)
                    return None
            self._surveys[segment] = survey
        return survey

    def _live_rows(self, segment: Segment, live: _Live) -> list[Row]:
        by_position: dict[int, Row] = {}
        for stream_id, extent in zip(live.stream_ids, map(SavedExtent.load, live.extents), strict=True):
            rows = self._reader.rows(Extract.of(stream_id, extent, list(extent.live_ranges())))
            if len(rows) != extent.live_count:
                raise DamageError(self._disk.path(segment.name), 0, f"messages of stream {stream_id} are missing")
            by_position.update((row[1], row) for row in rows)
        return sorted(by_position.values(), key=itemgetter(1))

    def _pack(self, group: list[Segment], live: dict[Segment, _Live]) -> None:
        packed = Segment(group[0].base, packed=True, end=self._segments.end(group[-1]), epoch=group[-1].epoch)
        write_draft(self._disk, packed, self._survivors(group, live))
        with self._segments.reading:
            self._segments.install(packed)
            self._disk.delete(packed.index_name)
        self._disk.sync_folder("log")
        self._segments.delete(group[1:])

    def _survivors(self, group: list[Segment], live: dict[Segment, _Live]) -> Iterator[bytes]:
        chunk = bytearray()
        for segment in group:
            for data, place, row in self._reader.raw_records(segment.base, self._live_rows(segment, live[segment])):
                chunk += data[place : place + row[3]]
                if len(chunk) >= _WRITE_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        yield bytes(chunk)


def _live_by_base(checkpoint: memoryview) -> dict[int, _Live]:
    """By where the segment began that each extent was first written to."""
    found: dict[int, _Live] = defaultdict(_Live)
    for stream in load_streams(checkpoint):
        for extent in stream.extents:
            live = found[extent.segment]
            live.count += extent.end - extent.first - extent.settled_count
            live.stream_ids.append(stream.id)
            live.extents.append(extent)
    return found


def _live_by_segment(by_base: dict[int, _Live], segments: Sequence[Segment]) -> dict[Segment, _Live]:
    bases = [segment.base for segment in segments]
    found: dict[Segment, _Live] = defaultdict(_Live)
    for base, part in by_base.items():
        live = found[segments[bisect_right(bases, base) - 1]]
        live.count += part.count
        live.stream_ids += part.stream_ids
        live.extents += part.extents
    return found
