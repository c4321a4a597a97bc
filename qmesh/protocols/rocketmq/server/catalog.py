"""The core's topics in RocketMQ's terms, and the settings of consumer groups."""

from collections.abc import Mapping
from typing import Any, Final

import attrs
import msgspec

from qmesh.broker import Broker, Partition, Table, Topic, TopicSettings
from qmesh.protocols.rocketmq.server.settings import RocketMQSettings
from qmesh.protocols.rocketmq.wire import names
from qmesh.protocols.rocketmq.wire.bodies import GroupConfig, TopicConfig
from qmesh.protocols.rocketmq.wire.codes import Perm, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted

AGE_LIMIT: Final = "qmesh.max.age.ms"
SIZE_LIMIT: Final = "qmesh.max.bytes"
UNSETTLED_TOPIC: Final = "TRANS_CHECK_MAX_TIME_TOPIC"
GROUP_TOPIC_PREFIXES: Final = (names.RETRY_PREFIX, names.DEAD_LETTER_PREFIX)

_GROUPS: Final = Table("rocketmq groups", tuple[str], GroupConfig)
_DEFAULT_QUEUE_COUNT: Final = 8
_TRACE_AGE_MS: Final = 72 * 3_600_000


class Catalog:
    """Built-in topics have a route from the start, and are made in the core when they are first used."""

    def __init__(self, broker: Broker, settings: RocketMQSettings) -> None:
        self._topics = broker.topics
        self._store = broker.store
        self._half_messages = broker.half_messages
        self._settings = settings
        self.reply_topic = names.reply_topic(settings.cluster)
        built_in = [
            TopicConfig(self.reply_topic, 1, 1),
            TopicConfig(names.TRACE_TOPIC, 1, 1, attributes={AGE_LIMIT: str(_TRACE_AGE_MS)}),
        ]
        if settings.auto_create_topics:
            count = _DEFAULT_QUEUE_COUNT
            built_in.append(TopicConfig(names.DEFAULT_TOPIC, count, count, Perm.READ_WRITE | Perm.INHERIT))
        self.built_in = {config.topic_name: config for config in built_in}
        self.groups = {config.group_name: config for config in broker.store.table(_GROUPS).values()}

    def topic(self, name: str) -> Topic:
        if topic := self._topics.get(name):
            return topic
        if name in self.built_in:
            return self.declare_topic(self.built_in[name])
        raise Refusal(Response.TOPIC_NOT_EXIST, f"the topic {quoted(name)} does not exist on this broker: create it")

    def is_new(self, topic: str) -> bool:
        """Whether a send would make it, or the group that it belongs to."""
        if (group := names.owner_of(topic)) is not None:
            return group not in self.groups
        return self._topics.get(topic) is None and topic not in self.built_in

    def topic_of_transaction(self, position: int) -> str | None:
        half = self._half_messages.pending.get(position)
        return half.topic if half else None

    def topic_for_send(self, name: str, queue_count: int) -> Topic:
        """Make it, if a send may."""
        names.check_topic(name)
        if self._topics.get(name) or name in self.built_in:
            return self.topic(name)
        if (group := names.owner_of(name)) is not None:
            self.group(group)
            return self.own_topic(name)
        if not self._settings.auto_create_topics:
            reason = "automatic creation is off"
        elif len(self._topics) >= self._settings.auto_created_topics_max:
            reason = f"sends make none once the broker has {self._settings.auto_created_topics_max}"
        else:
            count = min(max(queue_count, 1), _DEFAULT_QUEUE_COUNT)
            return self.declare_topic(TopicConfig(name, count, count))
        raise Refusal(Response.TOPIC_NOT_EXIST, f"the topic {name} does not exist, and {reason}: create it first")

    def own_topic(self, name: str) -> Topic:
        """One that the broker writes to, and makes when it needs it."""
        return self._topics.get(name) or self.declare_topic(TopicConfig(name, 1, 1))

    def partition(self, topic_name: str, queue_id: int) -> Partition | None:
        topic = self._topics.get(topic_name)
        return topic.partitions[queue_id] if topic and 0 <= queue_id < len(topic.partitions) else None

    def declare_topic(self, config: TopicConfig) -> Topic:
        names.check_topic(config.topic_name)
        if not 0 <= config.perm <= 7 or min(config.read_queue_nums, config.write_queue_nums) < 0:
            raise Malformed("a topic's perm is 0 to 7, and its numbers of queues can't be negative")
        settings = TopicSettings(
            partition_count=max(config.read_queue_nums, config.write_queue_nums, 1),
            age_ms_max=_limit(config.attributes, AGE_LIMIT),
            bytes_max=_limit(config.attributes, SIZE_LIMIT),
        )
        attributes = msgspec.to_builtins(config)
        return self._topics.declare(config.topic_name, attrs.evolve(settings, attributes=attributes))

    def topic_config(self, name: str) -> TopicConfig | None:
        topic = self._topics.get(name)
        return config_of(topic) if topic else self.built_in.get(name)

    def topic_configs(self) -> dict[str, TopicConfig]:
        return self.built_in | {topic.name: config_of(topic) for topic in self._topics}

    def group(self, name: str) -> GroupConfig:
        """Make it if it is new."""
        return self.groups.get(name) or self.declare_group(GroupConfig(name))

    def declare_group(self, config: GroupConfig) -> GroupConfig:
        names.check_group(config.group_name)
        if config.group_name not in self.groups and len(self.groups) >= self._settings.groups_max:
            raise Refusal(
                Response.SUBSCRIPTION_GROUP_NOT_EXIST,
                f"the broker has its limit of {len(self.groups)} consumer groups: delete some",
            )
        if max(map(int.bit_length, (each for each in msgspec.structs.astuple(config) if isinstance(each, int)))) > 31:
            raise Malformed("the numbers in a group's settings must fit in 32 bits")
        self._store.put(_GROUPS, (config.group_name,), config)
        self.groups[config.group_name] = config
        return config

    def delete_group(self, name: str) -> None:
        self.groups.pop(name, None)
        self._store.delete(_GROUPS, (name,))


def config_of(topic: Topic) -> TopicConfig:
    """A topic that was made through another protocol has no attributes of ours."""
    count = topic.settings.partition_count
    defaults: dict[str, Any] = {"topicName": topic.name, "readQueueNums": count, "writeQueueNums": count}
    return msgspec.convert(defaults | dict(topic.settings.attributes), TopicConfig)


def check_perm(topic: Topic, perm: int) -> None:
    if not topic.settings.attributes.get("perm", Perm.READ_WRITE) & perm:
        verb = "read" if perm == Perm.READ else "written"
        raise Refusal(Response.NO_PERMISSION, f"{topic} may not be {verb}: change its perm with updateTopic")


def _limit(attributes: Mapping[str, str], name: str) -> int | None:
    text = attributes.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise Malformed(f"the topic attribute {name} must be a whole number above zero, not {quoted(text)}")
    return None if text is None else int(text)
