"""The core's topic settings to and from RocketMQ's TopicConfig."""

from collections.abc import Iterable, Mapping
from typing import Final

from qmesh.broker import TopicSettings
from qmesh.broker.topics.topics import Topics
from qmesh.protocols.rocketmq.wire.bodies import TopicConfig, TopicConfigs
from qmesh.protocols.rocketmq.wire.codes import Perm
from qmesh.protocols.rocketmq.wire.errors import Malformed, quoted

AGE_LIMIT: Final = "qmesh.max.age.ms"
SIZE_LIMIT: Final = "qmesh.max.bytes"


def config_of(topics: Topics, name: str) -> TopicConfig | None:
    settings, topic = topics.settings_of(name), topics.get(name)
    if settings is None:
        return None
    held_count = len(topic.partitions) if topic else settings.partition_count
    return TopicConfig(
        name,
        held_count if settings.read_count is None else settings.read_count,
        settings.partition_count if settings.write_count is None else settings.write_count,
        settings.is_readable * Perm.READ | settings.is_writable * Perm.WRITE | settings.is_template * Perm.INHERIT,
        order=settings.is_ordered,
        attributes=attributes_of(settings),
    )


def configs_of(topics: Topics, names: Iterable[str]) -> TopicConfigs:
    return TopicConfigs({name: config for name in names if (config := config_of(topics, name))})


def attributes_of(settings: TopicSettings) -> dict[str, str]:
    attributes = {**settings.attributes, AGE_LIMIT: settings.age_ms_max, SIZE_LIMIT: settings.bytes_max}
    return {name: str(value) for name, value in attributes.items() if value is not None}


def settings_of(config: TopicConfig) -> TopicSettings:
    if not 0 <= config.perm <= 7:
        raise Malformed("a topic's perm is 0 to 7")
    return TopicSettings(
        partition_count=max(config.read_queue_nums, config.write_queue_nums, 1),
        read_count=config.read_queue_nums,
        write_count=config.write_queue_nums,
        is_readable=bool(config.perm & Perm.READ),
        is_writable=bool(config.perm & Perm.WRITE),
        is_template=bool(config.perm & Perm.INHERIT),
        is_ordered=config.order,
        age_ms_max=_limit(config.attributes, AGE_LIMIT),
        bytes_max=_limit(config.attributes, SIZE_LIMIT),
        attributes=config.attributes,
    )


def _limit(attributes: Mapping[str, str], name: str) -> int | None:
    text = attributes.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise Malformed(f"the topic attribute {name} must be a whole number above zero, not {quoted(text)}")
    return None if text is None else int(text)
