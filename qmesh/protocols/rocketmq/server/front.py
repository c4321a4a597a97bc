"""Topics and groups in RocketMQ's terms, for an operator's tools."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
from zope.interface import implementer

from qmesh.broker import (
    Broker,
    Message,
    NeutralMessage,
    Partition,
    PreconditionFailedError,
    Topic,
    TopicSettings,
)
from qmesh.broker.topics.front import GroupMember, ITopicFront
from qmesh.protocols.formats import ROCKETMQ
from qmesh.protocols.rocketmq.server.catalog import AGE_LIMIT, SIZE_LIMIT, Catalog, check_perm
from qmesh.protocols.rocketmq.server.members import Members
from qmesh.protocols.rocketmq.server.offsets import Offsets
from qmesh.protocols.rocketmq.server.payload import NEW_PROPERTIES_BYTES_MAX, to_message, to_record
from qmesh.protocols.rocketmq.server.settings import RocketMQSettings
from qmesh.protocols.rocketmq.wire import names
from qmesh.protocols.rocketmq.wire.bodies import TopicConfig
from qmesh.protocols.rocketmq.wire.codes import Perm
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal
from qmesh.protocols.rocketmq.wire.ids import decode_offset_id, new_unique_key
from qmesh.protocols.rocketmq.wire.properties import Property
from qmesh.protocols.rocketmq.wire.records import Record


def front_of(broker: Broker) -> ITopicFront:
    """A broker with no RocketMQ listener has topics all the same, and gets a front with no members."""
    if broker.topics.front is None:
        settings = RocketMQSettings()
        catalog, members = Catalog(broker, settings), Members(broker.loop.clock.seconds)
        broker.topics.front = TopicFront(broker, catalog, members, Offsets(broker, settings, catalog, members))
    return broker.topics.front


@implementer(ITopicFront)
class TopicFront:
    def __init__(self, broker: Broker, catalog: Catalog, members: Members, offsets: Offsets) -> None:
        self._broker = broker
        self._catalog = catalog
        self._members = members
        self._offsets = offsets

    def declare(self, name: str, settings: TopicSettings) -> None:
        topic, count = self._broker.topics.get(name), settings.partition_count
        config = self._catalog.topic_config(name) or TopicConfig(name, count, count)
        if topic is None or topic.settings.partition_count != count:
            config = msgspec.structs.replace(config, read_queue_nums=count, write_queue_nums=count)
        limits = config.attributes | {AGE_LIMIT: settings.age_ms_max, SIZE_LIMIT: settings.bytes_max}
        attributes = {key: str(value) for key, value in limits.items() if value is not None}
        with _as_broker_error():
            self._catalog.declare_topic(msgspec.structs.replace(config, attributes=attributes))

    def compose(
        self, topic: Topic, body: bytes, tag: str, keys: Sequence[str], properties: Mapping[str, str]
    ) -> Message:
        if any(key.split() != [key] for key in keys):
            raise PreconditionFailedError("a message's key can't be empty or hold a space")
        own = {Property.TAGS: tag, Property.KEYS: " ".join(keys), Property.UNIQUE_KEY: new_unique_key()}
        merged = {**properties, **{name: value for name, value in own.items() if value}}
        with _as_broker_error():
            check_perm(topic, Perm.WRITE)
            record = Record(topic.name, body, merged, born_time=self._broker.scheduler.now_ms())
            return to_message(record, NEW_PROPERTIES_BYTES_MAX)

    def groups(self) -> Collection[str]:
        return self._catalog.groups

    def members(self, group: str) -> list[GroupMember]:
        live = self._members.consumer_groups.get(group)
        return [
            GroupMember(
                client_id=member.client_id,
                address=member.connection.address,
                language=member.connection.language,
                broadcast=not member.shares_queues,
                subscriptions={topic: each.sub_string for topic, each in member.subscriptions.items()},
                standing_by=member.conflict,
            )
            for member in (live.members.values() if live else ())
        ]

    def subscribers(self, topic: str) -> Iterable[str]:
        groups = self._members.consumer_groups.values()
        return [each.name for each in groups if topic in each.subscribers and each.subscribers[topic].shares_queues]

    def reset(self, group: str, offsets: Mapping[Partition, int]) -> dict[Partition, int | None]:
        before = {partition: self._offsets.position(group, partition) for partition in offsets}
        self._offsets.reset(group, offsets)
        return before

    def retrying_group(self, topic: str) -> str | None:
        return names.owner_of(topic) if topic.startswith(names.RETRY_PREFIX) else None

    def failed_group(self, topic: str) -> str | None:
        return names.owner_of(topic) if topic.startswith(names.DEAD_LETTER_PREFIX) else None

    def attempts(self, message: Message) -> int:
        return max(to_record(message).reconsume_times, 1) if message.format == ROCKETMQ.id else 1

    def revive(self, group: str, letter: Message) -> None:
        record = to_record(self._broker.codecs.convert(letter, ROCKETMQ.id))
        record.topic, record.reconsume_times = names.retry_topic(group), 0
        record.properties.pop(Property.RECONSUME_TIME, None)
        with _as_broker_error():
            self._catalog.own_topic(record.topic).publish(0, to_message(record))

    def keys_of(self, message: NeutralMessage) -> Iterable[str]:
        values = (message.headers.get(name) for name in (Property.KEYS, Property.ORIGIN_MESSAGE_ID))
        return [key for value in values if isinstance(value, str) for key in value.split()]

    def position_of(self, offset_id: str) -> int | None:
        try:
            return decode_offset_id(offset_id)[1]
        except Malformed:
            return None


@contextmanager
def _as_broker_error() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise PreconditionFailedError(str(refusal)) from None
