"""Who is in which producer and consumer group, as heartbeats tell it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Final

import msgspec

from qmesh import topic_names
from qmesh.broker.errors import LimitError, PreconditionFailedError
from qmesh.broker.groups.client import GroupClient
from qmesh.broker.groups.consumer_group import ConsumerGroup, Member, Warnings
from qmesh.broker.topics.filters import Filter

EXPIRY_SECONDS: Final = 120.0
PRODUCER_GROUPS_MAX: Final = 10_000
CONNECTION_PRODUCER_GROUPS_MAX: Final = 1000
SUBSCRIPTION_BYTES_MAX: Final = 4 * 1024 * 1024
"""For all the consumers of one connection. A plain subscription counts for about 150 bytes."""


class _Joined(msgspec.Struct):
    """The groups of one client."""

    producer_groups: set[str] = msgspec.field(default_factory=set)
    consumer_groups: dict[str, int] = msgspec.field(default_factory=dict)
    """With the bytes that each counts for."""
    size: int = 0


class Members:
    def __init__(self, now: Callable[[], float]) -> None:
        self.consumer_groups: dict[str, ConsumerGroup] = {}
        """Those that have a member."""
        self._now = now
        self._warnings = Warnings(now)
        self._producer_groups: dict[str, dict[GroupClient, float]] = {}
        self._joined: defaultdict[GroupClient, _Joined] = defaultdict(_Joined)

    def consumers(self, name: str) -> list[Member]:
        return list(self.consumer_groups[name].members.values()) if name in self.consumer_groups else []

    def producers(self, name: str) -> list[GroupClient]:
        return list(self._producer_groups.get(name, ()))

    def producer_silences(self) -> dict[str, dict[GroupClient, float]]:
        """Each producer group's clients, with the seconds since their last heartbeats."""
        now, groups = self._now(), self._producer_groups.items()
        return {name: {client: now - heard_at for client, heard_at in clients.items()} for name, clients in groups}

    def memberships(self, client: GroupClient) -> dict[str, Member]:
        """A client's consumers, by group."""
        return {name: self.consumer_groups[name].members[client] for name in self._joined[client].consumer_groups}

    def filter_of(self, name: str, topic: str) -> Filter | None:
        """A group's filter, while it has a member that subscribes."""
        group = self.consumer_groups.get(name)
        return group.subscribers[topic].filters[topic] if group and topic in group.subscribers else None

    def is_contested(self, name: str, topic: str) -> bool:
        return name in self.consumer_groups and topic in self.consumer_groups[name].contested

    def add_producer(self, client: GroupClient, name: str) -> None:
        topic_names.check_group(name, PreconditionFailedError)
        if name not in self._producer_groups and len(self._producer_groups) >= PRODUCER_GROUPS_MAX:
            raise LimitError(f"{PRODUCER_GROUPS_MAX} producer groups are connected: share one")
        joined = self._joined[client].producer_groups
        if name not in joined and len(joined) >= CONNECTION_PRODUCER_GROUPS_MAX:
            raise LimitError(f"a connection may be in {len(joined)} producer groups: share one")
        joined.add(name)
        self._producer_groups.setdefault(name, {})[client] = self._now()

    def check_room(self, name: str, member: Member) -> None:
        """Raise `LimitError` if the client's subscriptions would be too large. Call it before `add_consumer`."""
        joined = self._joined[member.client]
        if joined.size - joined.consumer_groups.get(name, 0) + member.size > SUBSCRIPTION_BYTES_MAX:
            raise LimitError(
                f"a connection's subscriptions may take {SUBSCRIPTION_BYTES_MAX} bytes: spread them over more clients"
            )

    def add_consumer(self, name: str, member: Member) -> None:
        joined, size = self._joined[member.client], member.size
        joined.size += size - joined.consumer_groups.get(name, 0)
        joined.consumer_groups[name] = size
        member.heard_at = self._now()
        self.consumer_groups.setdefault(name, ConsumerGroup(name, self._warnings)).join(member)

    def remove_producer(self, client: GroupClient, name: str) -> None:
        if producers := self._producer_groups.get(name):
            self._joined[client].producer_groups.discard(name)
            producers.pop(client, None)
            if not producers:
                del self._producer_groups[name]

    def remove_consumer(self, client: GroupClient, name: str) -> None:
        if group := self.consumer_groups.get(name):
            joined = self._joined[client]
            joined.size -= joined.consumer_groups.pop(name, 0)
            group.leave(client)
            if not group.members:
                del self.consumer_groups[name]

    def disconnect(self, client: GroupClient) -> None:
        joined = self._joined[client]
        for name in list(joined.producer_groups):
            self.remove_producer(client, name)
        for name in list(joined.consumer_groups):
            self.remove_consumer(client, name)
        del self._joined[client]

    def expire(self) -> None:
        limit = self._now() - EXPIRY_SECONDS
        for name, producers in list(self._producer_groups.items()):
            for client in [client for client, heard_at in producers.items() if heard_at <= limit]:
                self.remove_producer(client, name)
        for name, group in list(self.consumer_groups.items()):
            for member in [member for member in group.members.values() if member.heard_at <= limit]:
                self.remove_consumer(member.client, name)
