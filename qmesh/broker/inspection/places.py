"""What has become of each stored copy of a message.

The log says which streams a message joined, and the broker says what has become of it in each. A settled entry doesn't
say why it was settled. But a dead letter or a retry is a newer copy that names its origin and where that failed, so the
search meets it first and leaves a mark for the older one. The cursor carries the marks that are still unused.
"""

from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Final
from zlib import crc32

import attrs

from qmesh.broker.broker import Broker
from qmesh.broker.commits import is_envelope
from qmesh.broker.errors import BrokerError
from qmesh.broker.groups.filter_history import SKIPPED
from qmesh.broker.inspection.access_scope import AccessScope, Resource
from qmesh.broker.inspection.browsing import Part, PriorityLevel, Source, offset_and_state, parts_of
from qmesh.broker.inspection.delayed import can_view, place_of
from qmesh.broker.inspection.pages import View
from qmesh.broker.inspection.views import jsonable
from qmesh.broker.runtime.timers import Destination
from qmesh.broker.store.history import Stored
from qmesh.broker.topics.filters import EVERYTHING, Filter
from qmesh.broker.topics.topic import Topic, TopicPartition
from qmesh.topic_names import DEAD_LETTER_PREFIX, RETRY_PREFIX, TOPIC_HOST, TOPIC_PREFIX, owner_of

PLACES_MAX: Final = 100
"""Shown for one copy, and groups shown for one place."""
MARKS_MAX: Final = 500
_FATES = ("dead_lettered", "retried")


@attrs.frozen
class Copy:
    stored: Stored
    destination: Destination | None
    view: View
    exchange: str
    died_in: str | None
    message_id: str | None
    origin: int | str | None
    """What a dead letter or a retry was made from: a position, or the message id if a client gave only that."""


class Places:
    """Says where each copy is now, as far as the user may see. Give it the newest first."""

    def __init__(self, broker: Broker, scope: AccessScope, marks: list[int]) -> None:
        self._broker = broker
        self._scope = scope
        self.marks = marks

    @cached_property
    def _parts(self) -> dict[int, Part]:
        sources: list[Source] = [*self._broker.queues(), *self._broker.topics]
        return {part.stream.id: part for source in sources for part in parts_of(source)}

    def of(self, copy: Copy) -> list[View]:
        places = (self._place(copy, stream_id, offset) for stream_id, offset in copy.stored.targets)
        blank: View = {"vhost": TOPIC_HOST, "partition": None, "offset": None, "due_ms": None, "groups": []}
        shown = [blank | place for place in islice(filter(None, places), PLACES_MAX)]
        self._leave_marks(copy)
        return shown

    def _place(self, copy: Copy, stream_id: int, offset: int) -> View | None:
        broker, scope = self._broker, self._scope
        if copy.destination is not None:
            if not can_view(broker, scope, copy.destination, copy.stored.message.position):
                return None
            place, _ = place_of(copy.destination, scope)
            due_ms = copy.stored.message.time_ms
            return place | {"state": self._timer_state(offset, due_ms), "due_ms": due_ms}
        if stream_id == broker.half_messages.stream.id:
            name = copy.exchange.removeprefix(TOPIC_PREFIX)
            state = "uncommitted" if broker.half_messages.stream.is_live(offset) else "settled"
            return {"kind": "transaction", "name": name, "state": state} if scope.reads(scope.topic(name)) else None
        match self._parts.get(stream_id):
            case PriorityLevel() as part:
                return self._in_queue(copy, part, offset)
            case TopicPartition() as partition:
                return self._in_topic(copy, partition, offset)
        if is_envelope(copy.stored.message):
            return None
        return {"kind": "deleted", "name": "", "state": "settled"} if scope.user.unrestricted else None

    def _timer_state(self, offset: int, due_ms: int) -> str:
        timers = self._broker.timers
        if timers.stream.is_live(offset):
            return "delayed"
        return "cancelled" if timers.was_cancelled(offset) or due_ms > self._broker.scheduler.now_ms() else "settled"

    def _in_queue(self, copy: Copy, part: PriorityLevel, offset: int) -> View | None:
        queue, place = part.queue, offset_and_state(part, offset)
        resource = queue.virtual_host.name, queue.name
        if not self._scope.reads(resource):
            return None
        if place["state"] == "settled" and self._use_mark("dead_lettered", resource, copy.stored.message.position):
            place["state"] = "dead_lettered"
        return {"kind": "queue", "vhost": queue.virtual_host.name, "name": jsonable(queue.name)} | place

    def _in_topic(self, copy: Copy, partition: TopicPartition, offset: int) -> View | None:
        topic, scope, place = partition.topic, self._scope, offset_and_state(partition, offset)
        if not scope.reads(scope.topic(topic.name)):
            return None
        groups = (group for group in self._broker.groups.of_topic(topic) if scope.reads(scope.group(group)))
        states = {group: self._in_group(copy, partition, offset, group) for group in islice(groups, PLACES_MAX)}
        shown = [{"name": group, "state": state} for group, state in states.items() if state]
        return {"kind": "topic", "name": topic.name, "groups": shown} | place

    def _in_group(self, copy: Copy, partition: TopicPartition, offset: int, group: str) -> str | None:
        """The message's state for one group, or None if it was removed before the group came to it."""
        names = copy.stored.message.position, copy.origin, copy.message_id  # every retry names the first message
        fates = [fate for fate in _FATES if self._use_mark(fate, self._scope.group(group), *names)]
        if fates:
            return fates[0]
        popped = partition.popped.get(group)
        if popped and popped.is_in_flight(offset):
            return "in_flight"
        if popped.has_passed(offset) if popped else (partition.topic.committed(group, partition.index) or 0) > offset:
            return self._how_passed(copy, self._broker.groups.offsets.filters.filter_at(group, partition, offset))
        return "waiting" if partition.stream.is_live(offset) else None

    def _how_passed(self, copy: Copy, wanted: Filter) -> str:
        if wanted == SKIPPED:
            return "skipped"
        with suppress(BrokerError):  # The message or the filter can't be read.
            if wanted != EVERYTHING and not self._broker.topics.matches(wanted, copy.stored.message):
                return "filtered_out"
        return "settled"

    def _leave_marks(self, copy: Copy) -> None:
        """Note where a dead letter or a retry failed, if the user may read that place, since the cursor shows it."""
        scope, origin, marks = self._scope, copy.origin or copy.message_id, list[tuple[str, Resource]]()
        match copy.destination, self._parts.get(copy.stored.targets[0][0]):
            case None, PriorityLevel(queue=queue) if copy.died_in is not None and copy.stored.message.origin:
                marks = [("dead_lettered", (queue.virtual_host.name, copy.died_in))]
            case (["topic", topic, _], _) | (None, TopicPartition(topic=Topic(name=topic))) if origin:
                groups = zip(_FATES, (owner_of(topic, DEAD_LETTER_PREFIX), owner_of(topic, RETRY_PREFIX)), strict=True)
                marks = [(fate, scope.group(group)) for fate, group in groups if group is not None]
                marks = [each for each in marks if _mark(*each, origin) not in self.marks]  # a retry is stored twice
        self.marks += [_mark(fate, resource, origin) for fate, resource in marks if scope.reads(resource)]
        del self.marks[:-MARKS_MAX]

    def _use_mark(self, fate: str, resource: Resource, *names: int | str | None) -> bool:
        for name in names:
            if (mark := _mark(fate, resource, name)) in self.marks:
                self.marks.remove(mark)
                return True
        return False


def _mark(fate: str, resource: Resource, name: int | str | None) -> int:
    return crc32(repr((fate, resource, name)).encode())
