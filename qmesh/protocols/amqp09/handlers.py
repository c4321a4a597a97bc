"""Pipeline handlers that both ends of a connection need."""

from typing import Any

from qmesh.net import ByteToMessageDecoder, HandlerContext
from qmesh.protocols.amqp09.wire.decoder import Decoder, Limits
from qmesh.protocols.amqp09.wire.dialects import Dialect


class CommandDecoder(ByteToMessageDecoder):
    """Passes on each read as one list of commands. Bad input is an `AmqpError` for `exception_caught`."""

    def __init__(self, dialect: Dialect, limits: Limits) -> None:
        super().__init__(batch=True)
        self.decoder = Decoder(dialect, limits)

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        position = self.decoder.decode(data, start, out)
        self.needed, self.assembled_bytes = self.decoder.needed, self.decoder.assembled_bytes
        return position
