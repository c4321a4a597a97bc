"""Typed objects on the wire, as MessagePack."""

from __future__ import annotations

from typing import Any

from qmesh.net.context import HandlerContext
from qmesh.net.errors import CorruptedFrameError
from qmesh.net.handler import DuplexHandler


class ObjectCodec(DuplexHandler):
    """Turns each frame into a value of `message_type`, and each written object into a frame. Put framing before it.

    The type is anything msgspec can check, usually a union of tagged `msgspec.Struct` classes. Nothing else is ever
    built, whatever the peer sends.
    """

    def __init__(self, message_type: Any) -> None:
        import msgspec

        self._decode = msgspec.msgpack.Decoder(message_type).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._faults = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        for frame in message if type(message) is list else [message]:
            try:
                value = self._decode(frame)
            except self._faults as error:
                raise CorruptedFrameError(f"a frame is not a valid message: {str(error)[:200]!r}") from error
            ctx.fire_channel_read(value)

    def write(self, ctx: HandlerContext, message: Any) -> None:
        ctx.write(self._encode(message))
