"""Errors for requests and messages that can't be encoded."""

import contextlib
from collections.abc import Iterator

from qmesh.client.amqp.message import Complete, Publication
from qmesh.client.errors import ConfigurationError, InvalidMessageError
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp09.wire.errors import AmqpError

_ENCODING_ERRORS = (ValueError, TypeError, AttributeError, OverflowError, RecursionError, AmqpError, ProtocolError)


def check_size(data: bytes, bytes_max: int) -> bytes:
    """Refuse an oversized header or method here, since the broker would close the whole connection over it."""
    if len(data) > bytes_max:
        raise ValueError(f"the fields take {len(data)} bytes, and must fit in {bytes_max}")
    return data


@contextlib.contextmanager
def encoding(version: str) -> Iterator[None]:
    """Turn an encoder's error into a `ConfigurationError`."""
    try:
        yield
    except _ENCODING_ERRORS as error:
        raise ConfigurationError(f"the request can't be sent in AMQP {version}: {error}") from None


@contextlib.contextmanager
def encoding_message(version: str, publication: Publication, complete: Complete) -> Iterator[None]:
    """Fails a message that the wire can't carry, and lets the rest of its batch go on."""
    try:
        yield
    except _ENCODING_ERRORS as error:
        complete(publication, InvalidMessageError(f"a property or header can't be sent in AMQP {version}: {error}"))
