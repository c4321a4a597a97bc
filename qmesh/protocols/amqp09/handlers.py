"""Pipeline handlers that both ends of a connection need."""

from typing import Any

from qmesh.net import ByteToMessageDecoder, HandlerContext, IdleState, IdleStateHandler, InboundHandler
from qmesh.protocols.amqp09.wire.decoder import Decoder, Limits
from qmesh.protocols.amqp09.wire.dialects import Dialect
from qmesh.protocols.amqp09.wire.frames import HEARTBEAT_FRAME


class CommandDecoder(ByteToMessageDecoder):
    """Passes on each read as one list of commands. Bad input is an `AmqpError` for `exception_caught`."""

    def __init__(self, dialect: Dialect, limits: Limits) -> None:
        super().__init__(batch=True)
        self.decoder = Decoder(dialect, limits)

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        position = self.decoder.decode(data, start, out)
        self.needed = self.decoder.needed
        return position


class Heartbeats(InboundHandler):
    """Keeps a quiet connection alive, and fails one whose peer has been silent for two intervals."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval = interval_seconds

    def handler_added(self, ctx: HandlerContext) -> None:
        ctx.pipeline.add_first(IdleStateHandler(reader_idle=2 * self._interval, writer_idle=self._interval / 2))

    def user_event_triggered(self, ctx: HandlerContext, event: Any) -> None:
        if event is IdleState.WRITER_IDLE:
            ctx.write_and_flush(HEARTBEAT_FRAME)
        elif event is IdleState.READER_IDLE:
            ctx.fire_exception_caught(TimeoutError(f"the peer sent no heartbeat for {2 * self._interval} seconds"))
            ctx.channel.abort()
        else:
            ctx.fire_user_event_triggered(event)
