"""A broker's listeners: who may reach them, their TLS, and how many connections they hold."""

import os
import re
import socket
from collections.abc import Callable, Iterable

import attrs

from qmesh.net import (
    Address,
    Channel,
    ChannelFuture,
    ChannelInitializer,
    ChannelOptions,
    ConnectionLimit,
    EventLoop,
    IEventLoopGroup,
    NetError,
    ServerBootstrap,
    ServerChannel,
    TlsContext,
)
from qmesh.net.address import ENDPOINT
from qmesh.service.errors import StartupError
from qmesh.service.options import BrokerOptions

HTTP_CONNECTIONS_MAX = 128
"""Counted apart, so that an operator can still get in when the data listeners are full."""
KEPT_DESCRIPTORS = 256
"""Of the limit on open files, but at most a quarter of it: for HTTP and for the broker's own files."""

_IP_ENDPOINT = re.compile(r"(haproxy:)?(tcp6?|ssl|tls):", re.IGNORECASE)
_INTERFACE = re.compile(r":interface=((?:\\.|[^:\\])*)")
_TLS_OPTIONS = ("cert", "key", "ca", "client_certificate")


class Listeners:
    """Each is known by its front, the setting that asks for it: `amqp`, `rocketmq`, `nameserver` or `http`."""

    def __init__(self, boss: EventLoop, workers: IEventLoopGroup, options: BrokerOptions) -> None:
        self._boss = boss
        self._workers = workers
        self._options = options
        self._may_be_wide = options.allow_anonymous
        self._data_limit = _data_limit(options.connections_max)
        self._http_limit = ConnectionLimit(HTTP_CONNECTIONS_MAX, "close some consoles, or poll over fewer connections")
        self._servers: list[tuple[str, ServerChannel]] = []

    def check(self, front: str, addresses: Iterable[str], guarded: bool) -> None:
        """Refuse what is plainly wrong, before anything listens. `guarded` says that an administrator exists."""
        self._may_be_wide = guarded or self._options.allow_anonymous
        for text in addresses:
            address = Address.parse(text)
            if not self._may_be_wide and _looks_wide(address):
                raise _too_wide(front, text)
            self._tls_for(front, address)

    def bind(self, front: str, addresses: Iterable[str], initialize: Callable[[Channel], object]) -> None:
        for text in addresses:
            address = Address.parse(text)
            tls = self._tls_for(front, address)
            bootstrap = ServerBootstrap(
                self._boss,
                self._workers,
                handler=self._http_limit if front == "http" else self._data_limit,
                child_handler=ChannelInitializer(initialize),
                child_options=ChannelOptions(tls=tls),
            )
            try:
                server = bootstrap.bind(text if tls is None else attrs.evolve(address, options={}))
            except NetError as error:
                raise StartupError(f"{front}: {error}") from error
            self._servers.append((front, server))
            # Only now is it known where an inherited socket or another package's transport listens.
            if not (self._may_be_wide or server.is_loopback):
                raise _too_wide(front, text)

    def addresses(self, front: str) -> list[Address]:
        """Where that front's listeners are really bound, in the order given."""
        return [address for name, server in self._servers if name == front for address in server.addresses]

    def connections(self) -> list[Channel]:
        return [child for _, server in self._servers for child in server.children]

    def close(self) -> None:
        """Stop accepting. Connections stay open."""
        ChannelFuture.all_done([server.close() for _, server in self._servers]).result()

    def close_connections(self, patience: float) -> None:
        """Send each what it is owed, and after `patience` seconds drop those that are slow to take it."""
        children = self.connections()
        closed = ChannelFuture.all_done([child.close() for child in children])
        try:
            closed.result(patience)
        except TimeoutError:
            ChannelFuture.all_done([child.abort() for child in children]).result()

    def _tls_for(self, front: str, address: Address) -> TlsContext | None:
        if address.scheme != "tls":
            return None
        try:
            return _tls_context(address, self._options)
        except (NetError, ValueError) as error:
            raise StartupError(f"{front}: {address}: {error}") from error


def _tls_context(address: Address, options: BrokerOptions) -> TlsContext:
    """The files are those of the settings, unless the address names its own."""
    own = address.options
    if unknown := set(own) - set(_TLS_OPTIONS):
        raise ValueError(f"the option {min(unknown)!r} is unknown: use {', '.join(_TLS_OPTIONS)}")
    certificate = own.get("cert", options.tls_certificate)
    key = own.get("key", None if "cert" in own else options.tls_key)
    client_ca = own.get("ca", options.tls_client_ca)
    demand = own.get("client_certificate", "required" if "ca" in own else "optional")
    if certificate is None:
        raise ValueError("TLS needs a certificate: set tls_certificate and tls_key to PEM files")
    if demand not in ("optional", "required"):
        raise ValueError(f"client_certificate is {demand!r}: write optional or required")
    if demand == "required" and client_ca is None:
        raise ValueError("clients' certificates cannot be checked: set tls_client_ca to their authority's PEM file")
    return TlsContext.server(certificate, key, client_ca, client_required=demand == "required")


def _data_limit(connections_max: int) -> ConnectionLimit:
    descriptors = os.sysconf("SC_OPEN_MAX") if os.name == "posix" else 0
    if 0 < (room := descriptors - min(KEPT_DESCRIPTORS, descriptors // 4)) < connections_max:
        return ConnectionLimit(room, "raise the limit on open files (ulimit -n)")
    return ConnectionLimit(connections_max, "raise connections_max, or find the client that leaks them")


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


def _too_wide(front: str, address: str) -> StartupError:
    return StartupError(
        f"{front}: {address.partition('?')[0]} is open to other machines, and anyone there could read and delete "
        "messages: define an administrator with admin_user and admin_password, give a bare port to stay on loopback, "
        "or pass --allow-anonymous if you trust the whole network"
    )
