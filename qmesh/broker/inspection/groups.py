"""Topics, and how far behind their consumer groups are."""

from collections import defaultdict

from qmesh import topic_names
from qmesh.broker.broker import Broker
from qmesh.broker.errors import NotFoundError
from qmesh.broker.groups.consumer_group import Member
from qmesh.broker.inspection.pages import View
from qmesh.broker.topics.topic import Topic


def describe_topic(broker: Broker, topic: Topic) -> View:
    groups = broker.groups.of_topic(topic)
    return {
        "name": topic.name,
        "partitions": topic.settings.partition_count,
        "messages": topic.message_count,
        "bytes": topic.stored_bytes,
        "published": topic.published_count,
        "age_ms_max": topic.settings.age_ms_max,
        "bytes_max": topic.settings.bytes_max,
        "groups": len(groups),
        "lag": max(map(topic.lag, groups), default=0),
    }


class GroupViews:
    """The groups as they are now, for one answer."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._members = broker.groups.members
        self._stored: dict[str, set[Topic]] = defaultdict(set)
        for topic in broker.topics:
            for group in topic.cursors:
                self._stored[group].add(topic)
        self.names = {*broker.groups.settings, *self._stored}

    def check_exists(self, name: str) -> None:
        if name not in self.names:
            raise NotFoundError(f"no consumer group {name!r}: a group is made when its first member connects")

    def topics_of(self, name: str) -> list[Topic]:
        sharing = [member for member in self._members.consumers(name) if not member.is_broadcast]
        subscribed = (self._broker.topics.get(topic) for member in sharing for topic in member.subscriptions)
        return sorted({*self._stored.get(name, ()), *filter(None, subscribed)}, key=lambda topic: topic.name)

    def describe(self, name: str, topics: list[Topic]) -> View:
        lags = [topic.lag(name) for topic in topics]
        dead_letters = self._broker.topics.get(topic_names.dead_letter_topic(name))
        return {
            "name": name,
            "members": len(self._members.consumers(name)),
            "lag": sum(lags),
            "dead_letters": dead_letters.message_count if dead_letters else 0,
            "topics": [{"topic": topic.name, "lag": lag} for topic, lag in zip(topics, lags, strict=True)],
        }

    def detail(self, name: str, topics: list[Topic]) -> View:
        offsets = [
            {
                "topic": topic.name,
                "partition": partition.index,
                "committed": topic.committed(name, partition.index),
                "end": partition.end,
                "lag": partition.lag_of(name),
                "unacknowledged": partition.unacknowledged_by(name),
            }
            for topic in topics
            for partition in topic.partitions
        ]
        clients = [_describe_member(member) for member in self._members.consumers(name)]
        return self.describe(name, topics) | {"offsets": offsets, "clients": clients}


def _describe_member(member: Member) -> View:
    return {
        "client_id": member.client_id,
        "address": member.client.address,
        "language": member.client.language,
        "broadcast": member.is_broadcast,
        "subscriptions": {topic: each.expression for topic, each in member.subscriptions.items()},
        "standing_by": member.conflict,
    }
