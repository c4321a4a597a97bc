"""What the producers and consumers of one client id share: connections, routes and heartbeats.

A broker tells a group's members apart by client id, so an instance holds at most one member of each kind per group.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import ClassVar, TypeVar

from qmesh.client.errors import ConfigurationError, RequestTimeoutError
from qmesh.client.lifecycle import Client
from qmesh.client.rocketmq.brokers import Brokers
from qmesh.client.rocketmq.connections import Connection, Connections
from qmesh.client.rocketmq.name_servers import NameServers
from qmesh.client.rocketmq.routes import FORGET_SECONDS, Routes
from qmesh.client.rocketmq.url import Cluster
from qmesh.client.tasks import Tasks, Work, attempt_all
from qmesh.net import Address, ChannelFuture, EventLoop, hold_vm
from qmesh.protocols.rocketmq.wire.bodies import ConsumerData, Heartbeat, ProducerData
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command

T = TypeVar("T")

HEARTBEAT_SECONDS = 30.0
_UNREGISTER_SECONDS = 3.0


class Member:
    """A producer's or consumer's membership of its group. Used on the loop."""

    instance: "ClientInstance"
    notice: str | None = None
    """The remark in the latest heartbeat's response, where a qmesh broker says why a consumer gets no queues."""

    def __init__(self, heartbeat_data: ProducerData | ConsumerData) -> None:
        self.heartbeat_data = heartbeat_data
        self.group = heartbeat_data.group_name
        self.key = ("producer" if isinstance(heartbeat_data, ProducerData) else "consumer", self.group)

    def connection_lost(self, address: Address) -> None:
        """Called when a connection closes on which this member had sent a heartbeat."""

    def serve(self, connection: Connection, request: Command) -> Command | None:
        """Answer a broker's request, or return None if it is for another member."""
        raise NotImplementedError


class ClientInstance:
    """The counterpart of Java's MQClientInstance. Used on its loop only."""

    _all: ClassVar[list["ClientInstance"]] = []

    def __init__(self, loop: EventLoop, cluster: Cluster, client_id: str | None) -> None:
        self.loop = loop
        self.cluster = cluster
        # The random part makes the id unique, since containers repeat host names and pids.
        self.client_id = client_id or f"{socket.gethostname()}@{os.getpid()}#{os.urandom(8).hex()}"
        self._chosen_id = client_id
        self._users = 0
        self._members: dict[tuple[str, str], Member] = {}
        self.connections = Connections(loop, cluster, dict.fromkeys(_SERVED, self._serve), self._connection_closed)
        self.name_servers = NameServers(loop, cluster, self.connections)
        self.routes = Routes(loop, cluster, self.name_servers)
        self.brokers = Brokers(self.routes, self.connections)
        self._route_expiry = loop.schedule_periodic(FORGET_SECONDS, self.routes.forget_unused)

    @classmethod
    def join(cls, loop: EventLoop, cluster: Cluster, client_id: str | None, member: Member | None) -> "ClientInstance":
        """With no id given, take any instance that has room for the member, or make one."""
        fitting = [i for i in cls._all[:] if (i.loop, i.cluster, i._chosen_id) == (loop, cluster, client_id)]
        instance = next((i for i in fitting if member is None or member.key not in i._members), None)
        if instance is None:
            if fitting and client_id is not None and member is not None:
                raise ConfigurationError(
                    f"the client id {quoted(client_id)} has a {member.key[0]} in the group {member.group!r} already: "
                    "share that one, or give this one another id or none"
                )
            cls._all.append(instance := cls(loop, cluster, client_id))
        instance._users += 1
        if member is not None:
            instance._members[member.key], member.instance = member, instance
        return instance

    async def leave(self, member: Member | None) -> None:
        if member is not None:
            await attempt_all(
                self._unregister(member, c) for c in self.connections.current() if member in c.heartbeat_at
            )
            del self._members[member.key]
        self._users -= 1
        if not self._users:
            self._all.remove(self)
            self._route_expiry.cancel()
            await ChannelFuture.all_done([self.connections.close(), self.name_servers.lookup])

    async def send_heartbeat(self, member: Member, broker: str) -> None:
        """Send the member's heartbeat, unless the broker has had a recent one on the present connection."""
        connection, now = self.brokers.connection(broker), self.loop.clock.seconds()
        if now - connection.heartbeat_at.setdefault(member, float("-inf")) < HEARTBEAT_SECONDS:
            return
        if isinstance(member.heartbeat_data, ProducerData):
            heartbeat = Heartbeat(self.client_id, producer_data_set=[member.heartbeat_data])
        else:
            heartbeat = Heartbeat(self.client_id, consumer_data_set=[member.heartbeat_data])
        try:
            response = await connection.ask(Command(Request.HEART_BEAT, body=encode_body(heartbeat)))
        except RequestTimeoutError:
            connection.disconnect(politely=False)  # A host that lost power leaves a connection that looks open.
            raise
        connection.heartbeat_at[member], member.notice = now, response.remark

    async def _unregister(self, member: Member, connection: Connection) -> None:
        del connection.heartbeat_at[member]
        if connection.is_open:
            fields = {"clientID": self.client_id, f"{member.key[0]}Group": member.group}
            await connection.ask(Command(Request.UNREGISTER_CLIENT, fields), _UNREGISTER_SECONDS)

    def _connection_closed(self, connection: Connection) -> None:
        for member in list(self._members.values()):
            if connection.heartbeat_at.get(member, float("-inf")) > float("-inf"):
                member.connection_lost(connection.address)

    def _serve(self, connection: Connection, request: Command) -> Command:
        for member in list(self._members.values()):
            if (response := member.serve(connection, request)) is not None:
                return response
        raise Refusal(Response.SYSTEM_ERROR, f"nothing in the client {self.client_id} was waiting for this request")


