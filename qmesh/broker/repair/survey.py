"""Reads a whole store, changing nothing, to learn what is damaged and what can be kept.

First the newest sound checkpoint and the readable records after it say which entries should be live. Then every
segment is read, and the entries that are really there make up a new state.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import attrs

from qmesh.broker.messages.message import NO_TTL
from qmesh.broker.repair.salvage import SalvagedSegment, salvage
from qmesh.broker.store import records
from qmesh.broker.store.disk import IDisk
from qmesh.broker.store.errors import DamageError, StoreError
from qmesh.broker.store.log_end import LogEnd, read_end
from qmesh.broker.store.ranges import RangeSet
from qmesh.broker.store.records import Kind
from qmesh.broker.store.recovery import torn_tail
from qmesh.broker.store.segments import HEADER_BYTES, Segment, base_of, read_checkpoint, segment_names
from qmesh.broker.store.state import Extent, StoreState, Stream

Track = Callable[[Sequence[str], str], Iterable[str]]
"""Yields the names that it is given, and may show progress under a description."""


@attrs.define
class Survey:
    state: StoreState = attrs.Factory(StoreState)
    """The store's state, with only the entries that can be read."""
    last: Segment = attrs.Factory(lambda: Segment(0))
    recorded_end: LogEnd = attrs.Factory(LogEnd)
    torn: range | None = None
    """The places in the last segment of a write that a crash interrupted. That is no damage."""
    damage: list[str] = attrs.Factory(list)
    damaged_names: list[str] = attrs.Factory(list)
    lost: dict[int, list[range]] = attrs.Factory(dict)
    """Offsets that should be live and can't be read, by stream id."""
    lost_changes: list[str] = attrs.Factory(list)
    """Parts of the log that can't be read and that no checkpoint sums up. Nobody knows what they held."""


def take_survey(disk: IDisk, track: Track) -> Survey:
    names = segment_names(disk)
    if not names:
        raise StoreError(f"{disk.path('log')} holds no segments: name the data folder of a broker")
    survey = Survey(recorded_end=read_end(disk) or LogEnd())
    end = survey.recorded_end
    replay = _Replay(disk, survey)
    start = replay.start_from_checkpoint(names)
    for found in _salvages(disk, track(names[start:], "Replaying"), names[-1], end.position):
        replay.add(found)
    replay.drop_transient_streams()

    segments = []
    for found in _salvages(disk, track(names, "Checking"), names[-1], end.position):
        segment = survey.last = found.segment
        segments.append(segment)
        if (at := found.torn_at) is not None:
            survey.torn = range(at, at + len(torn_tail(found.data, at)))
        survey.damage += [f"{disk.path(segment.name)}: {_describe(gap)}" for gap in found.gaps]
        if found.gaps:
            survey.damaged_names.append(segment.name)
        _collect_entries(found, survey.state, replay.settled)
    if survey.last.packed:
        survey.damage.append(f"{disk.path('log')}: the segments after {survey.last.name} are missing")
        survey.lost_changes.append(f"everything after {disk.path(survey.last.name)}")
    elif (reached := survey.last.base + len(found.data)) < end.position:
        how = "cut short" if end.base == survey.last.base else "missing"
        survey.damage.append(f"{disk.path(Segment(end.base).name)}: the file is {how}")
        survey.lost_changes.append(f"the end of the log, from position {reached} to {end.position}")

    survey.lost = replay.unaccounted_for()
    for base in sorted(replay.segments_of(survey.lost)):
        segment = next((each for each in segments if each.holds(base)), Segment(base))
        what = f"{disk.path(segment.name)}: the file is {'cut short' if segment in segments else 'missing'}"
        if segment.name not in survey.damaged_names and what not in survey.damage:
            survey.damage.append(what)
    return survey


def _describe(gap: range) -> str:
    if gap.start == 0:
        return "its header, at byte 0, is damaged"
    return f"{len(gap)} bytes at byte {gap.start} are damaged" if gap else f"it ends at byte {gap.start}"


def _salvages(disk: IDisk, names: Iterable[str], last_name: str, synced_position: int) -> Iterator[SalvagedSegment]:
    packed_end = 0
    for name in names:
        if base_of(name) >= packed_end:  # else a crash kept compaction from deleting it
            found = salvage(disk, name)
            packed_end = found.segment.end
            if name == last_name and not found.segment.packed:
                found.leave_out_torn_tail(synced_position)
            yield found


