"""Reading what a queue or a topic holds, straight from the store, so that its consumers notice nothing."""

from collections.abc import Callable, Container, Mapping
from operator import attrgetter

import attrs
from twisted.internet.defer import Deferred

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of
from qmesh.broker.inspection.pages import READ_BYTES, READ_BYTES_MAX, MessagePage, Paging, View, from_cursor, to_cursor
from qmesh.broker.inspection.views import Viewer
from qmesh.broker.messages.codecs import NeutralMessage
from qmesh.broker.messages.message import Message
from qmesh.broker.queues.interfaces import IQueue
from qmesh.broker.store import Entry, Stream
from qmesh.broker.topics.topic import Topic, TopicPartition


@attrs.frozen
class PriorityLevel:
    queue: IQueue
    stream: Stream
    in_flight: Container[int]


Source = IQueue | Topic
Part = PriorityLevel | TopicPartition
"""One ordered part of a queue or topic, which the store keeps as one stream."""

_READ_COUNT = 128
_READS_MAX = 128


def parts_of(source: Source) -> list[Part]:
    """A topic's partitions, or a queue's priority levels in the order of delivery."""
    if isinstance(source, Topic):
        return [*source.partitions]
    return [PriorityLevel(source, stream, source.in_flight(stream)) for stream in source.streams]


def offset_and_state(part: Part, offset: int) -> View:
    is_live = part.stream.is_live(offset)
    if isinstance(part, TopicPartition):
        return {"partition": part.index, "offset": offset, "state": "kept" if is_live else "removed"}
    if part.queue.arguments.queue_type == "stream":
        return {"partition": None, "offset": offset, "state": "kept" if is_live else "removed"}
    state = "in_flight" if offset in part.in_flight else "waiting" if is_live else "settled"
    return {"partition": None, "offset": offset, "state": state}


class Scanner:
    """Goes through a source's live entries, part by part."""

    def __init__(
        self, broker: Broker, source: Source, part_index: int = 0, offset: int = 0, *, end_part: int | None = None
    ) -> None:
        self._store = broker.store
        self._parts = parts_of(source)[:end_part]
        self.read_bytes = self._read_count = 0
        self.part_index = part_index
        self.offset = offset

    @property
    def has_read_enough(self) -> bool:
        """Whether it has read as much as one page may."""
        return self.read_bytes >= READ_BYTES_MAX or self._read_count >= _READS_MAX

    def next_part(self) -> Part | None:
        """The part that has the next live entry, if there is any."""
        while self.part_index < len(self._parts):
            if self._parts[self.part_index].stream.live_offsets(self.offset, 1):
                return self._parts[self.part_index]
            self.leave_part()
        return None

    def leave_part(self) -> None:
        self.part_index, self.offset = self.part_index + 1, 0

    async def read(self, part: Part, count: int = _READ_COUNT) -> list[Entry]:
        """Read the next entries of `part`. The list is empty if they were settled meanwhile."""
        offsets = part.stream.live_offsets(self.offset, count)
        entries: list[Entry] = await result_of(self._store.read, part.stream, offsets, READ_BYTES)
        self._read_count += 1
        self.read_bytes += sum(len(message.payload) for _, message in entries)
        if entries:
            self.offset = entries[-1][0] + 1
        return entries


async def browse(
    broker: Broker, source: Source, paging: Paging, show: Callable[[Viewer, Message], View | None] = Viewer.view
) -> MessagePage:
    """`show` runs off the loop, and may pass a message over."""
    parts = dict(enumerate(parts_of(source)))
    if isinstance(source, Topic) and paging.partition is not None:
        parts = {paging.partition: source.partition(paging.partition)}
    start = max(tuple(from_cursor(paging.cursor, 2)) if paging.cursor else (0, 0), (min(parts), 0))
    scanner = Scanner(broker, source, *start, end_part=max(parts) + 1)
    viewer, page = Viewer(broker.codecs, paging), MessagePage(previous=_step_back(parts, start, paging.limit))

    def describe(entries: list[Entry]) -> list[tuple[int, View]]:
        return [(offset, view) for offset, message in entries if viewer.room and (view := show(viewer, message))]

    while part := scanner.next_part():
        if scanner.has_read_enough or not viewer.room:
            page.cursor = to_cursor(scanner.part_index, scanner.offset)
            page.last = _step_back(parts, (max(parts) + 1, 0), paging.limit)
            break
        entries = [entry for entry in await scanner.read(part) if not _has_expired(part, entry)]
        views = await in_background(broker, describe, entries)
        page.items += [view | offset_and_state(part, offset) for offset, view in views]
        if not viewer.room:
            scanner.offset = views[-1][0] + 1
    return page


def _step_back(parts: Mapping[int, Part], place: tuple[int, ...], count: int) -> str | None:
    """The cursor of the entry that lies `count` live ones before a place, or of the first. None if none is before."""
    cursor = None
    for index in reversed([index for index in parts if index <= place[0]]):
        stream = parts[index].stream
        end = place[1] if index == place[0] else stream.next_offset
        for extent in reversed(stream.extents):
            for live in reversed(
                [*extent.settled.gaps(extent.first, min(end, extent.end))] if extent.first < end else []
            ):
                cursor, count = to_cursor(index, live[-count:][0]), count - len(live)
                if count <= 0:
                    return cursor
    return cursor


def messages_in(broker: Broker, source: Source, count_max: int = 10_000) -> Deferred[list[NeutralMessage]]:
    """Whole messages, all at once: a queue's waiting ones in the order of delivery, or a topic's in that of arrival."""

    async def collect() -> list[NeutralMessage]:
        scanner, messages = Scanner(broker, source), list[Message]()
        while len(messages) < count_max and (part := scanner.next_part()):
            entries = await scanner.read(part)
            in_flight = part.in_flight if isinstance(part, PriorityLevel) else ()
            messages += [each[1] for each in entries if each[0] not in in_flight and not _has_expired(part, each)]
        if isinstance(source, Topic):
            messages.sort(key=attrgetter("position"))
        return [broker.codecs.decode(message) for message in messages[:count_max]]

    return Deferred.fromCoroutine(collect())


def _has_expired(part: Part, entry: Entry) -> bool:
    """Such a message stays until it reaches the head, but no consumer will get it."""
    return isinstance(part, PriorityLevel) and entry[0] not in part.in_flight and part.queue.has_expired(entry[1])
