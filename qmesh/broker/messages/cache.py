"""Keeps the messages held in memory within one budget. Whatever is shed can be read back from the log."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from typing import Protocol, cast

from qmesh.broker.messages.message import Message
from qmesh.net.fairness import SLICE_SECONDS

OVERHEAD_BYTES = 250  # the objects around a payload
_READ_BYTES_FIRST = 4096
_READ_BYTES_MAX = 4 << 20
_IDLE_WEIGHINGS = 128
_STEPS_MIN, _STEPS_MAX = 1024, 4096  # users that a sweep weighs or sheds in one turn of the loop


class CacheUser(Protocol):
    busy: bool
    """Set when consumers take from it, and cleared by the cache."""

    def weigh(self) -> int:
        """The bytes that it holds. A partition also drops what it had at its last weighing."""

    def shed(self) -> None: ...

    def shed_half(self) -> None:
        """Drop about half of its messages, if it can, and keep those that will be needed first."""


class CacheReader(CacheUser, Protocol):
    """A `CacheUser` that reads messages back from the log ahead of its consumers."""

    def shed_all_but_read_ahead(self) -> None: ...


def weight(messages: Iterable[Message]) -> int:
    return sum([len(message.payload) + OVERHEAD_BYTES for message in messages])


class Cache:
    """Counting bytes in and out would cost on every message, so the cache weighs its users from time to time.

    Those that have taken nothing in can't have grown, so thousands of idle queues are weighed only a few at a time.
    A third of the budget is shared out for reading ahead. That is shed last, since it would only be read again.
    """

    def __init__(
        self, budget_bytes: int, execute: Callable[[Callable[[], None]], None], clock: Callable[[], float]
    ) -> None:
        self.budget_bytes = budget_bytes
        self._execute = execute
        self._clock = clock
        self._allowance_bytes = budget_bytes // 4
        self.users: dict[CacheUser, None] = {}
        """Add yourself whenever you take something in."""
        self._weights: dict[CacheUser, int] = {}  # the longest unweighed first
        self._due: dict[CacheUser, None] = {}  # still to be weighed in this sweep
        self._excess_bytes = 0  # still to be shed in this sweep
        self._sweep: Iterator[bool] | None = None
        self._readers: dict[CacheUser, int] = {}  # the size of the last read of each that may still hold some of it
        self._recent_readers: set[CacheUser] = set()  # since the last sweep
        self._earlier_readers: set[CacheUser] = set()  # between the last two sweeps

    @property
    def read_bytes(self) -> int:
        """The most that a reader may fetch at once, if it consumes the messages soon."""
        return self._share(max(len(self._recent_readers), len(self._earlier_readers)))

    def read_ahead_bytes(self, user: CacheReader) -> int:
        """How much a user should read now. It starts small, and grows up to the user's share.

        One who comes back seldom keeps what it read for long, so it shares with all readers, not just the recent ones.
        """
        share = self.read_bytes if user in self._earlier_readers else self._share(len(self._readers))
        size = self._readers[user] = min(share, max(4 * self._readers.get(user, 0), _READ_BYTES_FIRST))
        self._recent_readers.add(user)
        self.users[user] = None
        return size

    def charge(self, size: int) -> None:
        self._allowance_bytes -= size
        if self._allowance_bytes < 0 and self._sweep is None:
            self._sweep = self._sweep_steps()
            # Two turns away, so that consumers who are waiting for what has just come get it from memory.
            self._execute(lambda: self._execute(self._continue_sweep))

    def forget(self, user: CacheUser) -> None:
        for users in (self.users, self._due, self._weights, self._readers):
            users.pop(user, None)
        self._recent_readers.discard(user)
        self._earlier_readers.discard(user)

    def _share(self, reader_count: int) -> int:
        return min(self.budget_bytes // (3 * reader_count + 3), _READ_BYTES_MAX) + 1

    def _continue_sweep(self) -> None:
        """One turn of a sweep. It gets a slice more for each further sweep that is due, so that it keeps up."""
        assert self._sweep is not None
        sweeps_due = 1 - self._allowance_bytes // (self.budget_bytes // 4 + 1)
        steps, deadline = _STEPS_MAX if sweeps_due > 1 else _STEPS_MIN, self._clock() + SLICE_SECONDS * sweeps_due
        for step, _ in enumerate(self._sweep):
            if step == steps or self._clock() > deadline:
                return self._execute(self._continue_sweep)
        self._sweep = None
        self.charge(0)

    def _sweep_steps(self) -> Iterator[bool]:
        self._allowance_bytes = self.budget_bytes // 4
        self._earlier_readers, self._recent_readers = self._recent_readers, set()
        weights, kept_bytes = self._weights, self.budget_bytes * 3 // 4
        self._due, self.users = self.users | dict.fromkeys(islice(weights, _IDLE_WEIGHINGS)), {}
        weighed, busy = set(self._due), set[CacheUser]()
        yield from self._weigh_due(busy)
        if sum(weights.values()) > kept_bytes:  # consumers may have made room since their queues last grew
            self._due = dict.fromkeys([each for each in weights if each.busy and each not in weighed])
            yield from self._weigh_due(busy)
        self._excess_bytes = sum(weights.values()) - kept_bytes
        if self._excess_bytes > 0:
            yield from takewhile(lambda _: self._excess_bytes > 0, self._shed(busy))

    def _weigh_due(self, busy: set[CacheUser]) -> Iterator[bool]:
        weights = self._weights
        for user in list(self._due):
            if self._due.pop(user, True) is None:  # else it was forgotten meanwhile
                weights.pop(user, None)
                if size := user.weigh():
                    weights[user] = size
                else:
                    self._readers.pop(user, None)
                if user.busy:
                    busy.add(user)
                    user.busy = False
            yield True

    def _shed(self, busy: set[CacheUser]) -> Iterator[bool]:
        """Evict in this order: idle users, what readers hold beyond their read-ahead, busy users, and readers."""
        weights, readers = self._weights, self._readers
        heaviest = sorted(weights, key=weights.__getitem__, reverse=True)
        yield from self._evict([each for each in heaviest if not (each in readers or each.busy or each in busy)])
        for user in heaviest:
            if user in readers:
                yield self._lighten(user, cast(CacheReader, user).shed_all_but_read_ahead)
        fair_bytes = 2 * self._share(len(readers))
        yield from self._evict([each for each in heaviest if each not in readers or weights.get(each, 0) > fair_bytes])
        yield from map(self._empty, heaviest)

    def _evict(self, users: list[CacheUser]) -> Iterator[bool]:
        """Halve them before emptying any. Consumers of an empty queue must read at once, which displaces yet more."""
        for user in users:
            size = self._weights.get(user, 0)
            self._lighten(user, user.shed_half)
            if self._weights.get(user, 0) > size * 3 // 4:  # it can't be halved, as when it has only one message
                self._empty(user)
            yield True
        yield from map(self._empty, users)

    def _lighten(self, user: CacheUser, shed: Callable[[], None]) -> bool:
        if user in self._weights:
            shed()
            size = user.weigh()
            self._excess_bytes -= self._weights[user] - size
            self._weights[user] = size
        return True

    def _empty(self, user: CacheUser) -> bool:
        if size := self._weights.pop(user, 0):
            self._readers.pop(user, None)
            self._excess_bytes -= size
            user.shed()
        return True
