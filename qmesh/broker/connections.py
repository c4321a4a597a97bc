"""The clients that have logged in, on any protocol."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import attrs

from qmesh.broker.access import User
from qmesh.broker.errors import NotFoundError
from qmesh.broker.queues.interfaces import Delivery, IQueue
from qmesh.broker.runtime.message_stats import MessageStats
from qmesh.broker.runtime.quotas import Quota
from qmesh.broker.session.consumer import BaseConsumer
from qmesh.net import Address, Channel, EventLoop


@attrs.frozen(kw_only=True)
class ChannelStatus:
    """What a protocol tells monitors of one channel or session."""

    unacked_count: int = 0
    unacked: Iterable[Delivery] = ()
    """Those deliveries, if some may be with no consumer: they came by a get, or their consumer was cancelled."""
    prefetch_count: int = 0
    global_prefetch_count: int = 0
    confirms: bool = False
    unconfirmed_count: int = 0
    is_transactional: bool = False
    is_blocked: bool = False
    """Whether it has published, and waits for the disk alarm to end."""


@attrs.define(eq=False, kw_only=True)
class Connection:
    """What a protocol tells the core of a client. The core calls its functions on the core's loop."""

    protocol: str
    """As people know it: `AMQP 0-9-1`, `RocketMQ`."""
    channel: Channel
    user: User
    virtual_host: str
    evict: Callable[[str], object]
    """End it, telling the client this reason."""
    review: Callable[[], object] = lambda: None
    """The user's rights have changed: stop whatever goes on without a new request and is no longer allowed."""
    properties: Mapping[str, Any] = attrs.Factory(dict)
    """What the client says of itself."""
    negotiated: Mapping[str, Any] = attrs.Factory(dict)
    """What its handshake settled, under the names of RabbitMQ's HTTP API, such as `channel_max`."""
    channel_count: Callable[[], int] = lambda: 0
    channels: Callable[[], Mapping[int, Sequence[BaseConsumer]]] = dict
    """The consumers of each channel or session, by its number."""
    channel_status: Callable[[int], ChannelStatus] = lambda number: ChannelStatus()
    channel_stats: Callable[[int], MessageStats] = lambda number: MessageStats()
    quotas: Sequence[Quota] = ()
    """Those whose `max-connections` it counts toward."""
    name: str = attrs.field(default="", init=False)
    connected_ms: int = attrs.field(default=0, init=False)


class Connections:
    def __init__(self, loop: EventLoop, now_ms: Callable[[], int], message_stats: MessageStats) -> None:
        self._message_stats = message_stats
        self._loop = loop
        self._now_ms = now_ms
        self._by_name: dict[str, Connection] = {}
        self._by_user: dict[User, dict[Connection, None]] = {}
        self.opened_count = 0
        self.claims: WeakKeyDictionary[IQueue, object] = WeakKeyDictionary()
        """The session that has locked the others out of each queue. See `Session.claim`."""

    def __len__(self) -> int:
        return len(self._by_name)

    def __iter__(self) -> Iterator[Connection]:
        return iter(self._by_name.values())

    def get(self, name: str) -> Connection:
        if name not in self._by_name:
            raise NotFoundError(f"no connection {name!r}: it may have closed")
        return self._by_name[name]

    def add(self, connection: Connection) -> None:
        """It leaves by itself when its channel has closed."""
        self.opened_count += 1
        self._message_stats.add("connection_created")
        channel = connection.channel
        name = f"{_place(channel.remote_address)} -> {_place(channel.local_address)}"
        connection.name = f"{name} #{self.opened_count}" if name in self._by_name else name
        connection.connected_ms = self._now_ms()
        self._by_name[connection.name] = connection
        for quota in connection.quotas:
            quota.connections[connection] = connection.channel_count
        self._by_user.setdefault(connection.user, {})[connection] = None
        channel.close_future.add_done_callback(lambda _: self._loop.run(self._remove, connection))

    def review(self, user: User) -> None:
        """Make a change of rights hold for those who are already in."""
        for connection in list(self._by_user.get(user, ())):
            if not user.is_current:
                connection.evict(f"user {user.name!r} may no longer log in")
            elif not user.may_enter(connection.virtual_host):
                connection.evict(f"user {user.name!r} has lost access to vhost {connection.virtual_host!r}")
            else:
                connection.review()

    def _remove(self, connection: Connection) -> None:
        del self._by_name[connection.name], self._by_user[connection.user][connection]
        self._message_stats.add("connection_closed")
        for quota in connection.quotas:
            del quota.connections[connection]
        if not self._by_user[connection.user]:
            del self._by_user[connection.user]


def _place(address: Address | None) -> str:
    return address.authority if address is not None and address.port else str(address)
