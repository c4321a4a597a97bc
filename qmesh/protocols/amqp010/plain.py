"""Converts a 0-10 header to and from the properties that the client's messages and the core's neutral form share."""

from datetime import datetime
from typing import Any, Protocol

from qmesh.protocols.amqp.timestamps import moment_of, timestamp_of
from qmesh.protocols.amqp010.wire.conventions import address_of, put_id_and_type, reply_to_of, take_id_and_type
from qmesh.protocols.amqp010.wire.properties import (
    PERSISTENT,
    PRIORITY_MAX,
    TRANSIENT,
    DeliveryProperties,
    Header,
    MessageProperties,
)
from qmesh.protocols.amqp010.wire.values import check_map, decode_map, encode_map


class PlainMessage(Protocol):
    body: bytes
    headers: dict[str, Any]
    persistent: bool
    priority: int | None
    timestamp: datetime | None
    content_type: str | None
    content_encoding: str | None
    message_id: str | None
    correlation_id: str | None
    reply_to: str | None
    type: str | None
    user_id: str | None
    app_id: str | None


def header_of(message: PlainMessage, exchange: str, routing_key: str, ttl_ms: int | None) -> Header:
    uuid, headers = put_id_and_type(message.headers, message.message_id, message.type)
    delivery = DeliveryProperties(
        priority=None if message.priority is None else min(max(message.priority, 0), PRIORITY_MAX),
        delivery_mode=PERSISTENT if message.persistent else TRANSIENT,
        ttl=None if ttl_ms is None else max(ttl_ms, 1),  # Qpid takes 0 for none
        timestamp=timestamp_of(message.timestamp),
        exchange=exchange,
        routing_key=routing_key,
    )
    properties = MessageProperties(
        content_length=len(message.body),
        message_id=uuid,
        correlation_id=_bytes(message.correlation_id),
        reply_to=reply_to_of(message.reply_to),
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        user_id=_bytes(message.user_id),
        app_id=_bytes(message.app_id),
        application_headers=encode_map(headers) if headers else None,
    )
    check_map(properties.application_headers or b"")
    return Header(delivery, properties)


def fields_of(header: Header, errors: str) -> dict[str, Any]:
    """Those of a `PlainMessage` but its body. `errors` says what becomes of bytes that aren't UTF-8."""

    def text(value: str | bytes | None) -> str | None:
        data = _bytes(value) if isinstance(value, str) else value
        return None if data is None else data.decode(errors=errors)

    delivery, properties = header.delivery, header.message
    headers = decode_map(properties.application_headers or b"")
    message_id, kind = take_id_and_type(headers, properties.message_id)
    return {
        "headers": headers,
        "persistent": delivery.delivery_mode == PERSISTENT,
        "priority": delivery.priority,
        "timestamp": moment_of(delivery.timestamp),
        "content_type": text(properties.content_type),
        "content_encoding": text(properties.content_encoding),
        "message_id": message_id,
        "correlation_id": text(properties.correlation_id),
        "reply_to": text(address_of(properties.reply_to)),
        "type": kind,
        "user_id": text(properties.user_id),
        "app_id": text(properties.app_id),
    }


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode(errors="surrogateescape")
