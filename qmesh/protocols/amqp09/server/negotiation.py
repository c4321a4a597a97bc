"""What happens before a connection has a protocol version or a user."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from qmesh.net import ByteToMessageDecoder, ChannelPipeline, Handler, HandlerContext
from qmesh.protocols.amqp09.wire.dialects import HEADER_BYTES

Installer = Callable[[ChannelPipeline], object]


class VersionNegotiator(ByteToMessageDecoder):
    """Lets the protocol header choose who adds the rest of the pipeline, then steps aside.

    A header that is not on offer is answered with the first that is, and the connection closes.
    """

    def __init__(self, installers: Mapping[bytes, Installer]) -> None:
        super().__init__()
        self._installers = installers

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        header = data[start : start + HEADER_BYTES]
        if len(header) < HEADER_BYTES:
            return start
        if header not in self._installers:
            ctx.write(next(iter(self._installers)))
            ctx.close()
            return len(data)
        self._installers[header](ctx.pipeline)
        ctx.pipeline.remove(self)
        return start + HEADER_BYTES


class LoginDeadline(Handler):
    """Drops the connection unless it is lifted in time, so that strangers cannot hold sockets open."""

    NAME = "login-deadline"
    SECONDS = 10

    @classmethod
    def lift(cls, pipeline: ChannelPipeline) -> None:
        with suppress(KeyError):  # the connection has just ended, on another loop
            pipeline.remove(cls.NAME)

    def handler_added(self, ctx: HandlerContext) -> None:
        self._timer = ctx.loop.schedule(self.SECONDS, ctx.channel.abort)

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._timer.cancel()
