"""Between stored AMQP 0-10 payloads and the core's neutral form."""

from typing import Any
from uuid import UUID

from zope.interface import implementer

from qmesh.broker import NO_TTL, Amendment, IAmendingCodec, Message, NeutralMessage, UnconvertibleError
from qmesh.protocols.amqp010.plain import fields_of, header_of
from qmesh.protocols.amqp010.server.payloads import build_message, split
from qmesh.protocols.amqp010.wire.decoder import SEGMENT_BYTES_MAX
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.properties import (
    Header,
    decode_header,
)
from qmesh.protocols.amqp010.wire.values import amend_map

_UNFIT = (ProtocolError, OverflowError, ValueError)


@implementer(IAmendingCodec)
class Amqp010Codec:
    def decode(self, message: Message) -> NeutralMessage:
        data, body = split(message.payload)
        header = decode_header(data)
        fields = fields_of(header, errors="backslashreplace")
        fields["headers"] = neutral_value(fields["headers"])
        return NeutralMessage(
            body=body,
            exchange=header.delivery.exchange or "",
            routing_key=header.delivery.routing_key or "",
            ttl_ms=None if message.ttl_ms == NO_TTL else message.ttl_ms,
            **fields,
        )

    def encode(self, neutral: NeutralMessage) -> Message:
        try:
            return _deliverable(header_of(neutral, neutral.exchange, neutral.routing_key, neutral.ttl_ms), neutral.body)
        except _UNFIT as error:
            raise UnconvertibleError(f"AMQP 0-10 can't carry this message: {error}") from error

    def amend(self, message: Message, amendment: Amendment) -> Message:
        data, body = split(message.payload)
        header = decode_header(data)
        delivery, properties = header.delivery, header.message
        if amendment.exchange is not None:
            delivery.exchange = amendment.exchange
        if amendment.routing_key is not None:
            delivery.routing_key = amendment.routing_key
        if amendment.clears_ttl:
            delivery.ttl = delivery.expiration = None
        try:
            properties.application_headers = amend_map(properties.application_headers or b"", amendment.headers)
            return _deliverable(header, body)
        except _UNFIT as error:
            raise UnconvertibleError(f"AMQP 0-10 can't carry this message's history: {error}") from error


def _deliverable(header: Header, body: bytes) -> Message:
    message = build_message(header, body)
    if len(message.payload) - len(body) > SEGMENT_BYTES_MAX:
        raise ValueError(f"its properties take over {SEGMENT_BYTES_MAX} bytes")
    return message


def neutral_value(value: Any) -> Any:
    """The core knows every kind of value in a map but the UUID."""
    if isinstance(value, dict):
        return {name: neutral_value(each) for name, each in value.items()}
    if isinstance(value, list):
        return [neutral_value(each) for each in value]
    return str(value) if isinstance(value, UUID) else value
