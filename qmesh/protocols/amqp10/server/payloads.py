"""How an AMQP 1.0 message is stored: where it was sent, which dead letters and other protocols need, then itself.

size of the next two (2) | exchange size (2) | exchange | routing key | sections
"""

import struct

from qmesh.protocols.formats import AMQP_1_0

FORMAT = AMQP_1_0.id
DEFAULT_PRIORITY = 4

_SIZES = struct.Struct(">HH")


def route_prefix(exchange: str, routing_key: str) -> bytes:
    name, key = exchange.encode(), routing_key.encode()
    return _SIZES.pack(len(name) + len(key), len(name)) + name + key


def route_of(payload: bytes) -> tuple[str, str]:
    route_size, exchange_size = _SIZES.unpack_from(payload)
    route = payload[_SIZES.size : _SIZES.size + route_size]
    return route[:exchange_size].decode(), route[exchange_size:].decode()


def view_of_sections(payload: bytes) -> memoryview:
    """`sections_of`, with no copy."""
    return memoryview(payload)[4 + (payload[0] << 8 | payload[1]) :]


def sections_of(payload: bytes) -> bytes:
    return payload[4 + (payload[0] << 8 | payload[1]) :]
