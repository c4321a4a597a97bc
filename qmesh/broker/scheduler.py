"""The one source of time and of wake-ups in the core."""

import heapq
import itertools
from collections.abc import Callable

from twisted.logger import Logger

from qmesh.net import EventLoop, ScheduledTask

_log = Logger()
_SLEEP_MS_MAX = 1000  # so that a step of the wall clock is noticed within a second


class DelayedCall:
    __slots__ = ("due_ms", "is_background", "task")

    def __init__(self, due_ms: int, task: Callable[[], object]) -> None:
        self.due_ms = due_ms
        self.is_background = False
        self.task: Callable[[], object] | None = task
        """None once it has run or been cancelled."""

    def cancel(self) -> None:
        self.task = None


class Scheduler:
    """Deadlines are instants of the wall clock, in ms. A call never runs before that clock has reached it."""

    def __init__(self, loop: EventLoop, wall_clock: Callable[[], float]) -> None:
        self.from_client: Callable[[int], int] = lambda time_ms: time_ms
        """An instant that a client took from its own clock, by this one. They differ once a test has moved this."""
        self.awaited: set[object] = set()
        """Questions put to clients and not yet answered. Whoever moves the clock gives them time to be."""
        self._loop = loop
        self._wall_clock = wall_clock
        self._calls: list[tuple[int, int, DelayedCall]] = []
        self._order = itertools.count()
        self._tidy_at = 64
        self._sleep: ScheduledTask | None = None
        self._last_seen_ms = 0
        self._repeating: list[DelayedCall] = []
        self._stopped = False

    def now_ms(self) -> int:
        return int(self._wall_clock() * 1000 + 0.001)  # the float nearest to a whole ms may lie just below it

    def due_after(self, delay_ms: int) -> int:
        """The first instant that is certainly `delay_ms` away, since `now_ms` rounds down."""
        return self.now_ms() + delay_ms + 1

    def call_at(self, due_ms: int, task: Callable[[], object]) -> DelayedCall:
        call = DelayedCall(due_ms, task)
        if len(self._calls) >= self._tidy_at:
            self._calls = sorted(entry for entry in self._calls if entry[2].task is not None)
            self._tidy_at = 2 * len(self._calls) + 64
        heapq.heappush(self._calls, (due_ms, next(self._order), call))
        if self._calls[0][2] is call:
            self._go_to_sleep()
        return call

    def call_by(self, call: DelayedCall | None, due_ms: int, task: Callable[[], object]) -> DelayedCall:
        """Keep a call that will run by then, or else replace it."""
        if call is not None:
            if call.task is not None and call.due_ms <= due_ms:
                return call
            call.cancel()
        return self.call_at(due_ms, task)

    def call_later(self, delay_ms: int, task: Callable[[], object]) -> DelayedCall:
        return self.call_at(self.now_ms() + delay_ms, task)

    def call_background(self, delay_ms: int, task: Callable[[], object]) -> DelayedCall:
        """`call_later` for what keeps coming back and changes no message, so that a moved clock need not stop at it."""
        call = self.call_later(delay_ms, task)
        call.is_background = True
        return call

    def call_every(self, interval_ms: int, task: Callable[[], object]) -> DelayedCall:
        """Repeats until cancelled, and goes on when the wall clock steps back."""
        handle = DelayedCall(0, task)

        def repeat() -> None:
            if handle.task is not None:
                self._repeating.append(self.call_background(interval_ms, repeat))
                task()

        self._repeating.append(self.call_background(interval_ms, repeat))
        return handle

    def next_deadline_ms(self, limit_ms: int) -> int:
        """When the first call that is not a background one is due, or `limit_ms` if that comes sooner."""
        places = [0]
        while places:
            place = places.pop()
            if place < len(self._calls) and (call := self._calls[place][2]).due_ms < limit_ms:
                if call.task is None or call.is_background:
                    places += (2 * place + 1, 2 * place + 2)  # its children in the heap
                else:
                    limit_ms = call.due_ms
        return limit_ms

    def run_due(self) -> None:
        """Run what is due. Call this after moving an injected clock."""
        now_ms = self.now_ms()
        due = [*self._repeating] if now_ms < self._last_seen_ms else []
        self._last_seen_ms = now_ms
        while self._calls and self._calls[0][0] <= now_ms:
            due.append(heapq.heappop(self._calls)[2])
        for call in due:
            task, call.task = call.task, None
            if task is not None and not self._stopped:
                try:
                    task()
                except Exception:
                    _log.failure("A scheduled task failed")
        self._repeating = [call for call in self._repeating if call.task is not None]
        self._go_to_sleep()

    def stop(self) -> None:
        self._stopped = True
        self._calls.clear()
        self._go_to_sleep()

    def _go_to_sleep(self) -> None:
        if self._sleep is not None:
            self._sleep.cancel()
            self._sleep = None
        if self._calls and not self._stopped:
            now_ms = self.now_ms()
            self._last_seen_ms = max(self._last_seen_ms, now_ms)
            self._sleep = self._loop.schedule(
                min(max(self._calls[0][0] - now_ms, 0), _SLEEP_MS_MAX) / 1000, self.run_due
            )
