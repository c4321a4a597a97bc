"""The versions of AMQP, the protocol headers that ask for them, and what to tell a client that asks for another."""

from collections.abc import Collection

HEADER_BYTES = 8

HEADERS = {
    "1.0": (b"AMQP\x03\x01\x00\x00", b"AMQP\x00\x01\x00\x00"),  # with SASL, and without
    "0-10": (b"AMQP\x01\x01\x00\x0a",),
    "0-9-1": (b"AMQP\x00\x00\x09\x01",),
    "0-9": (b"AMQP\x01\x01\x00\x09",),
    "0-8": (b"AMQP\x01\x01\x08\x00", b"AMQP\x01\x01\x09\x01"),  # RabbitMQ takes the second for 0-8 too
}
"""Best version first. The first header of each is the one to send."""

VERSIONS = tuple(HEADERS)
VERSION_BY_HEADER = {header: version for version, headers in HEADERS.items() for header in headers}


def counter_offer(header: bytes, offered: Collection[str]) -> bytes:
    """The answer to a header that isn't served: the best version that its sender can step down to, or else the best."""
    asked = VERSIONS.index(VERSION_BY_HEADER.get(header, VERSIONS[0]))
    older, newer = VERSIONS[asked:], VERSIONS[:asked]
    # A client of 0-x is likelier to know another 0-x than 1.0, which is a different protocol.
    preference = [*older, *sorted(newer, key="1.0".__eq__)]
    return HEADERS[next(version for version in preference if version in offered)][0]