_SERVED = (
    Request.CHECK_TRANSACTION_STATE,
    Request.NOTIFY_CONSUMER_IDS_CHANGED,
    Request.RESET_CONSUMER_CLIENT_OFFSET,
    Request.GET_CONSUMER_STATUS_FROM_CLIENT,
    Request.GET_CONSUMER_RUNNING_INFO,
    Request.PUSH_REPLY_MESSAGE_TO_CLIENT,
)


class RocketMQClient(Client):
    """A client that uses a `ClientInstance` while it runs."""

    _instance: ClientInstance
    _tasks: Tasks

    def __init__(self, url: str | None, client_id: str | None = None) -> None:
        super().__init__()
        if client_id is not None and not (isinstance(client_id, str) and client_id.isprintable() and client_id):
            raise ConfigurationError(f"a client id is printable text, not {client_id!r}")
        self._cluster = Cluster.parse(url)
        self._chosen_id = client_id

    @property
    def client_id(self) -> str:
        """The name that brokers know this client by."""
        self._check_running()
        return self._instance.client_id

    def abandon(self) -> None:
        super().abandon()
        if self._chosen_id is not None:
            self._chosen_id += f"#{os.getpid()}"

    def _join(self, resources: contextlib.ExitStack, member: Member | None) -> None:
        if self._cluster.vm is not None:
            resources.enter_context(hold_vm(self._cluster.vm))
        loop = self._loop
        self._tasks = Tasks(loop)
        self._instance = loop.submit(ClientInstance.join, loop, self._cluster, self._chosen_id, member).result()
        resources.callback(lambda: Tasks(loop).submit(self._leave(member)).result())

    def _run(self, make_work: Callable[[], Work[T]]) -> ChannelFuture[T]:
        """Run a coroutine on the loop. It is made after the check, which restarts a client in a forked child."""
        self._check_running()
        return self._tasks.submit(make_work())

    async def _leave(self, member: Member | None) -> None:
        self._tasks.cancel()
        await self._instance.leave(member)
