"""The name server and the HTTP listener of a member that doesn't lead. Both send clients on to the leader."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from qmesh.admin.replication import leader_endpoint
from qmesh.admin.standby import StandbyFactory
from qmesh.net import (
    Bootstrap,
    Channel,
    ChannelInitializer,
    ChannelOptions,
    ConnectionLimit,
    EventLoop,
    HandlerContext,
    InboundHandler,
    TlsContext,
)
from qmesh.net.handlers.twisted_protocol import TwistedProtocolHandler

if TYPE_CHECKING:
    from qmesh.replication.node import Node

_CONNECT_SECONDS = 1.0
_LEADER_CHECK_SECONDS = 0.5


def http(node: Node, loop: EventLoop) -> Callable[[Channel], object]:
    def serve(channel: Channel) -> None:
        ConnectionLimit.set_idle(channel, True)  # Nobody logs in here, and silent peers must not keep a probe out.
        channel.pipeline.add_last(TwistedProtocolHandler(StandbyFactory(node, channel)), loop=loop)

    return serve


def name_server(node: Node, loop: EventLoop, tls: TlsContext | None) -> Callable[[Channel], object]:
    """Relays each connection to the leader's name server, which has the routes and can check the signatures."""

    def relay(client: Channel) -> None:
        client.auto_read = False
        loop.execute(connect, client)

    def connect(client: Channel) -> None:
        leader, endpoint = node.leader, leader_endpoint(node, "nameserver")
        # The leader would take a client that came by way of loopback for a local one.
        if endpoint is None or (endpoint.is_loopback and not client.remote_address.is_loopback):
            client.abort()
            return
        bootstrap = Bootstrap(
            client.loop,
            handler=ChannelInitializer(partial(_join, client)),
            options=ChannelOptions(tls=tls, connect_timeout=_CONNECT_SECONDS),
        )
        bootstrap.connect(endpoint).add_done_callback(lambda done: done.exception() and client.abort())
        check = loop.schedule_periodic(_LEADER_CHECK_SECONDS, lambda: node.leader != leader and client.abort())
        client.close_future.add_done_callback(lambda _: loop.try_execute(check.cancel))

    return relay


def _join(client: Channel, upstream: Channel) -> None:
    upstream.pipeline.add_last(_Relay(client))
    if client.is_active:
        client.pipeline.add_last(_Relay(upstream))
    client.close_future.add_done_callback(lambda _: upstream.close())
    upstream.close_future.add_done_callback(lambda _: client.close())


class _Relay(InboundHandler):
    """Passes what its channel reads to the other, and reads from the other only while its own can take more."""

    def __init__(self, other: Channel) -> None:
        self._other = other

    def channel_active(self, ctx: HandlerContext) -> None:
        self._other.auto_read = True

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        self._other.write_and_flush(data)

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        self._other.auto_read = ctx.channel.is_writable

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        ctx.channel.abort()
