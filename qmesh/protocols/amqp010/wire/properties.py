"""A message's header segment: its delivery properties and message properties, each a struct32."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Struct, field

from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.fields import (
    Bit,
    FieldType,
    Name,
    Packed,
    Str8,
    Str16,
    Uint8,
    Uint64,
    Uuid,
    Vbin16,
    Vbin32,
    pack,
    pack_coded,
    unpack,
)
from qmesh.protocols.amqp010.wire.values import sized

TRANSIENT, PERSISTENT = 1, 2
PRIORITY_MAX = 9


class DeliveryProperties(Packed):
    CODE = 0x0401
    discard_unroutable: Bit = False
    immediate: Bit = False
    redelivered: Bit = False
    priority: Uint8 | None = None
    delivery_mode: Uint8 | None = None
    ttl: Uint64 | None = None
    """Milliseconds."""
    timestamp: Uint64 | None = None
    """See `qmesh.protocols.amqp.timestamps`."""
    expiration: Uint64 | None = None
    exchange: Name | None = None
    routing_key: Name | None = None
    resume_id: Str16 | None = None
    resume_ttl: Uint64 | None = None


class ReplyTo(Packed):
    exchange: Str8 = ""
    routing_key: Str8 = ""


_ReplyTo = Annotated[ReplyTo, FieldType(2, True, lambda data: unpack(ReplyTo, data), pack)]


class MessageProperties(Packed):
    CODE = 0x0403
    content_length: Uint64 | None = None
    message_id: Uuid | None = None
    correlation_id: Vbin16 | None = None
    reply_to: _ReplyTo | None = None
    content_type: Str8 | None = None
    content_encoding: Str8 | None = None
    user_id: Vbin16 | None = None
    app_id: Vbin16 | None = None
    application_headers: Vbin32 | None = None
    """An encoded map, so that passing it on keeps its types."""


class Header(Struct):
    delivery: DeliveryProperties = field(default_factory=DeliveryProperties)
    message: MessageProperties = field(default_factory=MessageProperties)
    others: bytes = b""
    """Any further structs, such as fragment properties, as they came."""


def encode_header(header: Header) -> bytes:
    return sized(pack_coded(header.delivery), 4) + sized(pack_coded(header.message), 4) + header.others


def decode_header(data: bytes) -> Header:
    header = Header()
    for code, fields in _structs(data):
        if code == DeliveryProperties.CODE:
            header.delivery = unpack(DeliveryProperties, fields)
        elif code == MessageProperties.CODE:
            header.message = unpack(MessageProperties, fields)
        else:
            header.others += sized(code.to_bytes(2) + fields, 4)
    return header


def _structs(data: bytes) -> Iterator[tuple[int, bytes]]:
    at, seen = 0, set()
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4])
        code = int.from_bytes(data[at + 4 : at + 6])
        if not at + 6 <= end <= len(data) or code in seen or not 0x0401 <= code <= 0x0403:
            raise ProtocolError("a header must be delivery, fragment and message properties, whole and once each")
        seen.add(code)
        yield code, data[at + 6 : end]
        at = end
