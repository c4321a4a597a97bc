"""Between a frame's headers and a message's properties, with the names that RabbitMQ gives them."""

import json
from datetime import UTC, datetime
from typing import Any

from qmesh.plugin import TTL_MS_MAX, NeutralMessage
from qmesh.protocols.stomp.wire.destinations import Destination, format_destination, format_reply_to
from qmesh.protocols.stomp.wire.frames import Frame, FrameError

TEXT_PROPERTIES = {
    "content-type": "content_type",
    "content-encoding": "content_encoding",
    "correlation-id": "correlation_id",
    "reply-to": "reply_to",
    "amqp-message-id": "message_id",
    "type": "type",
    "user-id": "user_id",
    "app-id": "app_id",
}
_OTHER_PROPERTIES = ("persistent", "priority", "expiration", "timestamp")
_FRAME_HEADERS = ("destination", "content-length", "receipt", "transaction")
_DELIVERY_HEADERS = ("subscription", "message-id", "ack", "redelivered")
_RESERVED = frozenset((*TEXT_PROPERTIES, *_OTHER_PROPERTIES, *_FRAME_HEADERS, *_DELIVERY_HEADERS))

_MILLISECONDS_FROM = 10**11  # 1973 in milliseconds, and the year 5138 in seconds
_TIMESTAMP_MAX = _MILLISECONDS_FROM * 1000 - 1


def message_of(frame: Frame, destination: Destination) -> NeutralMessage:
    """The message in a SEND frame."""
    headers = frame.headers
    if "message-id" in headers:
        raise FrameError("SEND may not have the header 'message-id', which the broker sets: use 'amqp-message-id'")
    texts: dict[str, Any] = {TEXT_PROPERTIES[name]: headers[name] for name in headers if name in TEXT_PROPERTIES}
    return NeutralMessage(
        body=frame.body,
        exchange=destination.exchange,
        routing_key=destination.key,
        headers={name: value for name, value in headers.items() if name not in _RESERVED},
        persistent=frame.boolean("persistent"),
        priority=frame.integer("priority", most=255),
        ttl_ms=frame.integer("expiration", most=TTL_MS_MAX),
        timestamp=_moment(frame.integer("timestamp", most=_TIMESTAMP_MAX)),
        **texts,
    )


def headers_of(message: NeutralMessage) -> dict[str, str]:
    """The headers of a MESSAGE frame that are the same for every subscription."""
    headers = {"destination": format_destination(message.exchange, message.routing_key)}
    for name, field in TEXT_PROPERTIES.items():
        if (text := getattr(message, field)) is not None:
            headers[name] = text
    if message.reply_to:
        headers["reply-to"] = format_reply_to(message.reply_to)
    if message.persistent:
        headers["persistent"] = "true"
    if message.priority is not None:
        headers["priority"] = str(message.priority)
    if message.ttl_ms is not None:
        headers["expiration"] = str(message.ttl_ms)
    if message.timestamp is not None:
        headers["timestamp"] = str(int(message.timestamp.timestamp()))
    for name, value in message.headers.items():
        if name and name not in _RESERVED and value is not None:  # or a publisher could forge `user-id` or `ack`
            headers[name] = value if type(value) is str else _as_text(value)
    headers["content-length"] = str(len(message.body))
    return headers


def _moment(timestamp: int | None) -> datetime | None:
    """RabbitMQ's clients count seconds, and JavaScript's and ActiveMQ's count milliseconds. The size tells which."""
    if timestamp is None:
        return None
    return datetime.fromtimestamp(timestamp // 1000 if timestamp >= _MILLISECONDS_FROM else timestamp, UTC)


def _as_text(value: object) -> str:
    match value:
        case bytes():
            return value.decode(errors="backslashreplace")
        case datetime():
            return value.isoformat()
        case bool() | list() | dict():
            return json.dumps(value, default=_as_text, ensure_ascii=False, separators=(",", ":"))
    return str(value)
