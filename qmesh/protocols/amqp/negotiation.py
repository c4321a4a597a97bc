"""What happens before a connection has a protocol version or a user."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from zope.interface import Interface

from qmesh.net import ByteToMessageDecoder, Channel, ChannelPipeline, Handler, HandlerContext
from qmesh.protocols.amqp.versions import HEADER_BYTES, VERSION_BY_HEADER, counter_offer


class IVersionServer(Interface):
    """Serves one wire format for one broker. Built from that broker, and called, on any loop."""

    def install(header: bytes, pipeline: ChannelPipeline) -> None:
        """Add the handlers for a client that has sent `header`. They get the bytes after it.

        They must lift the `LoginDeadline`. Closing the channel should tell the client that the broker is stopping.
        """


def negotiate(offered: Collection[str], server_for: Callable[[str], IVersionServer], channel: Channel) -> None:
    """Set up a new channel to serve any of the `offered` versions."""
    channel.pipeline.add_last(LoginDeadline(), LoginDeadline.NAME).add_last(VersionNegotiator(offered, server_for))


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
