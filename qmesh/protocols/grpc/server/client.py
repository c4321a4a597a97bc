"""One producer or consumer of an SDK. Node.js puts several on one connection, and so do HTTP/2 proxies."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from qmesh.broker import HalfMessage, LimitError, Message
from qmesh.broker.groups.consumer_group import Member, TopicSubscription
from qmesh.broker.groups.members import SUBSCRIPTION_BYTES_MAX
from qmesh.broker.session.session import Session
from qmesh.broker.topics.filters import Filter
from qmesh.protocols.grpc.server.messages import write_message
from qmesh.protocols.grpc.server.renewals import Held, Renewals
from qmesh.protocols.grpc.server.transport import Call, Transport
from qmesh.protocols.grpc.wire.codes import FilterType
from qmesh.protocols.grpc.wire.schema import CLASSES, Proto
from qmesh.protocols.rocketmq.server.payload import host_of
from qmesh.protocols.rocketmq.wire.records import pack_host

_LANGUAGE_LENGTH_MAX: Final = 32
_PRODUCER_GROUP_BYTES: Final = 400


class Memberships:
    """The size of all that a connection's clients have joined, since the core limits only each client."""

    size = 0

    def check_room(self, added_bytes: int) -> None:
        if self.size + added_bytes > SUBSCRIPTION_BYTES_MAX:
            raise LimitError(f"a connection's subscriptions may take {SUBSCRIPTION_BYTES_MAX} bytes: open another")


class Client:
    """The core's `GroupClient`."""

    version = 0

    def __init__(
        self,
        transport: Transport,
        memberships: Memberships,
        session: Session,
        client_id: str,
        headers: Mapping[bytes, bytes],
    ) -> None:
        peer = transport.ctx.channel.remote_address
        self.transport = transport
        self.session = session
        self.topics = session.topics
        self.user = session.user
        self.client_id = client_id
        self.address = peer.authority
        self.packed_host = pack_host(host_of(peer))
        self.language = headers.get(b"x-mq-language", b"OTHER")[:_LANGUAGE_LENGTH_MAX].decode(errors="replace")
        self.is_producer = False
        self.telemetry: Call | None = None
        """The stream on which it is asked about transactions."""
        self.renewals = Renewals(session, transport.ctx.channel.memory)
        self.last_polls: dict[tuple[str, str], tuple[int | None, list[Held]]] = {}
        """A push consumer's last attempt and what that took, by group and topic."""
        self.is_heard = True
        """Whether it has made a call lately."""
        self.has_expired = False
        self._memberships = memberships
        self._producer_groups: set[str] = set()
        self._members: dict[str, Member] = {}

    @property
    def is_reading(self) -> bool:
        """A consumer is answered on its own calls, while a producer can only be reached by its telemetry."""
        has_telemetry = self.telemetry is not None and self.telemetry.is_open
        return self.transport.has_room and (has_telemetry or bool(self._members))

    def members_changed(self, group: str) -> None:
        """The broker shares out the messages, so members need not know of each other."""

    def check_transaction(self, half: HalfMessage, message: Message) -> None:
        if self.telemetry is None:
            return
        command = CLASSES["TelemetryCommand"]()
        check = command.recover_orphaned_transaction_command
        check.transaction_id = transaction_id(half)
        write_message(check.message, message, half.topic, half.partition, half.offset, is_half=True)
        self.telemetry.write(command.SerializeToString())

    def produce(self, topic: str) -> str:
        """Join the topic's producer group, and return its name."""
        group = producer_group(topic)
        self._memberships.check_room(added := 0 if group in self._producer_groups else _PRODUCER_GROUP_BYTES)
        self.topics.add_producer(self, group)
        self._memberships.size += added
        self._producer_groups.add(group)
        return group

    def offer_to_check(self, topic: str) -> None:
        """Without room for this, it is still asked about the transactions that it opens itself."""
        if self.topics.rights.may_write(topic):
            with suppress(LimitError):
                self.produce(topic)

    def join(self, group: str, subscriptions: Mapping[str, TopicSubscription]) -> None:
        member = Member(self, subscriptions, properties={"consumeType": "CONSUME_POP"})
        added = member.size - (self._members[group].size if group in self._members else 0)
        self._memberships.check_room(added)
        self.topics.join(group, member)
        self._memberships.size += added
        self._members[group] = member

    def subscribe(self, group: str, topic: str, subscription: TopicSubscription) -> Filter:
        """Take note of a poll's filter, which the client's settings would tell only minutes later."""
        known = self._members[group].subscriptions if group in self._members else {}
        if known.get(topic) != subscription:
            self.topics.readable(topic)
            self.join(group, {**known, topic: subscription})
        return self._members[group].filters[topic]

    def renew_memberships(self) -> None:
        for group in self._producer_groups:
            self.topics.add_producer(self, group)
        for group, member in self._members.items():
            self.join(group, member.subscriptions)

    def expire(self) -> None:
        """Its next call makes a new client, for which the SDK must open another telemetry stream."""
        self.has_expired = True
        self.leave()
        if self.telemetry is not None:
            self.telemetry.end()

    def leave(self) -> None:
        self._memberships.size -= _PRODUCER_GROUP_BYTES * len(self._producer_groups)
        self._memberships.size -= sum(member.size for member in self._members.values())
        self.topics.disconnect(self)
        self.renewals.release_all()
        self.last_polls.clear()
        self._producer_groups.clear()
        self._members.clear()


def subscription_of(expression: Proto) -> TopicSubscription:
    return TopicSubscription("SQL92" if expression.type == FilterType.SQL else "TAG", expression.expression)


def producer_group(topic: str) -> str:
    """The SDKs have no producer groups, so any producer of a topic may be asked about its transactions."""
    return f"gRPC|{topic}"


def transaction_id(half: HalfMessage) -> str:
    return f"{half.position}-{half.offset}"
