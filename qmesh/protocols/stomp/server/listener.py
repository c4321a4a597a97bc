"""Assembles the pipeline of each connection."""

from typing import Any

from qmesh.net import ByteToMessageDecoder, Channel, HandlerContext
from qmesh.plugin import ListenerContext, certificate_login
from qmesh.protocols.stomp.server.connection import StompConnection
from qmesh.protocols.stomp.server.login import Peer
from qmesh.protocols.stomp.server.websocket import WebSocketDetector
from qmesh.protocols.stomp.wire.parser import FrameParser


def make_service(context: ListenerContext) -> None:
    broker, body_bytes_max = context.broker, context.options.message_bytes_max

    def initialize(channel: Channel) -> None:
        peer = Peer()
        channel.pipeline.add_last(WebSocketDetector(peer, context.options.stomp_origins))
        channel.pipeline.add_last(FrameDecoder(peer, body_bytes_max))
        channel.pipeline.add_last(StompConnection(broker, peer), loop=broker.loop)

    context.listen(initialize)
    context.announce("STOMP", "over TCP and WebSocket")


class FrameDecoder(ByteToMessageDecoder):
    """Passes on each read as one list of frames. Bad input is a `FrameError` for `exception_caught`."""

    def __init__(self, peer: Peer, body_bytes_max: int) -> None:
        super().__init__(batch=True)
        self._peer = peer
        self._parser = FrameParser(body_bytes_max)
        self._has_begun = False

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        if not self._has_begun:
            self._peer.certified = certificate_login(ctx.channel)
        self._parser.feed(data[start:], out)
        self.assembled_bytes = self._parser.unfinished_bytes
        if out and not self._has_begun:
            self._has_begun = True
            # Clients send on without waiting for CONNECTED, and that must not count against the `LoginLimits`.
            # The connection reads again once it has handled these frames.
            ctx.channel.auto_read = False
        return len(data)
