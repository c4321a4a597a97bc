"""Frames (2.3), and how to write them.

size (4) | offset of the body, in words (1) | type (1) | channel (2) | performative | payload
"""

import struct
from collections.abc import Iterator

from qmesh.protocols.amqp10.wire.composites import Composite
from qmesh.protocols.amqp10.wire.performatives import SaslMechanisms

AMQP_HEADER = b"AMQP\x00\x01\x00\x00"
SASL_HEADER = b"AMQP\x03\x01\x00\x00"
FRAME_START = struct.Struct(">IBBH")
FRAME_BYTES_MIN = 512
FRAME_BYTES_MAX = 128 * 1024
HEARTBEAT_FRAME = FRAME_START.pack(FRAME_START.size, 2, 0, 0)

_TRANSFER = struct.Struct(">I16sI2sI3s")  # size, up to the delivery id, id, start of the tag, tag, the rest
TRANSFER_BYTES = _TRANSFER.size


def frame_type(performative: Composite) -> int:
    return int(performative.CODE >= SaslMechanisms.CODE)


def encode_frame(channel: int, performative: Composite, payload: bytes = b"") -> bytes:
    body = performative.encode() + payload
    return FRAME_START.pack(FRAME_START.size + len(body), 2, frame_type(performative), channel) + body


class TransferEncoder:
    """Turns messages into the transfer frames of one link. A delivery's tag is its id."""

    def __init__(self, channel: int, handle: int, settled: bool, frame_bytes_max: int) -> None:
        self.room = frame_bytes_max - TRANSFER_BYTES
        """How much of a message fits one frame."""
        list_size = TRANSFER_BYTES - FRAME_START.size - 5
        self._start = struct.pack(">BBH4sBBBIB", 2, 0, channel, b"\0\x53\x14\xc0", list_size, 6, 0x70, handle, 0x70)
        format_and_settled = b"\x43\x41" if settled else b"\x43\x42"
        self._last, self._more = format_and_settled + b"\x42", format_and_settled + b"\x41"

    def frame(self, delivery_id: int, part: bytes | memoryview, more: bool = False) -> bytes:
        rest = self._more if more else self._last
        size = TRANSFER_BYTES + len(part)
        return _TRANSFER.pack(size, self._start, delivery_id, b"\xa0\x04", delivery_id, rest) + part

    def frames(self, delivery_id: int, message: bytes | memoryview) -> Iterator[bytes]:
        for at in range(0, len(message), self.room):
            yield self.frame(delivery_id, message[at : at + self.room], more=at + self.room < len(message))
