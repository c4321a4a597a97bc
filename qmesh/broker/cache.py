"""Keeps the messages held in memory within one budget. Whatever is shed can be read back from the log."""

from collections.abc import Callable, Iterable
from itertools import islice
from operator import attrgetter
from typing import Protocol

from qmesh.broker.message import Message

OVERHEAD_BYTES = 250  # the objects around a payload
_READ_BYTES_MAX = 4 << 20
_IDLE_WEIGHINGS = 128


class Holder(Protocol):
    busy: bool
    """Set when consumers take from it, and cleared by the cache."""

    def weigh(self) -> int: ...

    def shed(self) -> None: ...


def weight(messages: Iterable[Message]) -> int:
    return sum([len(message.payload) + OVERHEAD_BYTES for message in messages])


class Cache:
    """Counting bytes in and out would cost on every message, so it weighs its holders each time enough has come in.

    Those that have taken nothing in can't have grown, so thousands of idle queues are weighed only a few at a time.
    """

    def __init__(self, budget_bytes: int, execute: Callable[[Callable[[], None]], None]) -> None:
        self._budget_bytes = budget_bytes
        self._execute = execute
        self._allowance_bytes = budget_bytes // 4
        self._sweep_due = False
        self.holders: dict[Holder, None] = {}
        """Add yourself whenever you take something in."""
        self._weights: dict[Holder, int] = {}  # the longest unweighed first
        self._holders_before = 0

    @property
    def read_bytes(self) -> int:
        """How much one holder should read ahead."""
        return min(self._budget_bytes // (4 * max(len(self.holders), self._holders_before) + 4), _READ_BYTES_MAX) + 1

    def charge(self, size: int) -> None:
        self._allowance_bytes -= size
        if self._allowance_bytes < 0 and not self._sweep_due:
            self._sweep_due = True
            # Two turns away, so that consumers who are waiting for what has just come get it from memory.
            self._execute(lambda: self._execute(self._sweep))

    def forget(self, holder: Holder) -> None:
        self.holders.pop(holder, None)
        self._weights.pop(holder, None)

    def _sweep(self) -> None:
        self._sweep_due = False
        self._allowance_bytes = self._budget_bytes // 4
        weights = self._weights
        self._holders_before = len(self.holders)
        due, self.holders = self.holders | dict.fromkeys(islice(weights, _IDLE_WEIGHINGS)), {}
        for holder in due:
            weights.pop(holder, None)
            if size := holder.weigh():
                weights[holder] = size
        if (excess_bytes := sum(weights.values()) - self._budget_bytes * 3 // 4) > 0:
            self._shed(excess_bytes)
        for holder in due:
            holder.busy = False

    def _shed(self, excess_bytes: int) -> None:
        """The idle go first, and of those the heaviest."""
        weights = self._weights
        for holder in sorted(sorted(weights, key=weights.__getitem__, reverse=True), key=attrgetter("busy")):
            excess_bytes -= weights.pop(holder, 0)
            holder.shed()
            if excess_bytes <= 0:
                break
