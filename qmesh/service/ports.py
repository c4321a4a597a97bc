"""A broker's listening ports: who may reach them, their TLS, and how many connections they hold."""

import re
import socket
from collections.abc import Callable, Iterable
from functools import partial

import attrs

from qmesh import platforms
from qmesh.broker.runtime.resource_alarm import memory_budget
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
    ThrottledLogger,
    TlsContext,
)
from qmesh.net.address import ENDPOINT
from qmesh.plugin import IListener, StartupError
from qmesh.service.certificates import Certificates, TlsFiles
from qmesh.service.options import BrokerOptions
from qmesh.service.wrong_protocol import KNOWN_LISTENERS, WrongProtocolDetector

KEPT_DESCRIPTORS = 256
"""Of the limit on open files, but at most a quarter of it: for HTTP and for the broker's own files."""

_IP_ENDPOINT = re.compile(r"(haproxy:)?(tcp6?|ssl|tls):", re.IGNORECASE)
_INTERFACE = re.compile(r":interface=((?:\\.|[^:\\])*)")
_TLS_OPTIONS = ("cert", "key", "ca", "client_certificate")


class Ports:
    """The bound addresses of all listeners. `name` arguments are a listener's name, such as `amqp`."""

    def __init__(
        self, boss: EventLoop, workers: IEventLoopGroup, options: BrokerOptions, certificates: Certificates
    ) -> None:
        self.certificates = certificates
        self._boss = boss
        self._workers = workers
        self._options = options
        self.memory_budget = memory_budget(options.memory_budget_bytes, boss)
        """Shared by all connections. A broker puts its own here before anything is bound."""
        self._may_be_public = options.allow_anonymous
        self.shared_limit = ConnectionLimit(*_shared_limit(options.connections_max), options.pending_logins_max)
        self._own_limits: dict[str, ConnectionLimit] = {}
        self._warn = ThrottledLogger()
        self._servers: list[tuple[str, ServerChannel]] = []

    def check(self, name: str, addresses: Iterable[str], has_administrator: bool) -> None:
        """Refuse what is plainly wrong, before anything listens."""
        self._may_be_public = has_administrator or self._options.allow_anonymous
        for text in addresses:
            address = Address.parse(text)
            if not self._may_be_public and _looks_public(address):
                raise _public_refusal(name, text)
            self.tls_for(name, address)

    def bind(
        self,
        listener: IListener,
        addresses: Iterable[str],
        initialize: Callable[[Channel], object],
        alpn: bytes | None = None,
    ) -> None:
        name, limit = listener.name, self.shared_limit
        if listener.connections_max is not None:
            cure = f"close some {name} clients, or have them share connections"
            limit = self._own_limits.setdefault(
                name, ConnectionLimit(listener.connections_max, cure, limit.idle_per_host_max)
            )
        for text in addresses:
            address = Address.parse(text)
            tls = self.tls_for(name, address, alpn)
            bootstrap = ServerBootstrap(
                self._boss,
                self._workers,
                handler=limit,
                child_handler=ChannelInitializer(partial(self._initialize, name, initialize)),
                child_options=ChannelOptions(tls=tls, memory_budget=self.memory_budget),
            )
            try:
                server = bootstrap.bind(text if tls is None else attrs.evolve(address, options={}))
            except NetError as error:
                raise StartupError(f"{name}: {error}") from error
            self._servers.append((name, server))
            # Only now is it known where an inherited socket or another package's transport listens.
            if not (self._may_be_public or server.is_loopback):
                raise _public_refusal(name, text)

    def reconfigure(self, options: BrokerOptions) -> None:
        """Connections that are over a lowered limit stay open."""
        self.shared_limit.most, self.shared_limit.cure = _shared_limit(options.connections_max)
        for limit in (self.shared_limit, *self._own_limits.values()):
            limit.idle_per_host_max = options.pending_logins_max

    def addresses(self, name: str) -> list[Address]:
        """Where a listener is really bound, in the order given."""
        return [address for listener, address in self.all_addresses() if listener == name]

    def all_addresses(self) -> list[tuple[str, Address]]:
        return [(name, address) for name, server in self._servers for address in server.addresses]

    def connections(self) -> list[Channel]:
        return [child for _, server in self._servers for child in server.children]

    def close(self) -> None:
        """Stop accepting. Connections stay open."""
        ChannelFuture.all_done([server.close() for _, server in self._servers]).result()

    def close_connections(self, timeout: float) -> None:
        """Flush and close every connection, and abort those still open after `timeout` seconds."""
        children = self.connections()
        closed = ChannelFuture.all_done([child.close() for child in children])
        try:
            closed.result(timeout)
        except TimeoutError:
            ChannelFuture.all_done([child.abort() for child in children]).result()

    def _initialize(self, name: str, initialize: Callable[[Channel], object], channel: Channel) -> None:
        initialize(channel)
        if name in KNOWN_LISTENERS:
            channel.pipeline.add_first(WrongProtocolDetector(name, self._warn))

    def tls_for(self, name: str, address: Address, alpn: bytes | None = None) -> TlsContext | None:
        if address.scheme != "tls":
            return None
        variant = alpn, *address.options.items()
        return self.certificates.context(f"{name}: {address}", partial(_tls_files, address, alpn), variant)


def _tls_files(address: Address, alpn: bytes | None, options: BrokerOptions) -> TlsFiles:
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
    return TlsFiles(certificate, key, client_ca, is_server=True, client_required=demand == "required", alpn=alpn)


def _shared_limit(connections_max: int) -> tuple[int, str]:
    """The limit, and how to raise it."""
    descriptors = platforms.open_files_max()
    if 0 < (room := descriptors - min(KEPT_DESCRIPTORS, descriptors // 4)) < connections_max:
        return room, "raise the limit on open files (ulimit -n)"
    return connections_max, "raise connections_max, or find the client that leaks them"


def _looks_public(address: Address) -> bool:
    if address.scheme == ENDPOINT and _IP_ENDPOINT.match(address.path):
        interface = _INTERFACE.search(address.path)
        return not interface or not interface[1] or _resolves_public(interface[1].replace("\\", ""))
    return address.scheme in ("tcp", "tls") and not address.is_loopback and _resolves_public(address.host)


def _resolves_public(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or "localhost", None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False  # Binding fails in the same way, and says so.
    return not all(Address("tcp", str(place[0])).is_loopback for *_, place in found)


def _public_refusal(name: str, address: str) -> StartupError:
    return StartupError(
        f"{name}: {address.partition('?')[0]} is open to other machines, and anyone there could read and delete "
        "messages: define an administrator with admin_user and admin_password, give a bare port to stay on loopback, "
        "or pass --allow-anonymous if you trust the whole network"
    )
