"""The live members of one consumer group.

The members of a group divide its queues among themselves, and each moves the group's offset past whatever its own
filter rejects. Members with different filters would therefore skip each other's messages. So the member that has been
there longest sets the group's filters, and one that disagrees stands by: it is left out of the member list, and gets
no queue, until those before it have gone. That is also how a rolling change of filters takes effect. `Holds` keeps its
place meanwhile.
"""

from collections.abc import Callable

import attrs

from qmesh.net import ThrottledWarning
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.filters import FilterText, filter_text
from qmesh.protocols.rocketmq.wire.bodies import ConsumerData, Subscription
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import quoted
from qmesh.protocols.rocketmq.wire.frames import Command


@attrs.define
class Member:
    connection: Connection
    client_id: str
    data: ConsumerData
    heard_at: float
    subscriptions: dict[str, Subscription] = attrs.field(init=False)
    filters: dict[str, FilterText] = attrs.field(init=False)
    conflict: str | None = None
    """Why it stands by, if it does."""

    def __attrs_post_init__(self) -> None:
        self.subscriptions = {each.topic: each for each in self.data.subscription_data_set}
        self.filters = {topic: filter_text(each) for topic, each in self.subscriptions.items()}

    def __str__(self) -> str:
        return f"{quoted(self.client_id)} at {self.connection.address}"

    @property
    def shares_queues(self) -> bool:
        return self.data.message_model != "BROADCASTING"


class Warnings:
    """Any heartbeat can give cause for one."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.conflict = ThrottledWarning("{conflict}", now)
        self.twins = ThrottledWarning(
            "In the group {group}, {member} has the same client id as the connection from {twin}. Unless it has "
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
        self.members: dict[Connection, Member] = {}
        self.subscribers: dict[str, Member] = {}
        """By topic, the member whose filter is the group's."""
        self.contested: set[str] = set()
        """The topics that a member who stands by filters in another way."""

    def client_ids(self) -> list[str]:
        """Those that divide the queues. An id listed twice would be given queues that nobody takes."""
        return sorted({member.client_id for member in self.members.values() if member.conflict is None})

    def join(self, member: Member) -> None:
        before = self.members.get(member.connection)
        if before and (before.client_id, before.filters) == (member.client_id, member.filters):
            before.data, before.subscriptions, before.heard_at = member.data, member.subscriptions, member.heard_at
            return
        self.members[member.connection] = member
        self._report_oddities(member)
        self._rebalance()

    def leave(self, connection: Connection) -> None:
        if self.members.pop(connection, None):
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
            if member.connection.channel.is_writable:  # Or else it finds out at its next round, within 20 s.
                member.connection.notify(Command(Request.NOTIFY_CONSUMER_IDS_CHANGED, {"consumerGroup": self.name}))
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
            if first and first.shares_queues and member.shares_queues and first.filters[topic] != wanted:
                return (
                    f"In the group {self.name}, {member} filters the topic {quoted(topic)} by "
                    f"{quoted(member.subscriptions[topic].sub_string)}, but {first} came first with "
                    f"{quoted(first.subscriptions[topic].sub_string)}. Its messages wait until the members with that "
                    "filter have left. To consume both at once, give each filter a group of its own"
                )
        return None

    def _report_oddities(self, member: Member) -> None:
        others = [other for other in self.members.values() if other is not member]
        if twin := next((other for other in others if other.client_id == member.client_id), None):
            self._warn.twins(group=self.name, member=str(member), twin=twin.connection.address)
        if others and member.shares_queues and others[0].filters.keys() != member.filters.keys():
            self._warn.other_topics(group=self.name, member=str(member), other=str(others[0]))
