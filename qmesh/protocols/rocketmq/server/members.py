"""Who is in which producer and consumer group, as heartbeats tell it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Final

import attrs
import msgspec

from qmesh.broker import Right, group_resource, topic_resource
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.filters import FilterText, check_length
from qmesh.protocols.rocketmq.server.groups import ConsumerGroup, Member, Warnings
from qmesh.protocols.rocketmq.server.rights import may
from qmesh.protocols.rocketmq.wire.bodies import ConsumerData
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.names import check_group

EXPIRY_SECONDS: Final = 120.0
PRODUCER_GROUPS_MAX: Final = 10_000
CONNECTION_PRODUCER_GROUPS_MAX: Final = 1000
SUBSCRIPTION_BYTES_MAX: Final = 4 * 1024 * 1024
"""What one connection's consumers may say of themselves, as JSON. A plain subscription takes about 150 bytes."""


@attrs.define
class _Joined:
    """The groups of one connection."""

    producer_groups: set[str] = attrs.Factory(set)
    consumer_groups: dict[str, int] = attrs.Factory(dict)
    """With the bytes that each counts for."""
    size: int = 0

    def add(self, data: ConsumerData) -> None:
        self.remove(data.group_name)
        size = self.consumer_groups[data.group_name] = _size(data)
        self.size += size

    def remove(self, consumer_group: str) -> None:
        self.size -= self.consumer_groups.pop(consumer_group, 0)


class Members:
    def __init__(self, now: Callable[[], float]) -> None:
        self.consumer_groups: dict[str, ConsumerGroup] = {}
        self._now = now
        self._warnings = Warnings(now)
        self._producer_groups: dict[str, dict[Connection, float]] = {}
        self._clients: dict[str, Connection] = {}
        self._joined: defaultdict[Connection, _Joined] = defaultdict(_Joined)

    def identify(self, connection: Connection, client_id: str) -> None:
        """Replies go by client id, so one user can't take an id over from another who may get them."""
        self._forget_id(connection)
        connection.client_id = client_id
        holder = self._clients.get(client_id, connection)
        if holder.user is connection.user or not holder.may_get_replies:
            self._clients[client_id] = connection

    def client(self, client_id: str) -> Connection | None:
        return self._clients.get(client_id)

    def filter_of(self, name: str, topic: str) -> FilterText | None:
        """A group's filter, while it has a member that subscribes."""
        group = self.consumer_groups.get(name)
        return group.subscribers[topic].filters[topic] if group and topic in group.subscribers else None

    def is_contested(self, name: str, topic: str) -> bool:
        return name in self.consumer_groups and topic in self.consumer_groups[name].contested

    def producers(self, group: str) -> list[Connection]:
        return list(self._producer_groups.get(group, ()))

    def add_producer(self, connection: Connection, group: str) -> None:
        check_group(group)
        if group not in self._producer_groups and len(self._producer_groups) >= PRODUCER_GROUPS_MAX:
            raise Refusal(Response.SYSTEM_ERROR, f"{PRODUCER_GROUPS_MAX} producer groups are connected: share one")
        joined = self._joined[connection].producer_groups
        if group not in joined and len(joined) >= CONNECTION_PRODUCER_GROUPS_MAX:
            raise Refusal(Response.SYSTEM_ERROR, f"a connection may be in {len(joined)} producer groups: share one")
        joined.add(group)
        self._producer_groups.setdefault(group, {})[connection] = self._now()

    def check_room(self, connection: Connection, data: ConsumerData) -> None:
        """Before `add_consumer`."""
        for subscription in data.subscription_data_set:
            check_length(subscription.sub_string)
        joined = self._joined[connection]
        if joined.size - joined.consumer_groups.get(data.group_name, 0) + _size(data) > SUBSCRIPTION_BYTES_MAX:
            raise Refusal(
                Response.SYSTEM_ERROR,
                f"a connection's subscriptions may take {SUBSCRIPTION_BYTES_MAX} bytes: spread them over more clients",
            )

    def add_consumer(self, connection: Connection, data: ConsumerData) -> Member:
        group = self.consumer_groups.setdefault(data.group_name, ConsumerGroup(data.group_name, self._warnings))
        self._joined[connection].add(data)
        group.join(Member(connection, connection.client_id, data, self._now()))
        return group.members[connection]

    def remove_producer(self, connection: Connection, name: str) -> None:
        if producers := self._producer_groups.get(name):
            self._joined[connection].producer_groups.discard(name)
            producers.pop(connection, None)
            if not producers:
                del self._producer_groups[name]

    def remove_consumer(self, connection: Connection, name: str) -> None:
        if group := self.consumer_groups.get(name):
            self._joined[connection].remove(name)
            group.leave(connection)
            if not group.members:
                del self.consumer_groups[name]

    def review(self, connection: Connection) -> None:
        """Take it out of the groups whose queues it may no longer read, so that other members get them."""
        for name in list(self._joined[connection].consumer_groups):
            topics = self.consumer_groups[name].members[connection].subscriptions
            if not all(
                may(connection.user, Right.READ, each) for each in [group_resource(name), *map(topic_resource, topics)]
            ):
                self.remove_consumer(connection, name)

    def disconnect(self, connection: Connection) -> None:
        self._forget_id(connection)
        joined = self._joined[connection]
        for name in list(joined.producer_groups):
            self.remove_producer(connection, name)
        for name in list(joined.consumer_groups):
            self.remove_consumer(connection, name)
        del self._joined[connection]

    def expire(self) -> None:
        limit = self._now() - EXPIRY_SECONDS
        for name, producers in list(self._producer_groups.items()):
            for connection in [connection for connection, heard_at in producers.items() if heard_at <= limit]:
                self.remove_producer(connection, name)
        for name, group in list(self.consumer_groups.items()):
            for member in [member for member in group.members.values() if member.heard_at <= limit]:
                self.remove_consumer(member.connection, name)

    def _forget_id(self, connection: Connection) -> None:
        if self._clients.get(connection.client_id) is connection:
            del self._clients[connection.client_id]


def _size(data: ConsumerData) -> int:
    return len(msgspec.json.encode(data))
