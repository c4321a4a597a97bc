"""All of a broker's topics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from qmesh.broker.context import Context
from qmesh.broker.errors import LimitError
from qmesh.broker.store import Entry, Stream, Table, TableRow
from qmesh.broker.timers import Timers
from qmesh.broker.topics.front import ITopicFront
from qmesh.broker.topics.partition import Failed, Partition
from qmesh.broker.topics.retention import READ_MARKS, enforce_retention
from qmesh.broker.topics.topic import CURSORS, Topic, TopicSettings
from qmesh.broker.values import check_storable

if TYPE_CHECKING:
    from qmesh.broker.virtual_host import VirtualHost


class TopicRow(TableRow):
    settings: TopicSettings
    stream_ids: list[int]
    """One for each partition."""


TOPICS = Table("topics", tuple[str], TopicRow)


class Topics:
    def __init__(self, context: Context, timers: Timers) -> None:
        self._context = context
        self._store = context.store
        self._timers = timers
        self._topics: dict[str, Topic] = {}
        self._partitions: dict[Stream, Partition] = {}
        self.get = self._topics.get
        self.front: ITopicFront | None = None
        """Set by the protocol that serves topics."""
        self.watchers: list[Callable[[], object]] = []
        """Called after a topic is made, changed or deleted."""
        for (name,), row in self._store.table(TOPICS).items():
            topic = self._topics[name] = Topic(context, timers, name, row.settings)
            for stream_id in row.stream_ids:
                partition = self._add_partition(topic, self._store.streams[stream_id])
                partition.mark_read(self._store.table(READ_MARKS).get((stream_id,), 0))
        for (name, group, index), offset in self._store.table(CURSORS).items():
            self._topics[name].cursors.setdefault(group, {})[index] = offset

    def attach(self, host: VirtualHost) -> None:
        """Give each topic an exchange in a virtual host, from now on."""
        self._host = host
        for topic in self:
            self._join_host(topic)

    def __iter__(self) -> Iterator[Topic]:
        return iter(self._topics.values())

    def __len__(self) -> int:
        return len(self._topics)

    def declare(self, name: str, settings: TopicSettings) -> Topic:
        """Make a topic, or change its settings."""
        limits = self._context.settings
        topic = self._topics.get(name)
        if not 1 <= settings.partition_count <= limits.partitions_max:
            raise LimitError(f"a topic has 1 to {limits.partitions_max} queues, not {settings.partition_count}")
        check_storable(name=name, settings=attrs.asdict(settings))
        if topic is None:
            if len(self._topics) >= limits.topics_max:
                raise LimitError(f"the broker has its limit of {len(self._topics)} topics: delete some")
            topic = self._topics[name] = Topic(self._context, self._timers, name, settings)
            self._join_host(topic)
        elif topic.settings == settings:
            return topic
        topic.settings = settings
        with self._store.atomic():
            while len(topic.partitions) < settings.partition_count:
                self._add_partition(topic, self._store.create_stream(durable=True))
            self._store.put(TOPICS, (name,), TopicRow(settings, [each.stream.id for each in topic.partitions]))
        self._announce()
        return topic

    def delete(self, name: str) -> None:
        """With its messages and offsets. A missing topic is no error."""
        topic = self._topics.pop(name, None)
        if topic is None:
            return
        topic.deleted = True
        with self._store.atomic():
            self._host.topology.remove_topic(topic)
            for group in list(topic.cursors):
                topic.forget_group(group)
            for partition in topic.partitions:
                del self._partitions[partition.stream]
                self._store.delete(READ_MARKS, (partition.stream.id,))
                partition.destroy()
            self._store.delete(TOPICS, (name,))
        self._announce()

    def locate(self, position: int, done: Callable[[tuple[Partition, Entry] | None], None], failed: Failed) -> None:
        """Find the topic message at a position, which may be any number at all."""

        def located(found: tuple[Stream, Entry] | None) -> None:
            done((self._partitions[found[0]], found[1]) if found and found[0] in self._partitions else None)

        self._store.locate(position, self._partitions, located, failed)

    def enforce_retention(self) -> None:
        for topic in self:
            enforce_retention(self._context, topic)

    def _join_host(self, topic: Topic) -> None:
        topic.host = self._host
        self._host.topology.add_topic(topic)

    def _add_partition(self, topic: Topic, stream: Stream) -> Partition:
        self._partitions[stream] = topic.add_partition(stream)
        return self._partitions[stream]

    def _announce(self) -> None:
        for watcher in self.watchers:
            watcher()
