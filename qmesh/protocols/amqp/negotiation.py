"""What happens before a connection has a protocol version or a user."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from zope.interface import Interface

from qmesh.net import ByteToMessageDecoder, Channel, ChannelPipeline, HandlerContext, InboundHandler, NetError
from qmesh.protocols.amqp.versions import HEADER_BYTES, VERSION_BY_HEADER, counter_offer


class IVersionServer(Interface):
    """Serves one wire format for one broker. Built from that broker, and called, on any loop."""

    def install(header: bytes, pipeline: ChannelPipeline) -> None:
        """Add the handlers for a client that has sent `header`. They get the bytes after it.

        They must lift the `LoginLimits`. Closing the channel should tell the client that the broker is stopping.
        """


def negotiate(offered: Collection[str], server_for: Callable[[str], IVersionServer], channel: Channel) -> None:
    """Set up a new channel to serve any of the `offered` versions."""
    channel.pipeline.add_last(LoginLimits(), LoginLimits.NAME).add_last(VersionNegotiator(offered, server_for))


class VersionNegotiator(ByteToMessageDecoder):
    """Lets the protocol header choose who adds the rest of the pipeline, then steps aside.

    A header that is not on offer is answered with one that is, and the connection closes.
    """

    def __init__(self, offered: Collection[str], server_for: Callable[[str], IVersionServer]) -> None:
        super().__init__()
        self._offered = offered
        self._server_for = server_for

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        header = data[start : start + HEADER_BYTES]
        if len(header) < HEADER_BYTES:
            return start
        version = VERSION_BY_HEADER.get(header, "")
        if version not in self._offered:
            ctx.write(counter_offer(header, self._offered))
            ctx.close()
            return len(data)
        self._server_for(version).install(header, ctx.pipeline)
        ctx.pipeline.remove(self)
        return start + HEADER_BYTES


class LoginLimitError(NetError):
    """The channel is closed right behind it."""


class LoginLimits(InboundHandler):
    """Until they are lifted, a client has little time and little room, so that strangers cannot hold either."""

    NAME = "login-limits"
    SECONDS = 10
    BYTES_MAX = 64 * 1024
    FRAME_BYTES_MAX = 16 * 1024
    """For the decoders of 0-x to start with."""

    sharable = False
    _room = BYTES_MAX

    @classmethod
    def lift(cls, pipeline: ChannelPipeline) -> None:
        with suppress(KeyError):  # the connection has just ended, on another loop
            pipeline.remove(cls.NAME)

    def handler_added(self, ctx: HandlerContext) -> None:
        reason = f"a client has {self.SECONDS} seconds to log in and open its connection"
        self._timer = ctx.loop.schedule(self.SECONDS, self._refuse, ctx, reason)

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._timer.cancel()

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        allowed, excess = data[: self._room], data[self._room :]
        self._room -= len(allowed)
        if allowed:
            ctx.fire_channel_read(allowed)
        if excess and ctx.is_removed:
            ctx.fire_channel_read(excess)
        elif excess:
            self._refuse(ctx, f"a client may send {self.BYTES_MAX} bytes before its connection is open: wait for that")

    def _refuse(self, ctx: HandlerContext, reason: str) -> None:
        if ctx.channel.is_active:
            if ctx.pipeline.get(VersionNegotiator.__name__) is None:  # or else nobody knows how to tell the client
                ctx.fire_exception_caught(LoginLimitError(reason))
            ctx.channel.close()
