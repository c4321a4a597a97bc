"""AMQP 1.0 has no exchanges, so addresses name them by convention. These are RabbitMQ 3's and RabbitMQ 4's."""

import functools
from urllib.parse import unquote

import attrs

from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition

NAME_BYTES_MAX = 255  # so that clients of every version can use the same names


@attrs.frozen
class Address:
    exchange: str
    key: str | None
    """On the default exchange it names a queue. If None, each message's subject is the key."""
    declares: bool = False
    """Whether attaching makes the queue if it is missing."""

    @property
    def queue_name(self) -> str | None:
        return None if self.exchange else self.key


def parse_address(text: str) -> Address:
    if len(text) > 8 * NAME_BYTES_MAX:
        raise AmqpError(Condition.INVALID_FIELD, f"an address of {len(text)} characters is too long")
    return _parse(text)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Address:
    match text.split("/"):
        case [first, *_] if first:
            return Address("", checked_name(text), declares=True)
        case ["", "queue", name] if name:
            return Address("", _segment(name), declares=True)
        case ["", "queues", name] | ["", "amq", "queue", name] if name:
            return Address("", _segment(name))
        case ["", "queue"]:
            return Address("", None)
        case ["", "exchange" | "exchanges", exchange, key]:
            return Address(_segment(exchange), _segment(key))
        case ["", "exchange", exchange]:
            return Address(_segment(exchange), None)
        case ["", "exchanges", exchange] if exchange:
            return Address(_segment(exchange), "")
        case ["", "topic", key]:
            return Address("amq.topic", _segment(key))
    raise AmqpError(
        Condition.INVALID_FIELD,
        f"{text[:100]!r} is no address: use a queue's name, /queues/NAME or /exchanges/NAME/KEY, "
        "with %2F for a slash in a name",
    )


def _segment(text: str) -> str:
    return checked_name(unquote(text))


def checked_name(name: str) -> str:
    if len(name.encode()) > NAME_BYTES_MAX:
        raise AmqpError(Condition.INVALID_FIELD, f"{name[:40]!r}... is over {NAME_BYTES_MAX} bytes: use a shorter name")
    return name
