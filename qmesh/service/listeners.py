"""A broker's listeners, and the rule that keeps them on loopback."""

import re
import socket
from collections.abc import Callable, Iterable

from qmesh.net import (
    Address,
    Channel,
    ChannelFuture,
    ChannelInitializer,
    EventLoop,
    IEventLoopGroup,
    NetError,
    ServerBootstrap,
    ServerChannel,
)
from qmesh.net.address import ENDPOINT
from qmesh.service.errors import StartupError

_IP_ENDPOINT = re.compile(r"(haproxy:)?(tcp6?|ssl|tls):", re.IGNORECASE)
_INTERFACE = re.compile(r":interface=((?:\\.|[^:\\])*)")


class Listeners:
    """Each is known by the setting that asks for it: `amqp`, `rocketmq` or `nameserver`."""

    def __init__(self, boss: EventLoop, workers: IEventLoopGroup, allow_anonymous: bool) -> None:
        self._boss = boss
        self._workers = workers
        self._allow_anonymous = allow_anonymous
        self._servers: list[tuple[str, ServerChannel]] = []

    def check(self, setting: str, addresses: Iterable[str]) -> None:
        """Refuse what is plainly wider than loopback, before anything is opened."""
        for address in addresses:
            if not self._allow_anonymous and _looks_wide(Address.parse(address)):
                raise _too_wide(setting, address)

    def bind(self, setting: str, addresses: Iterable[str], initialize: Callable[[Channel], object]) -> None:
        for address in addresses:
            bootstrap = ServerBootstrap(self._boss, self._workers, child_handler=ChannelInitializer(initialize))
            try:
                server = bootstrap.bind(address)
            except NetError as error:
                raise StartupError(f"{setting}: {error}") from error
            self._servers.append((setting, server))
            # Only now is it known where an inherited socket or another package's transport listens.
            if not (self._allow_anonymous or server.is_loopback):
                raise _too_wide(setting, address)

    def addresses(self, setting: str) -> list[Address]:
        """Where that setting's listeners are really bound, in the order given."""
        return [address for name, server in self._servers if name == setting for address in server.addresses]

    def close(self) -> None:
        """Stop accepting. Connections stay open."""
        ChannelFuture.all_done([server.close() for _, server in self._servers]).result()

    def close_connections(self, patience: float) -> None:
        """Send each what it is owed, and after `patience` seconds drop those that are slow to take it."""
        children = [child for _, server in self._servers for child in server.children]
        closed = ChannelFuture.all_done([child.close() for child in children])
        try:
            closed.result(patience)
        except TimeoutError:
            ChannelFuture.all_done([child.abort() for child in children]).result()


def _looks_wide(address: Address) -> bool:
    if address.scheme == ENDPOINT and _IP_ENDPOINT.match(address.path):
        interface = _INTERFACE.search(address.path)
        return not interface or not interface[1] or _resolves_wide(interface[1].replace("\\", ""))
    return address.scheme in ("tcp", "tls") and not address.is_loopback and _resolves_wide(address.host)


def _resolves_wide(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or "localhost", None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False  # Binding fails in the same way, and says so.
    return not all(Address("tcp", str(place[0])).is_loopback for *_, place in found)


def _too_wide(setting: str, address: str) -> StartupError:
    return StartupError(
        f"{setting}: {address.partition('?')[0]} is open to other machines, and anyone there could read and delete "
        "messages: give a bare port to stay on loopback, or --allow-anonymous if you trust the whole network"
    )
