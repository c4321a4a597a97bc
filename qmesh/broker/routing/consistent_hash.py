"""RabbitMQ's `x-consistent-hash` exchange, which deals messages among its bindings and keeps each key with one.

A key falls in one of a fixed number of slots. Each slot and each binding has a point on each of several rings, and a
slot goes to the binding that follows it most closely on any ring, with distances scaled by weight. The points depend
only on names, so a restart moves no key, and a binding that comes or goes moves only the keys that it gains or loses.
"""

import struct
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from hashlib import blake2b, shake_128
from math import inf, log1p
from operator import itemgetter
from typing import Any, NamedTuple

from zope.interface import implementer

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.routing.exchange import Binding, IMatcher, LazyMessage

_SLOT_BYTES = 2
_RINGS = 32  # with more, shares follow weights more closely, and each binding costs more
_RING_LENGTH = 2**32
_POINTS = struct.Struct(f"<{_RINGS}I")
_PROPERTIES = ("correlation_id", "message_id", "timestamp")
_WEIGHT_DIGITS_MAX = 18


class _Member(NamedTuple):
    name: bytes
    weight: int
    binding: Binding


class _Rings:
    """The points of bindings whose weights differ by less than a factor of two, so that a search ends early."""

    def __init__(self) -> None:
        self._rings: list[tuple[array[int], list[_Member]]] = [(array("I"), []) for _ in range(_RINGS)]

    def __len__(self) -> int:
        return len(self._rings[0][1])

    def add(self, member: _Member) -> None:
        for point, (points, members) in zip(_points(member.name), self._rings, strict=True):
            index = bisect_left(points, point)
            points.insert(index, point)
            members.insert(index, member)

    def remove(self, member: _Member) -> None:
        for point, (points, members) in zip(_points(member.name), self._rings, strict=True):
            index = members.index(member, bisect_left(points, point))
            del points[index], members[index]

    def closest(self, starts: Iterable[int]) -> tuple[float, bytes, Binding]:
        """The least scaled distance from a slot's points to a binding's, with that binding's name to break a tie."""
        count, winner = len(self), self._rings[0][1][0]
        least, weight_max = inf, 1 << winner.weight.bit_length()
        for start, (points, members) in zip(starts, self._rings, strict=True):
            first = bisect_left(points, start)
            for index in range(first - count, first):  # once around, since a negative index counts from the end
                # The logarithm makes each binding's chance of being the closest proportional to its weight.
                distance = -log1p(-((points[index] - start) % _RING_LENGTH) / _RING_LENGTH)
                if distance / weight_max > least:
                    break
                member = members[index]
                if (distance / member.weight, member.name) < (least, winner.name):
                    least, winner = distance / member.weight, member
        return least, winner.name, winner.binding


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
        self._rings: defaultdict[int, _Rings] = defaultdict(_Rings)  # by the bit length of the weights
        self._winners: dict[bytes, Binding] = {}  # by slot, found on first use

    def add(self, binding: Binding) -> None:
        member = _member(binding)
        self._rings[member.weight.bit_length()].add(member)
        self._winners.clear()

    def remove(self, binding: Binding) -> None:
        member = _member(binding)
        rings = self._rings[bits := member.weight.bit_length()]
        rings.remove(member)
        if not rings:
            del self._rings[bits]
        self._winners.clear()

    def match(self, routing_key: str, message: LazyMessage) -> Iterable[Binding]:
        if not self._rings:
            return ()
        slot = blake2b(_to_bytes(self._key(routing_key, message)), digest_size=_SLOT_BYTES).digest()
        if slot not in self._winners:
            starts = _points(slot)
            self._winners[slot] = min([each.closest(starts) for each in self._rings.values()], key=itemgetter(0, 1))[2]
        return (self._winners[slot],)

    def _key(self, routing_key: str, message: LazyMessage) -> object:
        if self._header is not None:
            return message().headers.get(self._header)
        return routing_key if self._property is None else getattr(message(), self._property)


def _member(binding: Binding) -> _Member:
    digits = binding.key.removeprefix("+")
    if not (digits.isascii() and digits.isdecimal() and len(digits) <= _WEIGHT_DIGITS_MAX and int(digits) > 0):
        raise PreconditionFailedError(f"the binding key is a weight here, not {binding.key!r}: give 1 or more")
    destination = binding.destination
    return _Member(_to_bytes(f"{destination.destination_type} {destination.name}"), int(digits), binding)


def _points(name: bytes) -> tuple[int, ...]:
    """One for each ring."""
    return _POINTS.unpack(shake_128(name).digest(_POINTS.size))


def _to_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
