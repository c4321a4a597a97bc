"""Which of a topic's messages a consumer wants: `"*"`, tags such as `"paid || shipped"`, or `Sql("total > 100")`."""

import time
from collections.abc import Iterable, Mapping

import attrs

from qmesh.client.errors import ConfigurationError
from qmesh.client.rocketmq.encoding import check_topic
from qmesh.protocols.rocketmq.wire.bodies import Subscription, java_hash, parse_tags, tag_subscription
from qmesh.topic_names import RETRY_PREFIX


@attrs.frozen
class Sql:
    """An SQL92 condition on a message's properties, which the broker evaluates."""

    condition: str = attrs.field(validator=attrs.validators.instance_of(str))


Filter = str | Sql


def subscribe(topic: str, wanted: Filter) -> Subscription:
    version = int(time.time() * 1000)
    if isinstance(wanted, Sql):
        return Subscription(check_topic(topic), wanted.condition, "SQL92", version)
    if not isinstance(wanted, str):
        raise ConfigurationError(f'the filter for {topic!r} must be "*", tags as in "a || b", or Sql(condition)')
    return tag_subscription(check_topic(topic), wanted, version)


def subscribe_all(topics: Mapping[str, Filter]) -> dict[str, Subscription]:
    if not isinstance(topics, Mapping) or not topics:
        raise ConfigurationError('topics must map at least one topic to its filter, as in {"orders": "*"}')
    return {topic: subscribe(topic, wanted) for topic, wanted in topics.items()}


def are_alike(these: Iterable[Subscription], those: Iterable[Subscription]) -> bool:
    def meaning(subscriptions: Iterable[Subscription]) -> dict[str, object]:
        return {s.topic: parse_tags(s.sub_string) for s in subscriptions if not s.topic.startswith(RETRY_PREFIX)}

    return meaning(these) == meaning(those)


def is_hash_collision(subscription: Subscription, tag: str | None) -> bool:
    """An Apache broker compares only the hashes of tags. Whatever else a broker chose to deliver is kept."""
    tags = subscription.tags_set
    return bool(tags and tag is not None and tag not in tags and java_hash(tag) in (subscription.code_set or ()))
