"""All of a broker's topics: making, finding and deleting them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import cast

import attrs

from qmesh import topic_names
from qmesh.broker.errors import LimitError, NotFoundError, PreconditionFailedError
from qmesh.broker.messages.message import Message
from qmesh.broker.messages.values import check_storable
from qmesh.broker.runtime.context import Context
from qmesh.broker.runtime.timers import Timers
from qmesh.broker.store import Entry, Stream, Table, TableRow
from qmesh.broker.store.ranges import RangeSet
from qmesh.broker.topics.codec import RETRY_TOPIC, ITopicCodec
from qmesh.broker.topics.delivered import DELIVERED_RANGES
from qmesh.broker.topics.errors import IllegalMessageError
from qmesh.broker.topics.filters import Filter, compile_filter
from qmesh.broker.topics.partition import Failed
from qmesh.broker.topics.retention import READ_MARKS, Retention
from qmesh.broker.topics.settings import AUTO_CREATED_PARTITIONS_MAX, TopicSettings, built_in_topics, upgraded
from qmesh.broker.topics.topic import CURSORS, Topic, TopicHost, TopicPartition
from qmesh.logs import quoted

DELAY_MS_MAX = 3650 * 86_400_000


class TopicRow(TableRow):
    settings: TopicSettings
    stream_ids: list[int]
    """One for each partition."""


TOPICS = Table("topics", tuple[str], TopicRow)
DELETED_TOPICS = Table("deleted topics", tuple[str], int)  # name -> the log position at which it was deleted


class Topics:
    def __init__(self, context: Context, timers: Timers, half_messages: Stream) -> None:
        self._context = context
        self.started_ms = context.scheduler.monotonic_ms()
        """Since when their messages have been counted."""
        self._store = store = context.store
        self._timers = timers
        self._half_messages = half_messages
        self._retention = Retention(context, self.matches)
        self._topics: dict[str, Topic] = {}
        self._partitions: dict[Stream, TopicPartition] = {}
        self._deleted_at = store.table(DELETED_TOPICS)
        self.get = self._topics.get
        self.built_in = built_in_topics(context.settings.cluster, context.settings.auto_create_topics)
        self.watchers: list[Callable[[], object]] = []
        """Called after a topic is made, changed or deleted."""
        for (name,), row in store.table(TOPICS).items():
            topic = self._topics[name] = Topic(context, timers, name, upgraded(row.settings))
            for stream_id in row.stream_ids:
                partition = self._add_partition(topic, store.streams[stream_id])
                partition.mark_read(store.table(READ_MARKS).get((stream_id,), 0))
        for (name, group, index), offset in store.table(CURSORS).items():
            self._topics[name].cursors.setdefault(group, {})[index] = offset
        for (stream_id, kind, expression), bounds in store.table(DELIVERED_RANGES).items():
            if (stream := store.streams.get(stream_id)) in self._partitions:  # or a repair has lost its topic
                self._partitions[stream].delivered.by_filter[Filter(kind, expression)] = RangeSet.of(bounds)

    def attach(self, host: TopicHost) -> None:
        """Give each topic an exchange in a virtual host, from now on."""
        self._host = host
        for topic in self:
            topic.attach(host)

    def __iter__(self) -> Iterator[Topic]:
        return iter(self._topics.values())

    def __len__(self) -> int:
        return len(self._topics)

    # Finding

    def names(self) -> list[str]:
        """With those of the built-in topics that have not been used yet."""
        return list(self.built_in | self._topics)

    def find(self, name: str) -> Topic:
        """Raises `NotFoundError`. A built-in topic is made on first use."""
        if topic := self._topics.get(name):
            return topic
        if name in self.built_in:
            return self.declare(name, self.built_in[name])
        raise NotFoundError(
            f"the topic {quoted(name)} does not exist on this broker: make it with `qmesh topic create`"
        )

    def settings_of(self, name: str) -> TopicSettings | None:
        topic = self._topics.get(name)
        return topic.settings if topic else self.built_in.get(name)

    def locate(
        self, position: int, done: Callable[[tuple[TopicPartition, Entry] | None], None], failed: Failed
    ) -> None:
        """Find the topic message at a position, which may be any number at all."""

        def located(found: tuple[Stream, Entry] | None) -> None:
            done((self._partitions[found[0]], found[1]) if found and found[0] in self._partitions else None)

        self._store.locate(position, self._partitions, located, failed)

    # Making and deleting

    def declare(self, name: str, settings: TopicSettings) -> Topic:
        """Make a topic, or change its settings."""
        limits = self._context.settings
        topic = self._topics.get(name)
        topic_names.check_topic(name, PreconditionFailedError)
        if not 1 <= settings.partition_count <= limits.partitions_max:
            raise LimitError(f"a topic has 1 to {limits.partitions_max} queues, not {settings.partition_count}")
        if not all(
            0 <= (count or 0) <= settings.partition_count for count in (settings.read_count, settings.write_count)
        ):
            raise PreconditionFailedError(f"a topic's readable and writable queues are 0 to {settings.partition_count}")
        check_storable(settings=attrs.asdict(settings))
        if topic is None:
            if len(self._topics) >= limits.topics_max:
                raise LimitError(f"the broker has its limit of {len(self._topics)} topics: delete some")
            topic = self._topics[name] = Topic(self._context, self._timers, name, settings)
            topic.attach(self._host)
        elif topic.settings == settings:
            return topic
        topic.settings = settings
        with self._store.atomic():
            while len(topic.partitions) < settings.partition_count:
                self._add_partition(topic, self._store.create_stream(durable=True))
            self._store.put(TOPICS, (name,), TopicRow(settings, [each.stream.id for each in topic.partitions]))
        self._announce()
        return topic

    def auto_create(self, name: str, partition_count: int) -> Topic:
        """Make a topic for the send that first names it, if the broker's settings allow that."""
        topic_names.check_topic(name, PreconditionFailedError)
        limits = self._context.settings
        if not limits.auto_create_topics:
            reason = "automatic creation is off"
        elif len(self._topics) >= limits.auto_created_topics_max:
            reason = f"sends make none once the broker has {limits.auto_created_topics_max}"
        else:
            count = min(max(partition_count, 1), AUTO_CREATED_PARTITIONS_MAX)
            return self.declare(name, TopicSettings(partition_count=count))
        raise NotFoundError(f"the topic {name} does not exist, and {reason}: create it first")

    def system_topic(self, name: str) -> Topic:
        """A topic that the broker itself writes to, such as a group's retry topic. It is made when it is needed."""
        return self._topics.get(name) or self.declare(name, TopicSettings(partition_count=1))

    def delete(self, name: str) -> None:
        """With its messages and offsets. A missing topic is no error."""
        topic = self._topics.pop(name, None)
        if topic is None:
            return
        topic.deleted = True
        with self._store.atomic():
            self._host.remove_topic(topic)
            for group in list(topic.cursors):
                topic.forget_group(group)
            for partition in topic.partitions:
                del self._partitions[partition.stream]
                self._store.delete(READ_MARKS, (partition.stream.id,))
                for wanted in list(partition.delivered.by_filter):
                    partition.delivered.forget(wanted)
                partition.destroy()
            self._store.delete(TOPICS, (name,))
            self._store.put(DELETED_TOPICS, (name,), self._store.position)
        topic.partitions = []  # Each points back at it, and collecting thousands of such cycles would stop the loop.
        self._announce()

    def was_deleted_since(self, name: str, position: int) -> bool:
        """Whether the delayed message, half message or retry at a position belongs to a topic that is gone.

        Finding those at the deletion would mean reading all of them, so each is recognized when its turn comes.
        """
        return position < self._deleted_at.get((name,), 0)

    def is_orphan_retry(self, topic: str, message: Message) -> bool:
        """Whether a stored message of a topic is the retry of one whose own topic has been deleted."""
        if not (self._deleted_at and topic.startswith(topic_names.RETRY_PREFIX)):
            return False
        origin = self.codec.properties(self.convert(message)).get(RETRY_TOPIC, "")
        return self.was_deleted_since(origin, message.position)

    # Messages

    @cached_property
    def format(self) -> int:
        """The id of the message format in which consumer groups read."""
        return self._context.codecs.topic_formats[0]

    @cached_property
    def codec(self) -> ITopicCodec:
        return cast(ITopicCodec, self._context.codecs[self.format])

    def convert(self, message: Message) -> Message:
        return self._context.codecs.convert(message, self.format)

    def matches(self, wanted: Filter, message: Message) -> bool:
        return compile_filter(wanted)(self.codec, self.convert(message))

    def check_size(self, body_bytes: int) -> None:
        if body_bytes > (limit := self._context.settings.message_bytes_max):
            raise IllegalMessageError(
                f"a message or batch of {body_bytes} bytes is over this broker's limit of {limit}: "
                "split it, or raise message_bytes_max"
            )

    def level_delay_ms(self, level: int) -> int:
        """Delay levels count from 1, and those past the last mean the last."""
        levels = self._context.settings.delay_levels
        return int(1000 * levels[min(max(level, 1), len(levels)) - 1])

    def due_after(self, delay_ms: int) -> int | None:
        """When a message with some delay is due, or None for at once."""
        if delay_ms > DELAY_MS_MAX:
            raise IllegalMessageError("a message can be delayed by ten years at most: check the unit of its time")
        return self._context.scheduler.due_after(delay_ms) if delay_ms > 0 else None

    def release(self, name: str, index: int, message: Message) -> None:
        """Take in a delayed message or a retry that has fallen due. One of a deleted topic goes with that topic."""
        topic = self._topics.get(name)
        if topic and not self.was_deleted_since(name, message.position) and not self.is_orphan_retry(name, message):
            topic.place(index, message)

    def enforce_retention(self) -> None:
        for topic in self:
            self._retention.enforce(topic)
        if self._deleted_at:
            oldest = min(self._waiting_positions(), default=self._store.position)
            for key in [key for key, position in self._deleted_at.items() if position <= oldest]:
                self._store.delete(DELETED_TOPICS, key)

    def _waiting_positions(self) -> Iterable[int]:
        """For each stream that can hold a deleted topic's messages, a position below which it has none."""
        retries = [topic for topic in self if topic.name.startswith(topic_names.RETRY_PREFIX)]
        streams = [self._timers.stream, self._half_messages, *(each.stream for it in retries for each in it.partitions)]
        return (extent.segment for stream in streams if (extent := stream.extent_at(stream.first_offset)))

    def _add_partition(self, topic: Topic, stream: Stream) -> TopicPartition:
        self._partitions[stream] = topic.add_partition(stream)
        return self._partitions[stream]

    def _announce(self) -> None:
        for watcher in self.watchers:
            watcher()
