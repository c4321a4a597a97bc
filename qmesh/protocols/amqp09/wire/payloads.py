"""A published message as one run of bytes, which is how the broker stores it.

    address size (2) | header size (4) | address | content header | body

The address is the exchange and routing key as two short strings, just as basic.deliver carries them, and the content
header is as it arrived. A delivery is therefore three slices with framing between them.
"""

import itertools
import struct

from qmesh.protocols.amqp.lazy_frames import LAZY_BYTES_MIN, LazyFrames
from qmesh.protocols.amqp09.wire.errors import AmqpError, ReplyCode
from qmesh.protocols.amqp09.wire.fields import Reader
from qmesh.protocols.amqp09.wire.frames import (
    BODY,
    FRAME_END,
    FRAME_OVERHEAD,
    FRAME_START,
    HEADER,
    METHOD,
    iter_content_frames,
)
from qmesh.protocols.amqp09.wire.properties import Properties, decode_header, encode_header
from qmesh.protocols.amqp09.wire.tables import short_string

SIZES = struct.Struct(">HI")

_ADDRESS_AT = SIZES.size
_WORTH_A_VIEW = 4096  # below this size, a copy is cheaper
_sizes_of = SIZES.unpack_from
_next_frame = struct.Struct(">BBHI").pack  # the end of one frame and the start of another


def encode_address(exchange: str, routing_key: str) -> bytes:
    return short_string(exchange) + short_string(routing_key)


def join_payload(address: bytes, header: bytes, body: bytes | bytearray) -> bytes:
    return b"".join((SIZES.pack(len(address), len(header)), address, header, body))


def build_payload(exchange: str, routing_key: str, properties: Properties, body: bytes) -> bytes:
    return join_payload(encode_address(exchange, routing_key), encode_header(properties, len(body)), body)


def address_of(payload: bytes) -> tuple[str, str]:
    reader = Reader(payload, _ADDRESS_AT)
    return reader.name(), reader.name()


def header_of(payload: bytes) -> bytes:
    address_size, header_size = _sizes_of(payload)
    start = _ADDRESS_AT + address_size
    return payload[start : start + header_size]


def properties_of(payload: bytes) -> Properties:
    return decode_header(header_of(payload))


def body_of(payload: bytes) -> bytes:
    return payload[_body_start(payload) :]


def _body_start(payload: bytes) -> int:
    sizes: tuple[int, int] = _sizes_of(payload)
    return _ADDRESS_AT + sum(sizes)


def content_of(payload: bytes, channel: int, frame_bytes_max: int, before: bytes = b"") -> bytes | LazyFrames:
    """`before`, then the header and body frames of a message, or CONTENT_TOO_LARGE if its header fits no frame."""
    header = header_of(payload)
    if len(header) + FRAME_OVERHEAD > frame_bytes_max:
        raise AmqpError(
            ReplyCode.CONTENT_TOO_LARGE,
            f"the next message's properties need a frame of {len(header) + FRAME_OVERHEAD} bytes, and this connection"
            f" allows {frame_bytes_max}: reconnect with a larger frame_max",
        )
    body = memoryview(payload)[_body_start(payload) :]
    frames = itertools.chain((before,), iter_content_frames(channel, header, body, frame_bytes_max))
    return LazyFrames(frames, payload) if len(payload) >= LAZY_BYTES_MIN else b"".join(frames)


class DeliveryEncoder:
    """Turns payloads into the basic.deliver frames of one consumer."""

    def __init__(self, channel: int, consumer_tag: str, frame_bytes_max: int) -> None:
        self._channel = channel
        self._frame_bytes_max = frame_bytes_max
        self._method_and_consumer = b"\x00\x3c\x00\x3c" + short_string(consumer_tag)
        start = struct.Struct(f">BHI{len(self._method_and_consumer)}sQ?")  # the method frame, up to the address
        self._pack_start = start.pack
        self._fixed_size = start.size - FRAME_START.size
        self.added_bytes = start.size + 2 * FRAME_OVERHEAD + 1 - _ADDRESS_AT
        """How much larger than its payload the `pieces` of a delivery are."""
        self._prefix = b"\xff" * _ADDRESS_AT  # matches no payload

    def _note_prefix(self, payload: bytes) -> None:
        """Neighbouring messages mostly have the same address and size of header, so keep what follows from those."""
        address_size, header_size = _sizes_of(payload)
        header_at = _ADDRESS_AT + address_size
        self._prefix = payload[:header_at]
        between = payload[_ADDRESS_AT:header_at] + _next_frame(FRAME_END, HEADER, self._channel, header_size)
        self._layout = self._fixed_size + address_size, between, header_at, header_at + header_size

    def encode(self, delivery_tag: int, redelivered: bool, payload: bytes) -> bytes | LazyFrames:
        if len(payload) <= self._frame_bytes_max and (pieces := self.pieces(delivery_tag, redelivered, payload)):
            return b"".join(pieces)
        address = payload[_ADDRESS_AT : _ADDRESS_AT + _sizes_of(payload)[0]]
        start = self._pack_start(
            METHOD, self._channel, self._fixed_size + len(address), self._method_and_consumer, delivery_tag, redelivered
        )
        return content_of(payload, self._channel, self._frame_bytes_max, before=start + address + b"\xce")

    def pieces(self, delivery_tag: int, redelivered: bool, payload: bytes) -> tuple[bytes | memoryview, ...]:
        """The frames of a payload that is no larger than a frame, yet to be joined. Empty if it has no body."""
        if not payload.startswith(self._prefix):
            self._note_prefix(payload)
        method_size, between, header_at, body_at = self._layout
        size, channel = len(payload), self._channel
        if size == body_at:
            return ()
        return (
            self._pack_start(METHOD, channel, method_size, self._method_and_consumer, delivery_tag, redelivered),
            between,
            payload[header_at:body_at],
            _next_frame(FRAME_END, BODY, channel, size - body_at),
            payload[body_at:] if size < _WORTH_A_VIEW else memoryview(payload)[body_at:],
            b"\xce",
        )
