"""What has arrived in a queue or a topic, even if it is settled already. It reads the log, and so costs publishers
and consumers nothing.

A cursor holds a position and how many messages had arrived below it. So a poll of an idle source reads nothing, and
those that compaction removed before they could be shown are counted.
"""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter, itemgetter

import attrs

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of, synced
from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.inspection.browsing import Source, offset_and_state, parts_of
from qmesh.broker.inspection.pages import SEARCH_BYTES_MAX, Paging, View, bad_cursor, from_cursor, to_cursor
from qmesh.broker.inspection.reading import batches, read_live
from qmesh.broker.inspection.views import Viewer
from qmesh.broker.store.history import NoRecordError, Query, Stored

_NEEDLES_MAX = 16  # beyond this, looking at every record is faster

_Arrival = tuple[int, int, int]  # position, stream id, offset


@attrs.frozen
class Tail:
    items: list[View]
    cursor: str
    more: bool = False
    missed: int = 0


async def tail(broker: Broker, source: Source, paging: Paging) -> Tail:
    """With no cursor the last `paging.limit` arrivals, and with one those since."""
    search = _Search(broker, source, paging)
    await synced(broker)
    return await (search.follow(paging.cursor) if paging.cursor else search.last(paging.limit))


class _Search:
    def __init__(self, broker: Broker, source: Source, paging: Paging) -> None:
        self._broker = broker
        self._history = broker.store.history
        self._source = source
        self._viewer = Viewer(broker.codecs, paging)
        self._parts = {part.stream.id: part for part in parts_of(source)}
        self._ends = {stream_id: part.stream.next_offset for stream_id, part in self._parts.items()}
        self._arrived = sum(self._ends.values())
        self._position = broker.store.position
        few = len(self._parts) <= _NEEDLES_MAX
        self._needles = [stream_id.to_bytes(8, "little") for stream_id in self._parts] if few else [b""]

    @property
    def _end(self) -> int:
        return min(self._position, self._broker.store.synced_position)

    async def follow(self, cursor: str) -> Tail:
        first_stream_id, position, seen = from_cursor(cursor, 3)
        if first_stream_id != min(self._parts) or seen > self._arrived:
            raise PreconditionFailedError(f"the cursor is not of {self._source} as it is now: start again without it")
        end, budget_bytes = self._end, SEARCH_BYTES_MAX
        found: dict[_Arrival, View] = {}

        def step() -> tuple[int, int]:
            stretch = self._history.after(position, end, self._needles)
            last = self._take(stretch.found, found)
            return stretch.resume if last is None else last.end, stretch.size

        while position < end and seen + len(found) < self._arrived:
            if budget_bytes <= 0 or not self._viewer.room:
                return Tail(self._items(found), self._cursor(position, seen + len(found)), more=True)
            try:
                position, size = await in_background(self._broker, step)
            except NoRecordError:
                raise bad_cursor() from None
            budget_bytes -= size
        missed = max(self._arrived - seen - len(found), 0)
        return Tail(self._items(found), self._cursor(end, self._arrived), missed=missed)

    async def last(self, count: int) -> Tail:
        """The last arrivals. Settled ones are searched for in the log, and live ones are found by the index."""
        end = position = self._end
        found: dict[_Arrival, View] = {}

        def step() -> tuple[int, int]:
            stretch = self._history.before(position, Query(self._needles))
            self._take(stretch.found, found)
            return stretch.resume, stretch.size

        recent = {each: range(max(self._ends[each] - count, 0), self._ends[each]) for each in self._parts}
        if any(each and not self._parts[key].stream.is_all_live(each.start, each.stop) for key, each in recent.items()):
            budget_bytes = SEARCH_BYTES_MAX
            while position and budget_bytes > 0 and self._viewer.room and len(found) < self._arrived:
                position, size = await in_background(self._broker, step)
                budget_bytes -= size
        if position and self._viewer.room:
            await self._add_live(recent, position, found)
        return Tail(self._items(found), self._cursor(end, self._arrived))

    async def _add_live(self, recent: dict[int, range], below: int, found: dict[_Arrival, View]) -> None:
        broker, sized = self._broker, list[tuple[_Arrival, int]]()
        for stream_id, offsets in recent.items():
            stream = self._parts[stream_id].stream
            for run in [run for run in stream.extents if run.first < offsets.stop and offsets.start < run.end]:
                part = range(max(run.first, offsets.start), min(run.end, offsets.stop))
                rows = await result_of(partial(broker.store.scan, part=part), stream, run, list)
                sized += [((row[1], stream_id, row[0]), row[3]) for row in rows if row[1] < below]
            sized = sorted(sized, reverse=True)[: self._viewer.room]
        for batch in batches(sized, itemgetter(1)):
            stored = []
            for stream_id in {stream_id for (_, stream_id, _), _ in batch}:
                wanted = [offset for (_, each, offset), _ in batch if each == stream_id]
                messages = await read_live(broker, self._parts[stream_id].stream, wanted)
                stored += [Stored(each, [(stream_id, offset)]) for offset, each in messages.items()]
            stored.sort(key=attrgetter("message.position"), reverse=True)
            if await in_background(broker, self._take, stored, found):
                return

    def _take(self, candidates: Iterable[Stored], found: dict[_Arrival, View]) -> Stored | None:
        """Off the loop. Returns the message that filled the page, if one did."""
        for stored in candidates:
            for stream_id, offset in stored.targets:
                if stream_id in self._parts:
                    found[stored.message.position, stream_id, offset] = self._viewer.view(stored.message)
                    if not self._viewer.room:
                        return stored
        return None

    def _items(self, found: dict[_Arrival, View]) -> list[View]:
        return [found[arrival] | offset_and_state(self._parts[arrival[1]], arrival[2]) for arrival in sorted(found)]

    def _cursor(self, position: int, seen: int) -> str:
        return to_cursor(min(self._parts), position, seen)
