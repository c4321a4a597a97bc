"""Between stored AMQP 0-10 payloads and the core's neutral form."""

import re
from typing import Any
from uuid import UUID

from zope.interface import implementer

from qmesh.broker import NO_TTL, Amendment, IAmendingCodec, Message, NeutralMessage, UnconvertibleError
from qmesh.protocols.amqp.timestamps import moment_of, timestamp_of
from qmesh.protocols.amqp010.server.payloads import build_message, split
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.properties import (
    PERSISTENT,
    PRIORITY_MAX,
    TRANSIENT,
    DeliveryProperties,
    Header,
    MessageProperties,
    ReplyTo,
    decode_header,
)
from qmesh.protocols.amqp010.wire.values import amend_map, check_map, decode_map, encode_map

TYPE_HEADER = "x-jms-type"  # where Qpid keeps it
MESSAGE_ID_HEADER = "x-message-id"  # for an id that isn't a UUID

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EXCHANGE_ADDRESS = re.compile(r"/exchange/([^/]+)/(.*)", re.DOTALL)
_UNFIT = (ProtocolError, OverflowError, ValueError)


@implementer(IAmendingCodec)
class Amqp010Codec:
    def decode(self, message: Message) -> NeutralMessage:
        data, body = split(message.payload)
        header = decode_header(data)
        delivery, properties = header.delivery, header.message
        headers = neutral_value(decode_map(properties.application_headers or b""))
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
            message_id=str(properties.message_id) if properties.message_id else _take_text(headers, MESSAGE_ID_HEADER),
            correlation_id=_text(properties.correlation_id),
            reply_to=_text(_address_of(properties.reply_to)),
            type=_take_text(headers, TYPE_HEADER),
            user_id=_text(properties.user_id),
            app_id=_text(properties.app_id),
        )

    def encode(self, neutral: NeutralMessage) -> Message:
        uuid = UUID(neutral.message_id) if _UUID.fullmatch(neutral.message_id or "") else None
        extras = {TYPE_HEADER: neutral.type, MESSAGE_ID_HEADER: None if uuid else neutral.message_id}
        headers = neutral.headers | {name: text for name, text in extras.items() if text is not None}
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
                reply_to=_reply_to(neutral.reply_to),
                content_type=neutral.content_type,
                content_encoding=neutral.content_encoding,
                user_id=_bytes(neutral.user_id),
                app_id=_bytes(neutral.app_id),
                application_headers=encode_map(headers) if headers else None,
            )
            check_map(properties.application_headers or b"")
            return build_message(Header(delivery, properties), neutral.body)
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
            return build_message(header, body)
        except _UNFIT as error:
            raise UnconvertibleError(f"AMQP 0-10 can't carry this message's history: {error}") from error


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


def _take_text(headers: dict[str, Any], name: str) -> str | None:
    return headers.pop(name) if isinstance(headers.get(name), str) else None


def _address_of(reply_to: ReplyTo | None) -> str | None:
    if reply_to is None:
        return None
    return f"/exchange/{reply_to.exchange}/{reply_to.routing_key}" if reply_to.exchange else reply_to.routing_key


def _reply_to(address: str | None) -> ReplyTo | None:
    if address is None:
        return None
    match = _EXCHANGE_ADDRESS.fullmatch(address)
    return ReplyTo(*match.groups()) if match else ReplyTo("", address)
