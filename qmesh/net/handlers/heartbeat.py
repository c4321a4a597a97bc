"""Heartbeats, for either end of a connection."""

from typing import Any

from qmesh.net.context import HandlerContext
from qmesh.net.handler import InboundHandler
from qmesh.net.handlers.idle import IdleState, IdleStateHandler


class HeartbeatHandler(InboundHandler):
    """Sends `frame` to keep a quiet connection alive, and fails one whose peer has been silent for too long.

    Too long is `silence_seconds`, by default two intervals. Zero turns either off. The failure is a `TimeoutError`.
    """

    def __init__(self, frame: bytes, interval_seconds: float, silence_seconds: float | None = None) -> None:
        self._frame = frame
        self._interval = interval_seconds
        self._silence = 2 * interval_seconds if silence_seconds is None else silence_seconds

    def handler_added(self, ctx: HandlerContext) -> None:
        ctx.pipeline.add_first(IdleStateHandler(reader_idle=self._silence, writer_idle=self._interval / 2))

    def user_event_triggered(self, ctx: HandlerContext, event: Any) -> None:
        if event is IdleState.WRITER_IDLE:
            ctx.write_and_flush(self._frame)
        elif event is IdleState.READER_IDLE:
            if ctx.channel.inbox.is_reading:  # or else its heartbeats may be among what we have yet to read
                ctx.fire_exception_caught(TimeoutError(f"the peer sent no heartbeat for {self._silence} seconds"))
                ctx.channel.abort()
        else:
            ctx.fire_user_event_triggered(event)
