"""How a 0-10 message is stored.

    header size (4) | header | body

The header is the publisher's, except that it starts with delivery properties, and they name the exchange.
"""

import struct

from qmesh.broker import NO_TTL, Message
from qmesh.broker.access.rules import Access
from qmesh.broker.queues.arguments import TTL_MS_MAX
from qmesh.protocols.amqp010.wire.errors import ErrorCode, SessionError
from qmesh.protocols.amqp010.wire.fields import read_name
from qmesh.protocols.amqp010.wire.properties import (
    PERSISTENT,
    PRIORITY_MAX,
    TRANSIENT,
    Header,
    decode_header,
    encode_header,
)
from qmesh.protocols.amqp010.wire.values import check_map
from qmesh.protocols.formats import AMQP_0_10

FORMAT = AMQP_0_10.id

FLAGS_AT = 10  # the first flags of the delivery properties
DISCARD_UNROUTABLE, IMMEDIATE, REDELIVERED = 1, 2, 4
_PRIORITY, _MODE, _TTL = 8, 16, 32
_EXCHANGE, _ROUTING_KEY = 1, 2  # among their second flags
_REPLY_TO, _USER_ID = 8, 64  # among the first flags of the message properties

# By a struct's first flags: how many bytes its fixed fields take, and the widths of the sizes of the others.
_DELIVERY_BYTES = [
    sum(width for bit, width in enumerate((0, 0, 0, 1, 1, 8, 8, 8)) if low >> bit & 1) for low in range(256)
]
_MESSAGE_BYTES = (0, 8, 16, 24)
_MESSAGE_SIZES = [
    [(1 << bit, width) for bit, width in enumerate((2, 2, 1, 1, 2, 2), 2) if low >> bit & 1] for low in range(256)
]

_MODES = (None, TRANSIENT, PERSISTENT)

_struct_start = struct.Struct(">IHBB").unpack_from
_payload_start = struct.Struct(">IIHBB").pack


def build_message(header: Header, body: bytes) -> Message:
    data, delivery = encode_header(header), header.delivery
    ttl_ms = _ttl_ms(delivery.ttl)
    return Message(FORMAT, b"".join((len(data).to_bytes(4), data, body)), len(body), ttl_ms, delivery.priority or 0)


def _ttl_ms(ttl: int | None) -> int:
    return min(ttl, TTL_MS_MAX) if ttl else NO_TTL  # Qpid takes 0 for none


def split(payload: bytes) -> tuple[bytes, bytes]:
    """The header and the body."""
    body_at = 4 + int.from_bytes(payload[:4])
    return payload[4:body_at], payload[body_at:]


def split_large(payload: bytes, redelivered: bool) -> tuple[bytes, memoryview]:
    """`split`, with no copy of the body."""
    start = payload[: 4 + int.from_bytes(payload[:4])]
    return (as_redelivered(start) if redelivered else start)[4:], memoryview(payload)[len(start) :]


def as_redelivered(payload: bytes) -> bytes:
    return payload[:FLAGS_AT] + (payload[FLAGS_AT] | REDELIVERED).to_bytes() + payload[FLAGS_AT + 1 :]


class MessageValidator:
    """Checks the messages that one user sends to one exchange, and gives each with its routing key."""

    def __init__(self, exchange: str, access: Access) -> None:
        self._exchange = exchange
        self._exchange_field = len(exchange.encode()).to_bytes() + exchange.encode()
        self._access = access
        self._user = access.user.name.encode()

    def validate(self, data: bytes, body: bytes) -> tuple[str, Message]:
        """Checks a common header without decoding it. Any other, and any fault, goes to `_validate_decoded`."""
        try:
            size, code, low, high = _struct_start(data)
            end = size + 4
            exchange_at = 8 + _DELIVERY_BYTES[low]
            key_at = exchange_at + 1 + data[exchange_at] if high & _EXCHANGE else exchange_at
            is_plain = (
                code == 0x0401
                and high | _EXCHANGE == _EXCHANGE | _ROUTING_KEY
                and (not low & _PRIORITY or data[8] <= PRIORITY_MAX)
                and (not low & _MODE or TRANSIENT <= data[9 if low & _PRIORITY else 8] <= PERSISTENT)
                and key_at + 1 + data[key_at] == end
                and (end == len(data) or self._has_plain_message_properties(data, end))
            )
        except (IndexError, struct.error):
            is_plain = False
        if not is_plain:
            return self._validate_decoded(data, body)
        growth = len(self._exchange_field) - (key_at - exchange_at)
        start = _payload_start(len(data) + growth, size + growth, code, low, high | _EXCHANGE)
        payload = b"".join((start, data[8:exchange_at], self._exchange_field, data[key_at:], body))
        ttl_ms = NO_TTL
        if low & _TTL:
            ttl_at = 8 + _DELIVERY_BYTES[low & (_PRIORITY | _MODE)]
            ttl_ms = _ttl_ms(int.from_bytes(data[ttl_at : ttl_at + 8]))
        priority = data[8] if low & _PRIORITY else 0
        return read_name(data[key_at + 1 : end]), Message(FORMAT, payload, len(body), ttl_ms, priority)

    def _has_plain_message_properties(self, data: bytes, at: int) -> bool:
        size, code, low, high = _struct_start(data, at)
        if code != 0x0403 or at + 4 + size != len(data) or high > 1 or low & _REPLY_TO:
            return False
        at += 8 + _MESSAGE_BYTES[low & 3]
        for flag, width in _MESSAGE_SIZES[low]:
            start = at + width
            at = start + int.from_bytes(data[at:start])
            if flag == _USER_ID and data[start:at] != self._user:
                return False
        if not high:
            return at == len(data)
        if at + 4 + int.from_bytes(data[at : at + 4]) != len(data):
            return False
        check_map(data[at + 4 :])
        return True

    def _validate_decoded(self, data: bytes, body: bytes) -> tuple[str, Message]:
        header = decode_header(data)
        check_map(header.message.application_headers or b"")
        user_id = header.message.user_id
        if user_id:
            self._access.check_user_id(user_id.decode(errors="surrogateescape"))
        if (header.delivery.priority or 0) > PRIORITY_MAX or header.delivery.delivery_mode not in _MODES:
            raise SessionError(ErrorCode.ILLEGAL_ARGUMENT, "priority must be from 0 to 9, and delivery-mode 1 or 2")
        header.delivery.exchange = self._exchange
        return header.delivery.routing_key or "", build_message(header, body)
