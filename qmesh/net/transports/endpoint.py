"""Twisted endpoint strings as transports.

A Twisted transport can't leave the reactor that made it, so it is joined to its channel by an in-process pipe, and
the channel may live on any loop. Plain `tcp:` and `tcp6:` listeners need none of that, and get real sockets.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs
from twisted.internet import endpoints, tcp
from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.interfaces import IPushProducer
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.protocols.tls import TLSMemoryBIOProtocol
from twisted.python.failure import Failure
from zope.interface import implementer

from qmesh import platforms
from qmesh.net.address import ENDPOINT, PROXIED, Address
from qmesh.net.errors import AddressError, BindError, RejectedError
from qmesh.net.future import ChannelFuture
from qmesh.net.interfaces import IIncomingNetworkTransport, INetworkConnection, IOutgoingNetworkTransport, IReceiver
from qmesh.net.loops.base import EventLoop, ScheduledTask
from qmesh.net.options import ChannelOptions
from qmesh.net.transports.base import BaseTransport
from qmesh.net.transports.pipe import PipeEnd
from qmesh.net.transports.sockets import SocketListener, bind_error, connect_error, is_spare, starvation_warning

_PLAIN_TCP = re.compile(r"tcp(?P<six>6?):(?:port=)?(?P<port>[0-9]+)(?::interface=(?P<interface>(?:\\:|[^:\\])*))?")
_PROXY_PROTOCOL = re.compile(r"\bhaproxy\\*:", re.IGNORECASE)


def listener_for(address: Address, options: ChannelOptions) -> IIncomingNetworkTransport:
    if (match := _PLAIN_TCP.fullmatch(address.path)) is None:
        return EndpointListener(address, options)
    host = (match["interface"] or "").replace("\\:", ":") or ("::" if match["six"] else "0.0.0.0")
    return SocketListener(attrs.evolve(Address.parse(match["port"]), host=host), options)


def _parse(parser: Callable[[Any, str], Any], loop: EventLoop, address: Address) -> Any:
    try:
        return parser(loop.reactor, address.path)
    except Exception as error:
        raise AddressError(
            f"{address.path!r} is neither HOST:PORT nor a usable Twisted endpoint string: {error}"
        ) from error


def _address(twisted: Any) -> Address:
    if isinstance(twisted, Address):
        return twisted
    if hasattr(twisted, "port"):
        return Address("tcp", twisted.host, twisted.port)
    if hasattr(twisted, "name"):
        return Address("unix", path=os.fsdecode(twisted.name or ""))
    return Address(ENDPOINT, path=str(twisted))


class _BridgeEnd(PipeEnd):
    def _pump(self) -> None:
        # Once the channel has gone, what it left is bounded, and waiting for a stalled peer would never end.
        self.is_reading |= self._peer_gone and not self.is_closing
        super()._pump()


@implementer(IReceiver, IPushProducer)
class _Bridge(Protocol):
    """Copies between a Twisted transport and a pipe, pausing each side when the other is full."""

    transport: Any

    def __init__(self, loop: EventLoop, options: ChannelOptions, ready: Callable[[INetworkConnection], None]) -> None:
        self._loop = loop
        self._options = options
        self._ready = ready
        self._lost = False
        self._timer: ScheduledTask | None = None

    def connectionMade(self) -> None:
        local, remote = _address(self.transport.getHost()), self._peer()
        self._end, far = _BridgeEnd(remote, local), PipeEnd(local, remote)
        self._end.join(far)
        try:
            self._loop.attach(self, self._ready, far)
        except RejectedError:
            self.abort()
            return
        if hasattr(self.transport, "setTcpNoDelay") and local.scheme == "tcp":
            self.transport.setTcpNoDelay(self._options.no_delay)
            self.transport.setTcpKeepAlive(self._options.keep_alive)
        self._end.start(self._loop, self)
        self.transport.registerProducer(self, True)

    def _peer(self) -> Address:
        return _address(self.transport.getPeer())

    def dataReceived(self, data: bytes) -> None:
        self._end.send([data])
        if self._end.pending_bytes and not self._end.is_closing:
            self.transport.pauseProducing()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._lost = True
        if self._timer is not None:
            self._timer.cancel()
        self._loop.detach(self)
        self._end.resume_reading()
        self.sent()

    def pauseProducing(self) -> None:
        if not self._lost:
            self._end.pause_reading()

    def resumeProducing(self) -> None:
        self._end.resume_reading()
        if (
            isinstance(self.transport, TLSMemoryBIOProtocol)
            and (wire := cast(Any, self.transport.transport)).disconnecting
        ):
            # The peer ended TLS while we were paused. The socket now waits for a write that TLS would drop.
            wire.unregisterProducer()

    def stopProducing(self) -> None:
        """`connectionLost` follows."""

    def received(self, data: bytes) -> None:
        if self._lost:  # As on a socket, writing to a peer that has gone ends the connection.
            self._end.abort()
        elif isinstance(self.transport, TLSMemoryBIOProtocol):
            # Its own `write` waits for a timer, which a `tls:` string sets on the global reactor instead of ours.
            TLSMemoryBIOProtocol.write(self.transport, data)
        else:
            self.transport.write(data)

    def sent(self) -> None:
        if self._end.pending_bytes:
            return
        if self._lost:
            self._end.close()
        else:
            self.transport.resumeProducing()

    def exception(self, error: Exception) -> None:
        self.abort()

    def closed(self) -> None:
        if not self._lost:
            self._timer = self._loop.schedule(self._options.close_timeout, self.abort)
            self.transport.unregisterProducer()
            self.transport.resumeProducing()
            self.transport.loseConnection()

    def close(self) -> None:
        """At shutdown, leave the channel a moment to say its last words through us."""
        self._loop.schedule(self._options.close_timeout, self._end.close)

    def abort(self) -> None:
        getattr(self.transport, "abortConnection", self.transport.loseConnection)()


class _ProxiedBridge(_Bridge):
    """The PROXY header, which comes before the first data, says who the peer really is."""

    def _peer(self) -> Address:
        return attrs.evolve(super()._peer(), scheme=PROXIED)

    def dataReceived(self, data: bytes) -> None:
        if not self._end.bytes_written:
            self._end.peer.remote_address = self._peer()
        super().dataReceived(data)


def _factory(
    loop: EventLoop,
    options: ChannelOptions,
    ready: Callable[[INetworkConnection], None],
    bridge: type[_Bridge] = _Bridge,
) -> Any:
    factory: Any = Factory()
    factory.protocol = lambda: bridge(loop, options, ready)
    factory.noisy = False
    return factory


class _DescriptorLimitFactory:
    """Stands between a port and its factory, to have the port hang up rather than take the last descriptors."""

    def __init__(self, port: Any) -> None:
        self._port = port
        self._factory = port.factory
        self.doStop = port.factory.doStop
        self._warn = starvation_warning()

    def buildProtocol(self, peer: object) -> Any:
        with contextlib.suppress(OSError):
            os.close(next_free := os.dup(self._port.fileno()))
            if not is_spare(next_free):
                return self._factory.buildProtocol(peer)
        self._warn(address=_address(self._port.getHost()), cause=os.strerror(errno.EMFILE))
        return None


@implementer(IIncomingNetworkTransport)
class EndpointListener(BaseTransport):
    addresses: Sequence[Address] = ()
    _port: Any = None

    def accept(self, loop: EventLoop, accepted: Callable[[INetworkConnection], None]) -> None:
        endpoint = _parse(endpoints.serverFromString, loop, self.address)
        listening: ChannelFuture[Any] = ChannelFuture(loop)

        def listen() -> None:
            bridge = _ProxiedBridge if _PROXY_PROTOCOL.search(self.address.path) else _Bridge
            port = maybeDeferred(endpoint.listen, _factory(loop, self.options, accepted, bridge))
            port.addCallbacks(opened, lambda failure: listening.set_exception(failure.value))

        def opened(port: Any) -> None:
            if isinstance(port, tcp.Port) and platforms.open_files_max():
                cast(Any, port).factory = _DescriptorLimitFactory(port)
            listening.set_result(port)

        loop.run(listen)
        try:
            self._port = listening.result(self.options.connect_timeout)
        except TimeoutError:
            raise BindError(f"cannot listen on {self.address}: the endpoint did not answer in time") from None
        except Exception as error:
            raise bind_error(self.address, getattr(error, "socketError", error)) from error
        self.addresses = [_address(self._port.getHost())]

    def close(self) -> ChannelFuture[None]:
        stopped: ChannelFuture[None] = ChannelFuture()
        maybeDeferred(self._port.stopListening).addBoth(lambda _: stopped.set_result(None))
        return stopped


@implementer(IOutgoingNetworkTransport)
class EndpointConnector(BaseTransport):
    _attempt: Deferred[Any] | None = None

    def connect(self, loop: EventLoop) -> ChannelFuture[INetworkConnection]:
        future: ChannelFuture[INetworkConnection] = ChannelFuture(loop)
        endpoint = _parse(endpoints.clientFromString, loop, self.address)
        self._attempt = attempt = endpoint.connect(_factory(loop, self.options, future.set_result))
        attempt.addErrback(lambda failure: future.set_exception(connect_error(self.address, failure.value)))
        return future

    def close(self) -> None:
        if self._attempt is not None:
            self._attempt.cancel()
