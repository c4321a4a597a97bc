"""RabbitMQ's `x-consistent-hash` exchange, which deals messages among its bindings and keeps each key with one.

A key falls in one of a fixed number of slots, and a slot goes to the destination that draws the best lot for it
(rendezvous hashing). The lots depend only on names and weights, so a restart moves no key, and a binding that comes or
goes moves only the keys that it gains or loses.
"""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from math import log
from typing import Any

from zope.interface import implementer

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.routing.exchange import Binding, IMatcher, LazyMessage

_SLOTS = 1 << 14
_PROPERTIES = ("correlation_id", "message_id", "timestamp")
_WEIGHT_DIGITS_MAX = 18


@implementer(IMatcher)
class ConsistentHashMatcher:
    ignores_cc = True

    def __init__(self, arguments: Mapping[str, Any], *_: object) -> None:
        self._header, self._property = arguments.get("hash-header"), arguments.get("hash-property")
        if self._header is not None and self._property is not None:
            raise PreconditionFailedError("hash-header and hash-property are mutually exclusive: give one")
        if not isinstance(self._header, str | None):
            raise PreconditionFailedError("invalid arg 'hash-header': expected the name of a header")
        if self._property not in (None, *_PROPERTIES):
            raise PreconditionFailedError(f"invalid arg 'hash-property': expected one of {', '.join(_PROPERTIES)}")
        self.cacheable = self._header is None and self._property is None
        self._lots: dict[Binding, tuple[bytes, int]] = {}  # its destination's name, and its weight
        self._winners: dict[int, Binding] = {}  # by slot, found on first use

    def add(self, binding: Binding) -> None:
        digits = binding.key.removeprefix("+")
        if not (digits.isascii() and digits.isdecimal() and len(digits) <= _WEIGHT_DIGITS_MAX and int(digits) > 0):
            raise PreconditionFailedError(f"the binding key is a weight here, not {binding.key!r}: give 1 or more")
        destination = binding.destination
        self._lots[binding] = _to_bytes(f"{destination.destination_type} {destination.name}"), int(digits)
        self._winners.clear()

    def remove(self, binding: Binding) -> None:
        del self._lots[binding]
        self._winners.clear()

    def match(self, routing_key: str, message: LazyMessage) -> Iterable[Binding]:
        if not self._lots:
            return ()
        slot = _hash(_to_bytes(self._key(routing_key, message))) % _SLOTS
        if slot not in self._winners:
            salt = slot.to_bytes(2)
            self._winners[slot] = max(self._lots, key=lambda each: _score(salt, *self._lots[each]))
        return (self._winners[slot],)

    def _key(self, routing_key: str, message: LazyMessage) -> object:
        if self._header is not None:
            return message().headers.get(self._header)
        return routing_key if self._property is None else getattr(message(), self._property)


def _score(salt: bytes, name: bytes, weight: int) -> float:
    """The logarithm makes each destination's chance of the highest score proportional to its weight."""
    return log((_hash(salt + name) + 1) / 2**64) / weight


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def _to_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
