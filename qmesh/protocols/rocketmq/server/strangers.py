"""What a connection may take of a server before it has logged in.

The protocol has no handshake. The first request is the login, and its signature covers its body, so a server must hold
all of it, which may be a 4 MiB send. Strangers therefore share one allowance for whatever is not small.
"""

import threading
from typing import Final

from qmesh.net import HandlerContext, InboundHandler, ScheduledTask
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.errors import Refusal

LOGIN_SECONDS: Final = 30.0
"""From the first byte, since Java clients open connections long before they use them."""
FREE_BYTES: Final = 16 * 1024
SHARED_BYTES_MAX: Final = 256 * 1024 * 1024


class ByteBudget:
    """The bytes that one server's strangers may send: `bytes_max` each. Any loop may use it."""

    def __init__(self, bytes_max: int) -> None:
        self.bytes_max = bytes_max
        self._lock = threading.Lock()
        self._taken = 0

    def take(self, size: int) -> bool:
        with self._lock:
            if has_room := self._taken + size <= SHARED_BYTES_MAX:
                self._taken += size
            return has_room

    def give_back(self, size: int) -> None:
        with self._lock:
            self._taken -= size


class StrangerLimits(InboundHandler):
    """Stands before the decoder until the login. Past a limit it passes on a `Refusal`, and no more bytes."""

    sharable = False

    def __init__(self, allowance: ByteBudget) -> None:
        self._allowance = allowance
        self._received = self._taken = 0
        self._deadline: ScheduledTask | None = None
        self._is_refused = False

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        if self._is_refused:
            return
        if self._deadline is None:
            late = f"no request has logged in within {LOGIN_SECONDS:g} s: sign them with a user's access key and secret"
            self._deadline = ctx.loop.schedule(LOGIN_SECONDS, self._refuse, ctx, Response.NO_PERMISSION, late)
        self._received += len(data)
        wanted = max(self._received - FREE_BYTES, 0) - self._taken
        if self._received > self._allowance.bytes_max:
            reason = f"a connection may send {self._allowance.bytes_max} bytes before it has logged in"
            self._refuse(ctx, Response.NO_PERMISSION, f"{reason}: begin with a smaller request")
        elif not self._allowance.take(wanted):
            reason = "too many connections are logging in with large requests"
            self._refuse(ctx, Response.SYSTEM_BUSY, f"{reason}: try again, or begin with a small one")
        else:
            self._taken += wanted
            ctx.fire_channel_read(data)

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._allowance.give_back(self._taken)
        if self._deadline:
            self._deadline.cancel()

    def _refuse(self, ctx: HandlerContext, code: int, remark: str) -> None:
        self._is_refused = True
        ctx.fire_exception_caught(Refusal(code, remark))
