"""Between stored AMQP 0-10 payloads and the core's neutral form."""

from typing import Any
from uuid import UUID

from zope.interface import implementer

from qmesh.broker import NO_TTL, Amendment, IAmendingCodec, Message, NeutralMessage, UnconvertibleError
from qmesh.protocols.amqp.timestamps import moment_of, timestamp_of
from qmesh.protocols.amqp010.server.payloads import build_message, split
from qmesh.protocols.amqp010.wire.conventions import address_of, put_id_and_type, reply_to_of, take_id_and_type
from qmesh.protocols.amqp010.wire.decoder import SEGMENT_BYTES_MAX
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.properties import (
    PERSISTENT,
    PRIORITY_MAX,
    TRANSIENT,
    DeliveryProperties,
    Header,
    MessageProperties,
    decode_header,
)
from qmesh.protocols.amqp010.wire.values import amend_map, check_map, decode_map, encode_map

_UNFIT = (ProtocolError, OverflowError, ValueError)


@implementer(IAmendingCodec)
class Amqp010Codec:
    def decode(self, message: Message) -> NeutralMessage:
        data, body = split(message.payload)
        header = decode_header(data)
        delivery, properties = header.delivery, header.message
        headers = neutral_value(decode_map(properties.application_headers or b""))
        message_id, type = take_id_and_type(headers, properties.message_id)
        return NeutralMessage(
            body=body,
            exchange=delivery.exchange or "",
            routing_key=delivery.routing_key or "",
            headers=headers,
            persistent=delivery.delivery_mode == PERSISTENT,
            priority=delivery.priority,
            ttl_ms=None if message.ttl_ms == NO_TTL else message.ttl_ms,
            timestamp=moment_of(delivery.timestamp),
            content_type=_text(properties.content_type),
            content_encoding=_text(properties.content_encoding),
            message_id=message_id,
            correlation_id=_text(properties.correlation_id),
            reply_to=_text(address_of(properties.reply_to)),
            type=type,
            user_id=_text(properties.user_id),
            app_id=_text(properties.app_id),
        )

    def encode(self, neutral: NeutralMessage) -> Message:
        uuid, headers = put_id_and_type(neutral.headers, neutral.message_id, neutral.type)
        try:
            delivery = DeliveryProperties(
                priority=None if neutral.priority is None else min(max(neutral.priority, 0), PRIORITY_MAX),
                delivery_mode=PERSISTENT if neutral.persistent else TRANSIENT,
                ttl=None if neutral.ttl_ms is None else max(neutral.ttl_ms, 1),
                timestamp=timestamp_of(neutral.timestamp),
                exchange=neutral.exchange,
                routing_key=neutral.routing_key,
            )
            properties = MessageProperties(
                content_length=len(neutral.body),
                message_id=uuid,
                correlation_id=_bytes(neutral.correlation_id),
                reply_to=reply_to_of(neutral.reply_to),
                content_type=neutral.content_type,
                content_encoding=neutral.content_encoding,
                user_id=_bytes(neutral.user_id),
                app_id=_bytes(neutral.app_id),
                application_headers=encode_map(headers) if headers else None,
            )
            check_map(properties.application_headers or b"")
            return _deliverable(Header(delivery, properties), neutral.body)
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


def _text(value: str | bytes | None) -> str | None:
    """Bytes that aren't UTF-8 become visible escapes."""
    data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    return None if data is None else data.decode(errors="backslashreplace")


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode()
