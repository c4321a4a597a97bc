"""STOMP leaves the meaning of a destination to the broker. These are RabbitMQ's."""

import enum
import re
from typing import NamedTuple
from urllib.parse import unquote

from qmesh.protocols.stomp.wire.frames import FrameError, quoted

TOPIC_EXCHANGE = "amq.topic"
NAME_BYTES_MAX = 255
TEMP_QUEUE = "/temp-queue/"


class Kind(enum.Enum):
    """Each value is the start of such a destination."""

    QUEUE = "/queue/"
    AMQ_QUEUE = "/amq/queue/"
    REPLY_QUEUE = "/reply-queue/"
    TOPIC = "/topic/"
    EXCHANGE = "/exchange/"


_PREFIXES = tuple(kind.value for kind in Kind)
_percent_encode = re.compile(r"[^ -\x7f]+|[%/]").sub


class Destination(NamedTuple):
    kind: Kind
    exchange: str
    """Empty for a queue."""
    key: str
    """A routing key, the pattern of a binding, or a queue's name."""


def parse_destination(text: str) -> Destination:
    """A name with no slash is a queue's."""
    if text and "/" not in text:
        return Destination(Kind.QUEUE, "", _decoded(text))
    match text.split("/", 4):
        case ["", "queue", name] if name:
            return Destination(Kind.QUEUE, "", _decoded(name))
        case ["", "amq", "queue", name] if name:
            return Destination(Kind.AMQ_QUEUE, "", _decoded(name))
        case ["", "reply-queue", name, *_] if name:
            return Destination(Kind.REPLY_QUEUE, "", checked_name(text.removeprefix(Kind.REPLY_QUEUE.value)))
        case ["", "topic", key] if key:
            return Destination(Kind.TOPIC, TOPIC_EXCHANGE, _decoded(key))
        case ["", "exchange", name] if name:
            return Destination(Kind.EXCHANGE, _decoded(name), "")
        case ["", "exchange", name, key] if name:
            return Destination(Kind.EXCHANGE, _decoded(name), _decoded(key))
        case ["", "temp-queue", *_]:
            raise FrameError(f"{quoted(text)} is not a destination: name a {TEMP_QUEUE} only in reply-to")
    raise FrameError(
        f"{quoted(text)} is not a destination: use /queue/NAME, /amq/queue/NAME, /topic/KEY or /exchange/NAME/KEY, "
        "and write a slash inside a name as %2F"
    )


def format_destination(exchange: str, key: str) -> str:
    """The destination of a SEND that would publish to this exchange with this routing key."""
    if not exchange:
        return "/queue/" + _encoded(key)
    if exchange == TOPIC_EXCHANGE and key:
        return "/topic/" + _encoded(key)
    return f"/exchange/{_encoded(exchange)}/{_encoded(key)}" if key else f"/exchange/{_encoded(exchange)}"


def format_reply_to(reply_to: str) -> str:
    """A STOMP client's `reply-to` is a destination already, and any other's is a queue's name."""
    return reply_to if reply_to.startswith(_PREFIXES) else Kind.REPLY_QUEUE.value + reply_to


def checked_name(name: str) -> str:
    """Also for the ids of subscriptions and transactions, which are kept for as long as a client likes."""
    if len(name.encode()) > NAME_BYTES_MAX:
        raise FrameError(f"a name or an id may take {NAME_BYTES_MAX} bytes: shorten {quoted(name)}")
    return name


def _decoded(segment: str) -> str:
    try:
        return checked_name(unquote(segment, errors="strict"))
    except UnicodeDecodeError:
        raise FrameError(f"the escapes in {quoted(segment)} are not UTF-8: write a percent sign as %25") from None


def _encoded(name: str) -> str:
    return _percent_encode(lambda run: "%" + run[0].encode(errors="surrogateescape").hex("%").upper(), name)
