"""A topic's configuration."""

from collections.abc import Mapping
from typing import Any, Final

import attrs

from qmesh import topic_names

AUTO_CREATED_PARTITIONS_MAX: Final = 8
_TRACE_AGE_MS: Final = 72 * 3_600_000


@attrs.frozen(kw_only=True)
class TopicSettings:
    partition_count: int = 4
    """Lowering it removes no partition, so that nothing unread is lost. Those past it take no new messages."""
    read_count: int | None = None
    """How many partitions consumers are told of, if not all that the topic has."""
    write_count: int | None = None
    """Over how many partitions new messages are spread, if not `partition_count`."""
    is_readable: bool = True
    is_writable: bool = True
    is_template: bool = False
    """Producers may use its route for a topic that doesn't exist yet."""
    is_ordered: bool = False
    age_ms_max: int | None = None
    """Messages older than this are deleted even if unread. So are the oldest beyond about `bytes_max`."""
    bytes_max: int | None = None
    attributes: Mapping[str, Any] = attrs.Factory(dict)
    """Whatever else an operator has set. The core only keeps it."""


def built_in_topics(cluster: str, auto_create: bool) -> dict[str, TopicSettings]:
    """The topics that have a route from the start, and are made when they are first used."""
    topics = {
        topic_names.reply_topic(cluster): TopicSettings(partition_count=1),
        topic_names.TRACE_TOPIC: TopicSettings(partition_count=1, age_ms_max=_TRACE_AGE_MS),
    }
    if auto_create:
        topics[topic_names.DEFAULT_TOPIC] = TopicSettings(partition_count=AUTO_CREATED_PARTITIONS_MAX, is_template=True)
    return topics


def upgraded(stored: TopicSettings) -> TopicSettings:
    """Store format 1 kept RocketMQ's whole TopicConfig in `attributes`."""
    config = stored.attributes
    if not isinstance(perm := config.get("perm"), int):
        return stored
    return attrs.evolve(
        stored,
        read_count=config["readQueueNums"],
        write_count=config["writeQueueNums"],
        is_readable=bool(perm & 4),
        is_writable=bool(perm & 2),
        is_template=bool(perm & 1),
        is_ordered=config["order"],
        attributes=config["attributes"],
    )
