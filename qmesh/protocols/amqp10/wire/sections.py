"""A message is a run of sections (3.2), each a described value. They are found without being decoded."""

from typing import Any, TypeVar

from qmesh.protocols.amqp10.wire.composites import (
    Binary,
    Boolean,
    Composite,
    MessageId,
    Name,
    Text,
    Timestamp,
    UByte,
    UInt,
    compose,
    described_as,
)
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition, malformed
from qmesh.protocols.amqp10.wire.values import BINARIES, LISTS, MAPS, NULL, Described, Reader, body_span, encode

HEADER, DELIVERY_ANNOTATIONS, ANNOTATIONS, PROPERTIES, APPLICATION_PROPERTIES, DATA, SEQUENCE, VALUE, FOOTER = range(
    0x70, 0x79
)
BODY_SECTIONS_MAX = 65_536

_KINDS = {
    HEADER: ("header:list", LISTS),
    DELIVERY_ANNOTATIONS: ("delivery-annotations:map", MAPS + NULL),
    ANNOTATIONS: ("message-annotations:map", MAPS + NULL),
    PROPERTIES: ("properties:list", LISTS),
    APPLICATION_PROPERTIES: ("application-properties:map", MAPS + NULL),
    DATA: ("data:binary", BINARIES),
    SEQUENCE: ("amqp-sequence:list", LISTS),
    VALUE: ("amqp-value:*", bytes([0, *range(0x40, 0x100)])),
    FOOTER: ("footer:map", MAPS + NULL),
}
_KIND_BY_DESCRIPTOR = {key: kind for kind, (name, _) in _KINDS.items() for key in (kind, f"amqp:{name}")}
_USUAL_STARTS = {
    bytes((0, 0x53, kind, code)): (kind, code) for kind, (_, codes) in _KINDS.items() for code in codes if code
}
_USER_ID, _ABSOLUTE_EXPIRY_TIME = 1, 8

Span = tuple[int, int, int, int, int]
"""A section's kind, and where it, its value and that value's content start, and where they all end."""


@described_as("header", HEADER)
class Header(Composite):
    durable: Boolean = False
    priority: UByte | None = None
    ttl: UInt | None = None
    first_acquirer: Boolean = False
    delivery_count: UInt = 0


@described_as("properties", PROPERTIES)
class Properties(Composite):
    message_id: MessageId | None = None
    user_id: Binary | None = None
    to: Text | None = None
    subject: Text | None = None
    reply_to: Text | None = None
    correlation_id: MessageId | None = None
    content_type: Name | None = None
    content_encoding: Name | None = None
    absolute_expiry_time: Timestamp | None = None
    creation_time: Timestamp | None = None
    group_id: Text | None = None
    group_sequence: UInt | None = None
    reply_to_group_id: Text | None = None


_Section = TypeVar("_Section", Header, Properties)


def find_sections(message: bytes) -> list[Span]:
    """Check the kinds, order and sizes of a message's sections. This runs for each transfer."""
    spans: list[Span] = []
    at = previous = 0
    size = len(message)
    while at < size:
        if usual := _USUAL_STARTS.get(message[at : at + 4]):
            kind, code = usual
            value_at = at + 3
            content_at, end = body_span(message, code, at + 4)
        else:
            kind, value_at, content_at, end = _find_unusual(message, at)
        if kind < DATA:
            is_in_order = kind > previous
        elif previous < DATA:
            is_in_order = True
        elif len(spans) >= BODY_SECTIONS_MAX:
            raise AmqpError(Condition.RESOURCE_LIMIT_EXCEEDED, f"a message may have {BODY_SECTIONS_MAX} sections")
        else:
            is_in_order = previous < kind == FOOTER or previous == kind < VALUE
        if not is_in_order:
            raise malformed(f"a message's {_name(kind)} can't follow its {_name(previous)}")
        spans.append((kind, at, value_at, content_at, end))
        at, previous = end, kind
    if at > size or not spans:
        raise malformed("a message is cut short")
    return spans


def _find_unusual(message: bytes, at: int) -> tuple[int, int, int, int]:
    """A section with a long descriptor, or whose value is itself described."""
    reader = Reader(message, at + 1, min(len(message), at + 256))
    descriptor = None if message[at] else reader.value()
    kind = _KIND_BY_DESCRIPTOR.get(descriptor) if isinstance(descriptor, int | str) else None
    value_at = reader.at
    if kind is None or value_at == len(message) or message[value_at] not in _KINDS[kind][1]:
        raise malformed("a message must be made of the standard sections")
    while message.startswith(b"\0", reader.at):
        reader.at += 1
        reader.value()
    return kind, value_at, *body_span(message, int.from_bytes(message[reader.at : reader.at + 1]), reader.at + 1)


def _name(kind: int) -> str:
    return _KINDS[kind][0].partition(":")[0]


def has_user_or_expiry(message: bytes, value_at: int, end: int) -> bool:
    """Whether a properties section holds what a broker must act on. Much cheaper than decoding it."""
    at = value_at + (9 if message[value_at] == 0xD0 else 3)
    for index in range(_ABSOLUTE_EXPIRY_TIME + 1):
        if at >= end:
            break
        code = message[at]
        if code == 0x40:
            at += 1
        elif index in (_USER_ID, _ABSOLUTE_EXPIRY_TIME) or not code:
            return True
        else:
            at = body_span(message, code, at + 1)[1]
    return False


def encode_section(kind: int, value: Any) -> bytes:
    return encode(Described(kind, value))


class Sections:
    """Reads and replaces single sections of a message. The others keep their bytes."""

    def __init__(self, message: bytes) -> None:
        self.message = message
        spans = find_sections(message)
        self.body = [span for span in spans if DATA <= span[0] <= VALUE]
        self._spans = {span[0]: span for span in reversed(spans)}

    def encoded_value(self, kind: int) -> bytes:
        if kind not in self._spans:
            return NULL
        _, _, value_at, _, end = self._spans[kind]
        return self.message[value_at:end]

    def map(self, kind: int) -> dict[Any, Any]:
        return Reader(self.encoded_value(kind)).value() or {}

    def fields(self, kind: type[_Section]) -> _Section:
        section: _Section = compose(Described(kind.CODE, Reader(self.encoded_value(kind.CODE)).value() or []))
        return section

    def replacing(self, kind: int, section: bytes) -> bytes:
        """The message with `section` in the place of that kind, which must be one that comes before the body."""
        size = len(self.message)
        start = min((span[1] for each, span in self._spans.items() if each >= kind), default=size)
        end = self._spans[kind][4] if kind in self._spans else start
        return b"".join((self.message[:start], section, self.message[end:]))
