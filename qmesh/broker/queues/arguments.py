"""A queue's definition, and its `x-` arguments with RabbitMQ's names and meanings."""

from collections.abc import Mapping
from typing import Any

import attrs

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.messages.message import NO_TTL, Message

TTL_MS_MAX = 315_360_000_000  # ten years, as in RabbitMQ
_NEVER_MS = 2**63

# These change nothing that a client can see on a single broker whose queues all live on disk.
_HINTS = {
    "x-queue-mode": ("default", "lazy"),
    "x-queue-version": (1, 2),
}
_UNBUILT = (
    "x-consumer-timeout",
    "x-max-age",
    "x-message-deduplication",
    "x-stream-filter-size-bytes",
    "x-stream-max-segment-size-bytes",
)


@attrs.frozen(kw_only=True)
class QueueDefinition:
    name: str
    durable: bool = True
    auto_delete: bool = False
    owner: object = None
    """Whoever has it to themselves, if it is exclusive."""
    table: Mapping[str, Any] = attrs.Factory(dict)
    """Its arguments as they were declared."""

    @property
    def survives_restart(self) -> bool:
        return self.durable and self.owner is None


@attrs.frozen(kw_only=True)
class QueueArguments:
    """Each field is the argument of the same name, with `x-` before it and hyphens in it."""

    queue_type: str = "classic"
    message_ttl: int | None = None
    expires: int | None = None
    max_length: int | None = None
    max_length_bytes: int | None = None
    overflow: str | None = None
    dead_letter_exchange: str | None = None
    dead_letter_routing_key: str | None = None
    dead_letter_strategy: str | None = None
    delivery_limit: int | None = None
    max_priority: int | None = None
    single_active_consumer: bool | None = None
    queue_mode: str | None = None

    @classmethod
    def parse(cls, table: Mapping[str, Any], subject: str) -> "QueueArguments":
        def refuse(name: str, expected: str) -> PreconditionFailedError:
            return PreconditionFailedError(f"invalid arg '{name}' for {subject}: expected {expected}")

        def number(name: str, least: int, most: int = 2**63) -> int | None:
            value = table.get(name)
            if name in table and not (type(value) is int and least <= value <= most):
                raise refuse(name, f"a whole number from {least}" + (f" to {most}" if most < 2**63 else " up"))
            return value

        def text(name: str) -> str | None:
            value = table.get(name)
            if name in table and not (isinstance(value, str) and len(value.encode()) <= 255):
                raise refuse(name, "a string of at most 255 bytes")
            return value

        def choice(name: str, *choices: object) -> Any:
            if name in table and not any(table[name] == each and type(table[name]) is type(each) for each in choices):
                raise refuse(name, " or ".join(map(repr, choices)))
            return table.get(name)

        for name in _UNBUILT:
            if name in table:
                raise PreconditionFailedError(f"invalid arg '{name}' for {subject}: qmesh does not implement it")
        hints = {name: choice(name, *choices) for name, choices in _HINTS.items()}
        if "x-dead-letter-routing-key" in table and "x-dead-letter-exchange" not in table:
            raise refuse("x-dead-letter-routing-key", "'x-dead-letter-exchange' beside it")
        return cls(
            queue_type=choice("x-queue-type", "classic", "quorum") or "classic",
            message_ttl=number("x-message-ttl", 0, TTL_MS_MAX),
            expires=number("x-expires", 1, TTL_MS_MAX),
            max_length=number("x-max-length", 0),
            max_length_bytes=number("x-max-length-bytes", 0),
            overflow=choice("x-overflow", "drop-head", "reject-publish", "reject-publish-dlx"),
            dead_letter_exchange=text("x-dead-letter-exchange"),
            dead_letter_routing_key=text("x-dead-letter-routing-key"),
            dead_letter_strategy=choice("x-dead-letter-strategy", "at-most-once", "at-least-once"),
            delivery_limit=_unlimited_if_negative(number("x-delivery-limit", -1)),
            max_priority=number("x-max-priority", 0, 255),
            single_active_consumer=choice("x-single-active-consumer", True, False),
            queue_mode=hints["x-queue-mode"],
        )

    @property
    def drops_head(self) -> bool:
        """Whether the queue has a length limit that it keeps by dropping its oldest messages."""
        return self.overflow in (None, "drop-head") and not (self.max_length is None and self.max_length_bytes is None)

    def deadline_ms(self, message: Message) -> int:
        """When a message expires in the queue, by the wall clock."""
        ttl_ms = self.message_ttl
        if message.ttl_ms != NO_TTL and (ttl_ms is None or message.ttl_ms < ttl_ms):
            ttl_ms = message.ttl_ms
        return _NEVER_MS if ttl_ms is None else message.time_ms + ttl_ms

    def differences(self, other: "QueueArguments") -> list[tuple[str, object, object]]:
        theirs = attrs.asdict(other)
        return [
            ("x-" + name.replace("_", "-"), value, theirs[name])
            for name, value in attrs.asdict(self).items()
            if value != theirs[name]
        ]


def _unlimited_if_negative(limit: int | None) -> int | None:
    return None if limit == -1 else limit
