"""Keeps the messages held in memory within one budget. Whatever is shed can be read back from the log."""

from collections.abc import Callable, Iterable
from itertools import islice
from operator import attrgetter
from typing import Protocol

from qmesh.broker.message import Message

OVERHEAD_BYTES = 250  # the objects around a payload
_READ_BYTES_MAX = 4 << 20
_IDLE_WEIGHINGS = 128


class CacheUser(Protocol):
    busy: bool
    """Set when consumers take from it, and cleared by the cache."""

    def weigh(self) -> int: ...

    def shed(self) -> None: ...


def weight(messages: Iterable[Message]) -> int:
    return sum([len(message.payload) + OVERHEAD_BYTES for message in messages])


class Cache:
    """Counting bytes in and out would cost on every message, so it weighs its users each time enough has come in.

    Those that have taken nothing in can't have grown, so thousands of idle queues are weighed only a few at a time.
    """

    def __init__(self, budget_bytes: int, execute: Callable[[Callable[[], None]], None]) -> None:
        self._budget_bytes = budget_bytes
        self._execute = execute
        self._allowance_bytes = budget_bytes // 4
        self._sweep_due = False
        self.users: dict[CacheUser, None] = {}
        """Add yourself whenever you take something in."""
        self._weights: dict[CacheUser, int] = {}  # the longest unweighed first
        self._users_before = 0

    @property
    def read_bytes(self) -> int:
        """How much one user should read ahead."""
        return min(self._budget_bytes // (4 * max(len(self.users), self._users_before) + 4), _READ_BYTES_MAX) + 1

    def charge(self, size: int) -> None:
        self._allowance_bytes -= size
        if self._allowance_bytes < 0 and not self._sweep_due:
            self._sweep_due = True
            # Two turns away, so that consumers who are waiting for what has just come get it from memory.
            self._execute(lambda: self._execute(self._sweep))

    def forget(self, user: CacheUser) -> None:
        self.users.pop(user, None)
        self._weights.pop(user, None)

    def _sweep(self) -> None:
        self._sweep_due = False
        self._allowance_bytes = self._budget_bytes // 4
        weights = self._weights
        self._users_before = len(self.users)
        due, self.users = self.users | dict.fromkeys(islice(weights, _IDLE_WEIGHINGS)), {}
        for user in due:
            weights.pop(user, None)
            if size := user.weigh():
                weights[user] = size
        if (excess_bytes := sum(weights.values()) - self._budget_bytes * 3 // 4) > 0:
            self._shed(excess_bytes)
        for user in due:
            user.busy = False

    def _shed(self, excess_bytes: int) -> None:
        """The idle go first, and of those the heaviest."""
        weights = self._weights
        for user in sorted(sorted(weights, key=weights.__getitem__, reverse=True), key=attrgetter("busy")):
            excess_bytes -= weights.pop(user, 0)
            user.shed()
            if excess_bytes <= 0:
                break
