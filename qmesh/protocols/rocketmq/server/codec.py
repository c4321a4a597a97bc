"""RocketMQ messages to and from the core's neutral form. docs/conversion.md has the table."""

import contextlib
from datetime import UTC, datetime
from typing import Final

import msgspec
from zope.interface import implementer

from qmesh.broker import IKeyedCodec, Message, NeutralMessage, UnconvertibleError
from qmesh.protocols.rocketmq.server.payload import NEW_PROPERTIES_BYTES_MAX, properties_of, to_message, to_record
from qmesh.protocols.rocketmq.wire.compression import decompress
from qmesh.protocols.rocketmq.wire.errors import IllegalMessage, quoted
from qmesh.protocols.rocketmq.wire.properties import Property, find_property
from qmesh.protocols.rocketmq.wire.records import Record

_EXCHANGE_PREFIX: Final = "qmesh.topic."
_SHARED_FIELDS: Final = ("content_type", "content_encoding", "reply_to", "type", "app_id")
# A producer may set any property, so none is taken for an identity that the broker has checked, or for a limit.
_INCOMING_FIELDS: Final = ("user_id", "priority", "ttl_ms")


@implementer(IKeyedCodec)
class RocketMQCodec:
    def routing_key(self, message: Message) -> str:
        return find_property(properties_of(message), Property.TAGS) or ""

    def decode(self, message: Message) -> NeutralMessage:
        record = to_record(message)
        headers = record.properties
        headers.pop(Property.WAIT, None)
        try:
            body = decompress(record.body, record.sys_flag)
        except IllegalMessage as error:
            raise UnconvertibleError(str(error)) from None
        neutral = NeutralMessage(
            body=body,
            exchange=_EXCHANGE_PREFIX + record.topic,
            routing_key=headers.pop(Property.TAGS, ""),
            message_id=headers.pop(Property.UNIQUE_KEY, None),
            correlation_id=headers.pop(Property.CORRELATION_ID, None),
            headers=headers,
        )
        for name in _SHARED_FIELDS:
            setattr(neutral, name, headers.get(name))
        with contextlib.suppress(ValueError, OverflowError, OSError):  # A producer's clock can say anything.
            neutral.timestamp = datetime.fromtimestamp(record.born_time / 1000, UTC)
        return neutral

    def encode(self, neutral: NeutralMessage) -> Message:
        """It runs for each pull, so it makes up no id or time, which would differ between deliveries."""
        fields = {name: getattr(neutral, name) for name in _SHARED_FIELDS + _INCOMING_FIELDS} | {
            Property.UNIQUE_KEY: neutral.message_id,
            Property.CORRELATION_ID: neutral.correlation_id,
        }
        values = neutral.headers | {name: value for name, value in fields.items() if value is not None}
        values[Property.TAGS] = neutral.routing_key
        born_at = neutral.timestamp.timestamp() if neutral.timestamp else 0
        try:
            properties = {name: text for name, value in values.items() if (text := _as_text(name, value))}
            topic = neutral.exchange.removeprefix(_EXCHANGE_PREFIX)
            record = Record(topic, neutral.body, properties, born_time=round(born_at * 1000))
            return to_message(record, NEW_PROPERTIES_BYTES_MAX)
        except (IllegalMessage, UnicodeError) as error:
            raise UnconvertibleError(f"RocketMQ can't carry this message: {error}") from None


def _as_text(name: str, value: object) -> str | None:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise IllegalMessage(f"the header {quoted(name)} is binary, and properties are text") from None
    plain = msgspec.to_builtins(value)
    return plain if plain is None or isinstance(plain, str) else msgspec.json.encode(plain).decode()
