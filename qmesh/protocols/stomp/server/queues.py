"""The queues behind destinations, and the headers that say how to declare them. The defaults are RabbitMQ's."""

import base64
import hashlib
import secrets
from typing import Any
from weakref import WeakSet

import attrs

from qmesh.plugin import Session
from qmesh.protocols.stomp.wire.destinations import Destination, Kind, checked_name
from qmesh.protocols.stomp.wire.frames import Frame

_TEXT_ARGUMENTS = ("x-dead-letter-exchange", "x-dead-letter-routing-key", "x-max-age", "x-overflow", "x-queue-type")
_NUMBER_ARGUMENTS = (
    "x-expires",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-message-ttl",
    "x-stream-filter-size-bytes",
    "x-stream-max-segment-size-bytes",
)
_QUEUE_HEADERS = frozenset(("durable", "auto-delete", "exclusive", *_TEXT_ARGUMENTS, *_NUMBER_ARGUMENTS))


@attrs.frozen
class QueueDeclaration:
    name: str
    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False
    arguments: dict[str, Any] = attrs.Factory(dict)

    def declare(self, session: Session) -> None:
        session.declare_queue(**attrs.asdict(self, recurse=False))


class SharedQueues:
    """Declares the queues of one connection's `/queue` destinations."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._declared: WeakSet[object] = WeakSet()

    def ensure(self, name: str, declaration: QueueDeclaration | None) -> None:
        """Make the queue if it is missing. One that exists is compared with the first `declaration` that names it."""
        queues = self._session.host.queues
        if name not in queues or (declaration is not None and queues[name] not in self._declared):
            (declaration or QueueDeclaration(name)).declare(self._session)
            self._declared.add(queues[name])


def shared_queue(name: str, frame: Frame) -> QueueDeclaration | None:
    """What a frame asks of a `/queue` destination. None if it has no such header, and so takes the queue as it is."""
    if _QUEUE_HEADERS.isdisjoint(frame.headers):
        return None
    durable = frame.boolean("durable", True)
    exclusive, auto_delete = frame.boolean("exclusive", not durable), frame.boolean("auto-delete", not durable)
    return QueueDeclaration(name, durable, exclusive, auto_delete, _arguments(frame))


def subscription_queue(destination: Destination, frame: Frame) -> QueueDeclaration:
    """The queue that a SUBSCRIBE to a `/topic` or an `/exchange` binds."""
    name = checked_name(frame.headers.get("x-queue-name", "")) or _generated_name(destination, frame)
    exclusive = frame.boolean("exclusive", destination.kind is Kind.EXCHANGE)
    return QueueDeclaration(name, is_durable(frame), exclusive, frame.boolean("auto-delete", True), _arguments(frame))


def is_durable(frame: Frame) -> bool:
    """Of a SUBSCRIBE or an UNSUBSCRIBE. `persistent` is the header's older name."""
    return frame.boolean("durable") or frame.boolean("persistent")


def _generated_name(destination: Destination, frame: Frame) -> str:
    if is_durable(frame):
        topic = destination.key if destination.kind is Kind.TOPIC else f"{destination.exchange}/{destination.key}"
        token = _rabbitmq_hash(topic, frame.required("id"))
    else:
        token = secrets.token_urlsafe(16)
    return f"stomp-subscription-{token}"


def _rabbitmq_hash(topic: str, subscription_id: str) -> str:
    """The same as RabbitMQ's, so that a subscriber finds its queue among definitions that were imported from there.

    That is the MD5 of the two strings as a tuple in Erlang's external term format.
    """
    strings = [b"k" + len(each).to_bytes(2) + each for each in (topic.encode(), subscription_id.encode())]
    digest = hashlib.md5(b"".join((b"\x83h\x02", *strings)), usedforsecurity=False).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def _arguments(frame: Frame) -> dict[str, Any]:
    texts = {name: checked_name(frame.headers[name].strip()) for name in _TEXT_ARGUMENTS if name in frame.headers}
    return texts | {name: frame.integer(name) for name in _NUMBER_ARGUMENTS if name in frame.headers}
