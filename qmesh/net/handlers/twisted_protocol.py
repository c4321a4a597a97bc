"""Runs a stock Twisted protocol at the end of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from qmesh.net.context import HandlerContext
from qmesh.net.handler import InboundHandler
from qmesh.net.interfaces import INetworkConnection, IReceiver
from qmesh.net.loops.base import EventLoop
from qmesh.net.transports.vm_endpoint import connect_protocol


class TwistedProtocolHandler(InboundHandler):
    """Builds a protocol from `factory` for its channel. Reading pauses while the peer leaves its replies unread."""

    sharable = False

    def __init__(self, factory: Any) -> None:
        self._factory = factory
        self._connection: _Connection | None = None

    def channel_active(self, ctx: HandlerContext) -> None:
        self._connection = _Connection(ctx)
        connect_protocol(ctx.loop, cast(INetworkConnection, self._connection), self._factory)

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        if self._connection and self._connection.receiver and not self._connection.is_closing:
            self._connection.receiver.received(data)

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if self._connection and self._connection.receiver:
            self._connection.update_reading()
            self._connection.receiver.sent()

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        if self._connection and self._connection.receiver and isinstance(error, OSError):
            self._connection.receiver.exception(error)
            self._connection.abort()
        else:
            ctx.fire_exception_caught(error)

    def channel_inactive(self, ctx: HandlerContext) -> None:
        if self._connection and self._connection.receiver:
            self._connection.receiver.closed()


class _Connection:
    """A channel, as the part of `INetworkConnection` that `connect_protocol` uses."""

    def __init__(self, ctx: HandlerContext) -> None:
        self._ctx = ctx
        self._is_paused = self.is_closing = False
        self.sender = self
        self.receiver: IReceiver | None = None
        self.local_address, self.remote_address = ctx.channel.local_address, ctx.channel.remote_address

    @property
    def pending_bytes(self) -> int:
        return 0 if self._ctx.channel.is_writable else self._ctx.channel.buffered_bytes

    def start(self, loop: EventLoop, receiver: IReceiver) -> None:
        self.receiver = receiver

    def send(self, chunks: Sequence[bytes]) -> None:
        self._ctx.write_and_flush(b"".join(chunks))

    def pause_reading(self) -> None:
        self._is_paused = True
        self.update_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        self.update_reading()

    def update_reading(self) -> None:
        self._ctx.channel.auto_read = self._ctx.channel.is_writable and not self._is_paused

    def close(self) -> None:
        self.is_closing = True
        self._ctx.close()

    def abort(self) -> None:
        self.is_closing = True
        self._ctx.channel.abort()
