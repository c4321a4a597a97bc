"""The live members of one consumer group.

The members of a group divide its queues among themselves, and each moves the group's offset past whatever its own
filter rejects. Members with different filters would therefore skip each other's messages. So the member that has been
there longest sets the group's filters, and one that disagrees stands by: it is left out of the member list, and gets
no queue, until those before it have gone. That is also how a rolling change of filters takes effect.
`FilterHandover` keeps its place meanwhile.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from qmesh.broker.groups.client import GroupClient
from qmesh.broker.topics.filters import Filter, parse_filter
from qmesh.logs import quoted
from qmesh.net import ThrottledWarning

_ENTRY_BYTES = 150


class TopicSubscription(NamedTuple):
    """A member's filter for one topic, exactly as the client sent it."""

    kind: str
    expression: str
    version: int = 0
    """It rises when the member changes the subscription."""


@attrs.define
class Member:
    """One consumer in a group. Making one raises `FilterError` if a subscription can't be used."""

    client: GroupClient
    subscriptions: Mapping[str, TopicSubscription]
    """By topic."""
    is_broadcast: bool = False
    """It gets every message, and keeps its own offsets."""
    properties: Mapping[str, str] = attrs.Factory(dict)
    """Whatever else it says of itself, for an operator's tools."""
    client_id: str = attrs.field(init=False)
    filters: dict[str, Filter] = attrs.field(init=False)
    heard_at: float = attrs.field(init=False, default=0.0)
    conflict: str | None = attrs.field(init=False, default=None)
    """Why it stands by, if it does."""

    def __attrs_post_init__(self) -> None:
        self.client_id = self.client.client_id
        self.filters = {topic: parse_filter(each.kind, each.expression) for topic, each in self.subscriptions.items()}

    def __str__(self) -> str:
        return f"{quoted(self.client_id)} at {self.client.address}"

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        subscribed = sum(_ENTRY_BYTES + len(topic) + len(each.expression) for topic, each in self.subscriptions.items())
        return _ENTRY_BYTES + subscribed + sum(map(len, self.properties.values()))


class Warnings:
    """The warnings about members that disagree. They are throttled, since any heartbeat can cause one."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.conflict = ThrottledWarning("{conflict}", now)
        self.shared_id = ThrottledWarning(
            "In the group {group}, {member} has the same client id as the connection from {other}. Unless it has "
            "just reconnected, both will consume the same queues: give each its own instance name",
            now,
        )
        self.other_topics = ThrottledWarning(
            "In the group {group}, {member} and {other} subscribe to different topics. Some queues of a topic "
            "wait until every member subscribes to it",
            now,
        )


class ConsumerGroup:
    def __init__(self, name: str, warnings: Warnings) -> None:
        self.name = name
        self._warn = warnings
        self.members: dict[GroupClient, Member] = {}
        self.subscribers: dict[str, Member] = {}
        """By topic, the member whose filter is the group's."""
        self.contested: set[str] = set()
        """The topics that a member who stands by filters in another way."""

    def client_ids(self) -> list[str]:
        """The ids of the members that divide the queues. One listed twice would be given queues that nobody takes."""
        return sorted({member.client_id for member in self.members.values() if member.conflict is None})

    def join(self, member: Member) -> None:
        before = self.members.get(member.client)
        self.members[member.client] = member
        if before and (before.client_id, before.filters) == (member.client_id, member.filters):
            member.conflict = before.conflict
            self.subscribers |= {topic: member for topic in member.filters if self.subscribers.get(topic) is before}
        else:
            self._warn_of_mistakes(member)
            self._rebalance()

    def leave(self, client: GroupClient) -> None:
        if self.members.pop(client, None):
            self._rebalance()

    def _rebalance(self) -> None:
        self.subscribers = {}
        for member in self.members.values():
            conflict = self._find_conflict(member)
            if conflict and conflict != member.conflict:
                self._warn.conflict(conflict=conflict)
            member.conflict = conflict
            if conflict is None:
                for topic in member.filters:
                    self.subscribers.setdefault(topic, member)
            if member.client.is_reading:  # Or else it finds out at its next round, within 20 s.
                member.client.members_changed(self.name)
        self.contested = {
            topic
            for member in self.members.values()
            if member.conflict
            for topic, wanted in member.filters.items()
            if topic in self.subscribers and self.subscribers[topic].filters[topic] != wanted
        }

    def _find_conflict(self, member: Member) -> str | None:
        for topic, wanted in member.filters.items():
            first = self.subscribers.get(topic)
            if first and not (first.is_broadcast or member.is_broadcast) and first.filters[topic] != wanted:
                return (
                    f"In the group {self.name}, {member} filters the topic {quoted(topic)} by "
                    f"{quoted(member.subscriptions[topic].expression)}, but {first} came first with "
                    f"{quoted(first.subscriptions[topic].expression)}. Its messages wait until the members with that "
                    "filter have left. To consume both at once, give each filter a group of its own"
                )
        return None

    def _warn_of_mistakes(self, member: Member) -> None:
        others = [other for other in self.members.values() if other is not member]
        if namesake := next((other for other in others if other.client_id == member.client_id), None):
            self._warn.shared_id(group=self.name, member=str(member), other=namesake.client.address)
        if others and not member.is_broadcast and others[0].filters.keys() != member.filters.keys():
            self._warn.other_topics(group=self.name, member=str(member), other=str(others[0]))
