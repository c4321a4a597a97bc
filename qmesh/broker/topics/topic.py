"""A topic: its partitions, its settings, and the offsets that groups have stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from qmesh.broker.context import Context
from qmesh.broker.errors import NotFoundError
from qmesh.broker.message import Message
from qmesh.broker.store import Stream, Table
from qmesh.broker.timers import Timers
from qmesh.broker.topics.partition import Partition

if TYPE_CHECKING:
    from qmesh.broker.routing.topic_exchange import TopicExchange
    from qmesh.broker.virtual_host import VirtualHost

CURSORS = Table("cursors", tuple[str, str, int], int)  # topic, group, partition -> the next offset that it needs


@attrs.frozen(kw_only=True)
class TopicSettings:
    partition_count: int = 4
    """Lowering it removes no partition, so that nothing unread is lost."""
    age_ms_max: int | None = None
    """Messages older than this are deleted even if unread. So are the oldest beyond about `bytes_max`."""
    bytes_max: int | None = None
    attributes: Mapping[str, Any] = attrs.Factory(dict)
    """A protocol's own settings, in values that MessagePack can hold."""


class Topic:
    host: VirtualHost
    exchange: TopicExchange
    """These two are set when it joins its virtual host."""

    def __init__(self, context: Context, timers: Timers, name: str, settings: TopicSettings) -> None:
        self._context = context
        self._store = context.store
        self._alarm = context.alarm
        self._timers = timers
        self.name = name
        self.settings = settings
        self.partitions: list[Partition] = []
        self.cursors: dict[str, dict[int, int]] = {}
        """By group, then by partition. Change them through `commit` and `forget_group`."""
        self.deleted = False

    def __str__(self) -> str:
        return f"topic {self.name!r}"

    def add_partition(self, stream: Stream) -> Partition:
        self.partitions.append(Partition(self._context, self, len(self.partitions), stream))
        return self.partitions[-1]

    def partition(self, index: int) -> Partition:
        if self.deleted:
            raise NotFoundError(f"{self} was deleted")
        if not 0 <= index < len(self.partitions):
            raise NotFoundError(f"{self} has queues 0 to {len(self.partitions) - 1}, and no queue {index}")
        return self.partitions[index]

    @property
    def stored_bytes(self) -> int:
        return sum(partition.stream.live_bytes for partition in self.partitions)

    @property
    def message_count(self) -> int:
        return sum(partition.stream.live_count for partition in self.partitions)

    def publish(self, index: int, message: Message) -> int:
        """Store a message and return its offset. Confirm it only from `Broker.when_synced`."""
        self._alarm.check()
        return self.partition(index).append(message)

    def publish_all(self, index: int, messages: Sequence[Message]) -> int:
        """`publish` for several, at much less cost. Returns the first offset."""
        self._alarm.check()
        return self.partition(index).append_all(messages)

    def publish_at(self, due_ms: int, index: int, message: Message) -> None:
        """Store a message that joins a partition when it is due. It gets a new position then."""
        self._alarm.check()
        self.partition(index)
        self._timers.add(due_ms, ["topic", self.name, index], message)

    def republish(self, index: int, message: Message, due_ms: int | None = None) -> None:
        """Store a retry or a dead letter, even on a nearly full disk: consumers must be able to go on and free it."""
        if not self._store.can_copy:
            self._alarm.check()
        partition = self.partition(index)
        if due_ms is None:
            partition.append(message)
        else:
            self._timers.add(due_ms, ["topic", self.name, index], message)

    def purge(self) -> int:
        """Drop every message that readers can see, and return how many there were."""
        count = self.message_count
        with self._store.atomic():
            for partition in self.partitions:
                partition.trim(partition.end)
        return count - self.message_count

    def committed(self, group: str, index: int) -> int | None:
        return self.cursors.get(group, {}).get(index)

    def commit(self, group: str, index: int, offset: int) -> None:
        """Store the next offset that a group needs, forwards or backwards."""
        partition = self.partition(index)
        offset = min(max(offset, 0), partition.end)
        if self.committed(group, index) != offset:
            self.cursors.setdefault(group, {})[index] = offset
            self._store.put(CURSORS, (self.name, group, index), offset)

    def forget_group(self, group: str) -> None:
        for index, offset in self.cursors.pop(group, {}).items():
            self.partitions[index].mark_read(offset)
            self._store.delete(CURSORS, (self.name, group, index))

    def lag(self, group: str) -> int:
        """How many kept messages a group has still to pass."""
        offsets = self.cursors.get(group, {})
        return sum(each.lag(offsets.get(each.index, 0)) for each in self.partitions)
