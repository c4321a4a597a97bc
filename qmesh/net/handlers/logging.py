"""Shows what passes one point of a pipeline."""

from __future__ import annotations

import reprlib
from typing import Any

from twisted.logger import Logger, LogLevel

from qmesh.net.context import HandlerContext
from qmesh.net.handler import DuplexHandler

SHOWN_BYTES_MAX = 64


class LoggingHandler(DuplexHandler):
    """Logs each event and operation, with the start of each message, and passes it on."""

    def __init__(self, level: Any = LogLevel.info, log: Logger | None = None) -> None:
        self._level = level
        self._log = log or Logger("qmesh.net")

    def channel_registered(self, ctx: HandlerContext) -> None:
        self._show(ctx, "REGISTERED")
        ctx.fire_channel_registered()

    def channel_active(self, ctx: HandlerContext) -> None:
        self._show(ctx, "ACTIVE")
        ctx.fire_channel_active()

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        self._show(ctx, f"READ {_describe(message)}")
        ctx.fire_channel_read(message)

    def channel_read_complete(self, ctx: HandlerContext) -> None:
        self._show(ctx, "READ COMPLETE")
        ctx.fire_channel_read_complete()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        self._show(ctx, "WRITABLE" if ctx.channel.is_writable else "UNWRITABLE")
        ctx.fire_channel_writability_changed()

    def user_event_triggered(self, ctx: HandlerContext, event: Any) -> None:
        self._show(ctx, f"EVENT {_describe(event)}")
        ctx.fire_user_event_triggered(event)

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        self._show(ctx, f"EXCEPTION {error!r}")
        ctx.fire_exception_caught(error)

    def channel_inactive(self, ctx: HandlerContext) -> None:
        self._show(ctx, "INACTIVE")
        ctx.fire_channel_inactive()

    def channel_unregistered(self, ctx: HandlerContext) -> None:
        self._show(ctx, "UNREGISTERED")
        ctx.fire_channel_unregistered()

    def write(self, ctx: HandlerContext, message: Any) -> None:
        self._show(ctx, f"WRITE {_describe(message)}")
        ctx.write(message)

    def flush(self, ctx: HandlerContext) -> None:
        self._show(ctx, "FLUSH")
        ctx.flush()

    def close(self, ctx: HandlerContext) -> None:
        self._show(ctx, "CLOSE")
        ctx.close()

    def _show(self, ctx: HandlerContext, what: str) -> None:
        self._log.emit(self._level, "{channel!r} {what}", channel=ctx.channel, what=what)


_SHORT = reprlib.Repr()
_SHORT.maxother = _SHORT.maxstring = 200


def _describe(message: Any) -> str:
    if isinstance(message, bytes):
        return f"{len(message)} bytes {message[:SHOWN_BYTES_MAX]!r}"
    return _SHORT.repr(message)