class _Replay:
    """Replays the log as recovery does, but allows for any record being missing."""

    def __init__(self, disk: IDisk, survey: Survey) -> None:
        self._disk = disk
        self._survey = survey
        self._state = survey.state
        self._checkpoint = StoreState()
        self._dropped: set[int] = set()
        self._end = 0
        self.settled: dict[int, RangeSet] = {}

    def start_from_checkpoint(self, names: Sequence[str]) -> int:
        """Returns which of the segments holds the newest that is sound, or 0 if none does."""
        for at in reversed(range(len(names))):
            with suppress(DamageError, OSError):
                self._checkpoint = read_checkpoint(self._disk, Segment(base_of(names[at])))
                break
        self._end = self._checkpoint.segment
        self._state.tables = self._checkpoint.tables
        self._state.next_stream_id = self._checkpoint.next_stream_id
        for old in self._checkpoint.streams.values():
            self._state.streams[old.id] = Stream(old.id, old.durable, old.next_offset, old.has_ttls)
            settled = self.settled[old.id] = RangeSet()
            for gone in _live(old).gaps(0, old.next_offset):
                settled.add(gone.start, gone.stop)
        return at

    def add(self, found: SalvagedSegment) -> None:
        segment, data = found.segment, memoryview(found.data)
        self._note_lost_changes(found)
        in_group = group_is_broken = False
        end = HEADER_BYTES
        for place, length, _, kind in found.records:
            group_is_broken |= in_group and place != end
            end = place + length
            if kind == Kind.MESSAGE:
                for stream_id, offset in records.decode_metadata(data, place)[3]:
                    self._extend(stream_id, offset + 1)
            elif kind in (Kind.BEGIN, Kind.END, Kind.SYNCED):
                in_group, group_is_broken = kind == Kind.BEGIN, False
            elif not group_is_broken or kind in (
                Kind.CREATE_STREAM,
                Kind.SKIP,
                Kind.PUT,
            ):  # half a move must not lose a message
                self._apply(kind, records.decode(data, place, length))
        self._end = segment.end if segment.packed else segment.base + len(data)

    def _note_lost_changes(self, found: SalvagedSegment) -> None:
        segment, path = found.segment, self._disk.path(found.segment.name)
        if segment.packed or segment.base != self._end:
            end = segment.end if segment.packed else segment.base
            self._survey.lost_changes.append(f"the log from position {self._end} to {end}, which is gone")
        checkpoint_bytes = int.from_bytes(found.data[HEADER_BYTES + 4 : HEADER_BYTES + 8], "little")
        harmless = range(HEADER_BYTES), range(HEADER_BYTES, HEADER_BYTES + checkpoint_bytes)
        if len(found.data) <= HEADER_BYTES:
            self._survey.lost_changes.append(f"all of {path}")
        elif not segment.packed:
            gaps = [gap for gap in found.gaps if gap not in harmless]
            self._survey.lost_changes += [f"{len(gap)} bytes at byte {gap.start} of {path}" for gap in gaps]

    def _extend(self, stream_id: int, next_offset: int) -> Stream | None:
        state = self._state
        if stream_id not in state.streams:
            if stream_id < self._checkpoint.next_stream_id or stream_id in self._dropped:
                return None
            state.streams[stream_id], self.settled[stream_id] = Stream(stream_id, durable=True), RangeSet()
            state.next_stream_id = max(state.next_stream_id, stream_id + 1)
        stream = state.streams[stream_id]
        stream.next_offset = max(stream.next_offset, next_offset)
        return stream

    def _apply(self, kind: int, fields: Sequence[object]) -> None:
        match kind, fields:
            case Kind.SETTLE, (int(stream_id), list(bounds), *_) if self._extend(stream_id, bounds[-1]):
                for start, end in zip(bounds[::2], bounds[1::2], strict=True):
                    self.settled[stream_id].add(start, end)
            case Kind.SKIP, (int(stream_id), int(start), int(end)) if self._extend(stream_id, end):
                self.settled[stream_id].add(start, end)
            case Kind.CREATE_STREAM, (int(stream_id), bool(durable)) if stream := self._extend(stream_id, 0):
                stream.durable = durable
            case Kind.DROP_STREAM, (int(stream_id),) if self._extend(stream_id, 0):
                del self._state.streams[stream_id]
                self._dropped.add(stream_id)
            case Kind.PUT | Kind.DELETE, _:
                with suppress(KeyError):
                    self._state.apply(kind, fields)

    def drop_transient_streams(self) -> None:
        self._state.streams = {key: stream for key, stream in self._state.streams.items() if stream.durable}

    def unaccounted_for(self) -> dict[int, list[range]]:
        """The offsets that were neither settled nor found."""
        lost = {}
        for stream in self._state.streams.values():
            found = _live(stream)
            wanted = self.settled[stream.id].gaps(0, stream.next_offset)
            if gaps := [gap for offsets in wanted for gap in found.gaps(offsets.start, offsets.stop)]:
                lost[stream.id] = gaps
        return lost

    def segments_of(self, lost: dict[int, list[range]]) -> set[int]:
        """The bases of the segments that some entries were written to, as far as the checkpoint knows."""
        return {
            extent.segment
            for stream_id in lost.keys() & self._checkpoint.streams.keys()
            for extent in self._checkpoint.streams[stream_id].extents
            if any(gap.start < extent.end and extent.first < gap.stop for gap in lost[stream_id])
        }


def _live(stream: Stream) -> RangeSet:
    live = RangeSet()
    for offsets in stream.live_ranges():
        live.add(offsets.start, offsets.stop)
    return live


def _collect_entries(found: SalvagedSegment, state: StoreState, settled: dict[int, RangeSet]) -> None:
    """Give each stream an extent of its live entries in one segment."""
    data = memoryview(found.data)
    extents: dict[int, Extent] = {}
    for place, length, _, kind in found.records:
        if kind != Kind.MESSAGE:
            continue
        time_ms, ttl_ms, body_bytes, targets = records.decode_metadata(data, place)
        for stream_id, offset in targets:
            stream = state.streams.get(stream_id)
            if stream is None or offset >= stream.next_offset or offset in settled[stream_id]:
                continue
            if (
                stream.extents and offset < stream.extents[-1].end
            ):  # from a file that was put back after an earlier repair
                continue
            extent = extents.get(stream_id)
            if extent is None:
                extent = extents[stream_id] = Extent(found.segment.base, offset, offset, time_ms, time_ms)
                stream.extents.append(extent)
            if offset > extent.end:
                extent.settled.add(extent.end, offset)
            extent.end = offset + 1
            stream.adjust(extent, 1, body_bytes, length // len(targets))
            extent.newest_ms = max(extent.newest_ms, time_ms)
            stream.has_ttls |= ttl_ms != NO_TTL
