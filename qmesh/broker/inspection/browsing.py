"""Reading what a queue or a topic holds, straight from the store, so that its consumers notice nothing."""

from collections.abc import Callable, Container
from operator import attrgetter

import attrs
from twisted.internet.defer import Deferred

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of
from qmesh.broker.inspection.pages import READ_BYTES, READ_BYTES_MAX, Page, Paging, View, from_cursor, to_cursor
from qmesh.broker.inspection.views import Viewer
from qmesh.broker.messages.codecs import NeutralMessage
from qmesh.broker.messages.message import Message
from qmesh.broker.queues.interfaces import IQueue
from qmesh.broker.store import Entry, Stream
from qmesh.broker.topics.topic import Topic, TopicPartition


@attrs.frozen
class QueueLane:
    queue: IQueue
    stream: Stream
    in_flight: Container[int]


Source = IQueue | Topic
Lane = QueueLane | TopicPartition
"""One of a source's streams."""

_READ_COUNT = 128
_READS_MAX = 128


def lanes_of(source: Source) -> list[Lane]:
    """A queue's in the order of delivery."""
    if isinstance(source, Topic):
        return [*source.partitions]
    return [QueueLane(source, stream, source.in_flight(stream)) for stream in source.streams]


def whereabouts(lane: Lane, offset: int) -> View:
    is_live = lane.stream.is_live(offset)
    if isinstance(lane, TopicPartition):
        return {"partition": lane.index, "offset": offset, "state": "kept" if is_live else "removed"}
    if lane.queue.arguments.queue_type == "stream":
        return {"partition": None, "offset": offset, "state": "kept" if is_live else "removed"}
    state = "in_flight" if offset in lane.in_flight else "waiting" if is_live else "settled"
    return {"partition": None, "offset": offset, "state": state}


class Walk:
    """Goes through a source's live entries, lane by lane."""

    def __init__(self, broker: Broker, source: Source, lane_index: int = 0, offset: int = 0) -> None:
        self._store = broker.store
        self._lanes = lanes_of(source)
        self._read_bytes = self._read_count = 0
        self.lane_index = lane_index
        self.offset = offset

    @property
    def is_spent(self) -> bool:
        """It has done enough for one page."""
        return self._read_bytes >= READ_BYTES_MAX or self._read_count >= _READS_MAX

    def next_lane(self) -> Lane | None:
        """The one that has the next entry, if there is any."""
        while self.lane_index < len(self._lanes):
            if self._lanes[self.lane_index].stream.live_offsets(self.offset, 1):
                return self._lanes[self.lane_index]
            self.leave_lane()
        return None

    def leave_lane(self) -> None:
        self.lane_index, self.offset = self.lane_index + 1, 0

    async def read(self, lane: Lane) -> list[Entry]:
        """Some more of `next_lane`. None at all if they were settled meanwhile."""
        offsets = lane.stream.live_offsets(self.offset, _READ_COUNT)
        entries: list[Entry] = await result_of(self._store.read, lane.stream, offsets, READ_BYTES)
        self._read_count += 1
        self._read_bytes += sum(len(message.payload) for _, message in entries)
        if entries:
            self.offset = entries[-1][0] + 1
        return entries


async def browse(
    broker: Broker, source: Source, paging: Paging, show: Callable[[Viewer, Message], View | None] = Viewer.view
) -> Page:
    """`show` runs off the loop, and may pass a message over."""
    walk = Walk(broker, source, *(from_cursor(paging.cursor, 2) if paging.cursor else ()))
    viewer, page = Viewer(broker.codecs, paging), Page()

    def describe(entries: list[Entry]) -> list[tuple[int, View]]:
        return [(offset, view) for offset, message in entries if viewer.room and (view := show(viewer, message))]

    while lane := walk.next_lane():
        if walk.is_spent or not viewer.room:
            page.cursor = to_cursor(walk.lane_index, walk.offset)
            break
        entries = [entry for entry in await walk.read(lane) if not _has_expired(lane, entry)]
        views = await in_background(broker, describe, entries)
        page.items += [view | whereabouts(lane, offset) for offset, view in views]
        if not viewer.room:
            walk.offset = views[-1][0] + 1
    return page


def messages_in(broker: Broker, source: Source, count_max: int = 10_000) -> Deferred[list[NeutralMessage]]:
    """Whole messages, all at once: a queue's waiting ones in the order of delivery, or a topic's in that of arrival."""

    async def collect() -> list[NeutralMessage]:
        walk, messages = Walk(broker, source), list[Message]()
        while len(messages) < count_max and (lane := walk.next_lane()):
            entries = await walk.read(lane)
            in_flight = lane.in_flight if isinstance(lane, QueueLane) else ()
            messages += [each[1] for each in entries if each[0] not in in_flight and not _has_expired(lane, each)]
        if isinstance(source, Topic):
            messages.sort(key=attrgetter("position"))
        return [broker.codecs.decode(message) for message in messages[:count_max]]

    return Deferred.fromCoroutine(collect())


def _has_expired(lane: Lane, entry: Entry) -> bool:
    """Such a message stays until it reaches the head, but no consumer will get it."""
    return isinstance(lane, QueueLane) and entry[0] not in lane.in_flight and lane.queue.has_expired(entry[1])
