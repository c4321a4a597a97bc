"""Listeners: a boss loop accepts connections, and each becomes a channel on the next worker loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from twisted.logger import Logger

from qmesh.net.address import Address
from qmesh.net.channel import Channel
from qmesh.net.context import HandlerContext
from qmesh.net.errors import NetError, RejectedError
from qmesh.net.future import ChannelFuture
from qmesh.net.handler import InboundHandler
from qmesh.net.interfaces import IEventLoopGroup, IHandler, IIncomingNetworkTransport, INetworkConnection
from qmesh.net.options import DEFAULT_OPTIONS, ChannelOptions
from qmesh.net.transports.base import BaseConnection
from qmesh.net.transports.registry import incoming_transport

_log = Logger("qmesh.net")


def check_sharable(_: object, __: object, handler: IHandler | None) -> None:
    if not getattr(handler, "sharable", True):
        raise ValueError(f"a {type(handler).__name__} serves one channel: make one in a ChannelInitializer")


class _Listening(BaseConnection):
    """Stands where a server channel's connection would be."""

    def __init__(self, transport: IIncomingNetworkTransport) -> None:
        super().__init__(transport.address, transport.address)
        self.transport = transport

    def send(self, chunks: Sequence[bytes]) -> None:
        raise NetError("a listener has no peer: write to one of its children")

    def _release(self) -> None:
        self.transport.close()


class ServerChannel(Channel):
    """A listener. The messages in its pipeline are the accepted channels, not yet registered.

    A handler refuses one by not passing it on. `close` stops the listening and leaves the children open.
    """

    def __init__(self, transport: IIncomingNetworkTransport, options: ChannelOptions) -> None:
        super().__init__(_Listening(transport), options)
        self._transport = transport
        self._children: set[Channel] = set()
        self._children_lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<ServerChannel {self.local_address}>"

    @property
    def addresses(self) -> Sequence[Address]:
        """Every address really bound."""
        return self._transport.addresses

    @property
    def port(self) -> int:
        return self.local_address.port

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        return all(address.is_loopback for address in self.addresses)

    @property
    def children(self) -> list[Channel]:
        """The accepted channels that are still open."""
        with self._children_lock:
            return list(self._children)

    def close_children(self) -> ChannelFuture[None]:
        return ChannelFuture.all_done([child.close() for child in self.children])

    def adopt(self, child: Channel) -> None:
        def forget(_: object) -> None:
            with self._children_lock:
                self._children.discard(child)

        with self._children_lock:
            self._children.add(child)
        child.close_future.add_done_callback(forget)


class Acceptor(InboundHandler):
    """The last handler of a listener: gives each accepted channel its handler and a worker loop."""

    def __init__(self, server: ServerChannel, workers: IEventLoopGroup, child_handler: IHandler) -> None:
        self._server = server
        self._workers = workers
        self._child_handler = child_handler

    def channel_read(self, ctx: HandlerContext, child: Channel) -> None:
        child.pipeline.add_last(self._child_handler)
        registered = self._workers.register(child)
        self._server.adopt(child)
        registered.add_done_callback(self._report)

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        """One bad connection must not close the listener, as the tail would."""
        _log.warn("{server!r} dropped a connection: {error!r}", server=self._server, error=error)

    def _report(self, registered: Any) -> None:
        error = registered.exception()
        if error is not None and not isinstance(error, RejectedError | ConnectionError):
            _log.warn("{server!r} dropped a connection: {error!r}", server=self._server, error=error)


@attrs.frozen
class ServerBootstrap:
    """A recipe for listeners. With no `workers`, the boss group does both jobs.

    `handler` and `options` are the listener's own, and of those options only `backlog` and `reuse_address` matter.
    `child_handler` and `child_options` go to each accepted channel.
    """

    boss: IEventLoopGroup
    workers: IEventLoopGroup | None = None
    child_handler: IHandler = attrs.field(kw_only=True, validator=check_sharable)
    handler: IHandler | None = attrs.field(default=None, kw_only=True)
    child_options: ChannelOptions = attrs.field(default=DEFAULT_OPTIONS, kw_only=True)
    options: ChannelOptions = attrs.field(default=DEFAULT_OPTIONS, kw_only=True)

    def bind(self, address: Address | str | int) -> ServerChannel:
        """Listen, before returning. Raises `AddressError` or `BindError`."""
        options = attrs.evolve(
            self.child_options, backlog=self.options.backlog, reuse_address=self.options.reuse_address
        )
        transport = incoming_transport(address, options)
        server = ServerChannel(transport, self.options)
        if self.handler is not None:
            server.pipeline.add_last(self.handler)
        server.pipeline.add_last(Acceptor(server, self.workers or self.boss, self.child_handler))
        loop = self.boss.next()
        if loop.is_shutting_down:
            raise RejectedError(f"cannot listen on {transport.address}: the event loop {loop.name} has shut down")
        gate = _Gate(lambda connection: self._accept(server, connection))
        try:
            transport.accept(loop, gate.enter)
        except Exception:
            loop.detach(server)
            raise
        server.local_address = transport.addresses[0]
        loop.register(server).add_done_callback(lambda _: loop.run(gate.open))
        return server

    def _accept(self, server: ServerChannel, connection: INetworkConnection) -> None:
        child = Channel(connection, self.child_options)
        if server.is_active:
            server.pipeline.head.fire_channel_read(child)
            server.pipeline.head.fire_channel_read_complete()
        if not child.is_registered:
            connection.abort()


class _Gate:
    """Holds the connections that arrive between binding and the listener's registration."""

    def __init__(self, accept: Callable[[INetworkConnection], None]) -> None:
        self._accept = accept
        self._early: list[INetworkConnection] | None = []

    def enter(self, connection: INetworkConnection) -> None:
        if self._early is None:
            self._accept(connection)
        else:
            self._early.append(connection)

    def open(self) -> None:
        early, self._early = self._early or [], None
        for connection in early:
            self._accept(connection)
