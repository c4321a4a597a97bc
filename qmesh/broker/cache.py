"""Keeps the messages held in memory within one budget. Whatever is shed can be read back from the log."""

from collections.abc import Callable, Iterable
from typing import Protocol

from qmesh.broker.message import Message

OVERHEAD_BYTES = 250  # the objects around a payload
_READ_BYTES_MAX = 1 << 20


class Holder(Protocol):
    busy: bool
    """Set when consumers take from it, and cleared by each sweep."""

    def weigh(self) -> int: ...

    def shed(self) -> None: ...


def weight(messages: Iterable[Message]) -> int:
    return sum([len(message.payload) + OVERHEAD_BYTES for message in messages])


class Cache:
    """Counting bytes in and out would cost on every message, so it weighs its holders each time enough has come in."""

    def __init__(self, budget_bytes: int, execute: Callable[[Callable[[], None]], None]) -> None:
        self._budget_bytes = budget_bytes
        self._execute = execute
        self._allowance_bytes = budget_bytes // 4
        self._sweep_due = False
        self.holders: dict[Holder, None] = {}
        """Add yourself when you may hold something."""

    @property
    def read_bytes(self) -> int:
        """How much one holder should read ahead."""
        return min(self._budget_bytes // (4 * len(self.holders) + 4), _READ_BYTES_MAX) + 1

    def charge(self, size: int) -> None:
        self._allowance_bytes -= size
        if self._allowance_bytes < 0 and not self._sweep_due:
            self._sweep_due = True
            # Two turns away, so that consumers who are waiting for what has just come get it from memory.
            self._execute(lambda: self._execute(self._sweep))

    def _sweep(self) -> None:
        self._sweep_due = False
        self._allowance_bytes = self._budget_bytes // 4
        weights = {holder: size for holder in self.holders if (size := holder.weigh())}
        excess_bytes = sum(weights.values()) - self._budget_bytes * 3 // 4
        for holder in sorted(weights, key=lambda holder: (holder.busy, -weights[holder])):
            if excess_bytes > 0:
                holder.shed()
                excess_bytes -= weights.pop(holder)
            holder.busy = False
        self.holders = dict.fromkeys(weights)
