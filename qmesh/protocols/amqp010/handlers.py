"""The pipeline handler that both ends of a connection need."""

from typing import Any

from qmesh.net import ByteToMessageDecoder, HandlerContext
from qmesh.protocols.amqp010.wire.decoder import Decoder, Limits


class SegmentDecoder(ByteToMessageDecoder):
    """Passes on each read as one list of `Incoming`. Bad input is a `ProtocolError` for `exception_caught`."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(batch=True)
        self.decoder = Decoder(limits)

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        position = self.decoder.decode(data, start, out)
        self.needed, self.assembled_bytes = self.decoder.needed, self.decoder.assembled_bytes
        return position
