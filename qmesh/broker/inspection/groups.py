"""Topics, and how far behind their consumer groups are."""

from collections import defaultdict
from typing import Literal

import attrs

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import result_of
from qmesh.broker.errors import NotFoundError, PreconditionFailedError
from qmesh.broker.inspection.pages import View
from qmesh.broker.topics.front import ITopicFront
from qmesh.broker.topics.topic import Topic

ResetTarget = Literal["earliest", "latest"] | int
"""Or a time in ms."""


def groups_of(front: ITopicFront, topic: Topic) -> list[str]:
    return sorted({*topic.cursors, *front.subscribers(topic.name)})


def describe_topic(front: ITopicFront, topic: Topic) -> View:
    groups = groups_of(front, topic)
    return {
        "name": topic.name,
        "partitions": topic.settings.partition_count,
        "messages": topic.message_count,
        "bytes": topic.stored_bytes,
        "published": sum(partition.end for partition in topic.partitions),
        "age_ms_max": topic.settings.age_ms_max,
        "bytes_max": topic.settings.bytes_max,
        "groups": len(groups),
        "lag": max(map(topic.lag, groups), default=0),
    }


class Groups:
    """The groups as they are now, for one answer."""

    def __init__(self, broker: Broker, front: ITopicFront) -> None:
        self._broker = broker
        self._front = front
        self._stored: dict[str, set[Topic]] = defaultdict(set)
        self._dead_letters: dict[str | None, Topic] = {}
        for topic in broker.topics:
            self._dead_letters[front.failed_group(topic.name)] = topic
            for group in topic.cursors:
                self._stored[group].add(topic)
        self.names = {*front.groups(), *self._stored}

    def check_exists(self, name: str) -> None:
        if name not in self.names:
            raise NotFoundError(f"no consumer group {name!r}: a group is made when its first member connects")

    def topics_of(self, name: str) -> list[Topic]:
        sharing = [member for member in self._front.members(name) if not member.broadcast]
        subscribed = (self._broker.topics.get(topic) for member in sharing for topic in member.subscriptions)
        return sorted({*self._stored.get(name, ()), *filter(None, subscribed)}, key=lambda topic: topic.name)

    def describe(self, name: str, topics: list[Topic]) -> View:
        lags = [topic.lag(name) for topic in topics]
        return {
            "name": name,
            "members": len(self._front.members(name)),
            "lag": sum(lags),
            "dead_letters": self._dead_letters[name].message_count if name in self._dead_letters else 0,
            "topics": [{"topic": topic.name, "lag": lag} for topic, lag in zip(topics, lags, strict=True)],
        }

    def detail(self, name: str, topics: list[Topic]) -> View:
        offsets = [
            {
                "topic": topic.name,
                "partition": partition.index,
                "committed": topic.committed(name, partition.index),
                "end": partition.end,
                "lag": partition.lag(topic.committed(name, partition.index) or 0),
            }
            for topic in topics
            for partition in topic.partitions
        ]
        clients = [attrs.asdict(member) for member in self._front.members(name)]
        return self.describe(name, topics) | {"offsets": offsets, "clients": clients}


async def reset_offsets(front: ITopicFront, group: str, topic: Topic, target: ResetTarget) -> View:
    """It is durable with the next sync."""
    offsets = {}
    for partition in list(topic.partitions):
        if isinstance(target, int):
            offsets[partition] = await result_of(partition.offset_at, target)
        else:
            offsets[partition] = partition.first if target == "earliest" else partition.end
    members = front.members(group)
    if any(member.broadcast for member in members):
        raise PreconditionFailedError(
            f"the members of the broadcast group {group!r} keep their own offsets: move those in each client"
        )
    before = front.reset(group, offsets)
    moves = [{"partition": each.index, "before": before[each], "after": offset} for each, offset in offsets.items()]
    return {"offsets": moves, "members": len(members)}
