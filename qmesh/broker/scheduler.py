"""The one source of time and of wake-ups in the core."""

import heapq
import itertools
from collections.abc import Callable

from twisted.logger import Logger

from qmesh.net import EventLoop, ScheduledTask

_log = Logger()
_SLEEP_MS_MAX = 1000  # so that a step of the wall clock is noticed within a second


class Alarm:
    __slots__ = ("due_ms", "is_chore", "task")

    def __init__(self, due_ms: int, task: Callable[[], object]) -> None:
        self.due_ms = due_ms
        self.is_chore = False
        self.task: Callable[[], object] | None = task
        """None once it has run or been cancelled."""

    def cancel(self) -> None:
        self.task = None


class Scheduler:
    """Deadlines are instants of the wall clock, in ms. An alarm never rings before that clock has reached it."""

    def __init__(self, loop: EventLoop, wall_clock: Callable[[], float]) -> None:
        self.from_client: Callable[[int], int] = lambda time_ms: time_ms
        """An instant that a client took from its own clock, by this one. They differ once a test has moved this."""
        self.awaited: set[object] = set()
        """Questions put to clients and not yet answered. Whoever moves the clock gives them time to be."""
        self._loop = loop
        self._wall_clock = wall_clock
        self._alarms: list[tuple[int, int, Alarm]] = []
        self._order = itertools.count()
        self._tidy_at = 64
        self._sleep: ScheduledTask | None = None
        self._last_seen_ms = 0
        self._repeating: list[Alarm] = []
        self._stopped = False

    def now_ms(self) -> int:
        return int(self._wall_clock() * 1000 + 0.001)  # the float nearest to a whole ms may lie just below it

    def due_after(self, delay_ms: int) -> int:
        """The first instant that is certainly `delay_ms` away, since `now_ms` rounds down."""
        return self.now_ms() + delay_ms + 1

    def call_at(self, due_ms: int, task: Callable[[], object]) -> Alarm:
        alarm = Alarm(due_ms, task)
        if len(self._alarms) >= self._tidy_at:
            self._alarms = sorted(entry for entry in self._alarms if entry[2].task is not None)
            self._tidy_at = 2 * len(self._alarms) + 64
        heapq.heappush(self._alarms, (due_ms, next(self._order), alarm))
        if self._alarms[0][2] is alarm:
            self._go_to_sleep()
        return alarm

    def call_by(self, alarm: Alarm | None, due_ms: int, task: Callable[[], object]) -> Alarm:
        """Keep an alarm that will ring by then, or else replace it."""
        if alarm is not None:
            if alarm.task is not None and alarm.due_ms <= due_ms:
                return alarm
            alarm.cancel()
        return self.call_at(due_ms, task)

    def call_later(self, delay_ms: int, task: Callable[[], object]) -> Alarm:
        return self.call_at(self.now_ms() + delay_ms, task)

    def call_chore(self, delay_ms: int, task: Callable[[], object]) -> Alarm:
        """`call_later` for what keeps coming back and changes no message, so that a moved clock need not stop at it."""
        alarm = self.call_later(delay_ms, task)
        alarm.is_chore = True
        return alarm

    def call_every(self, interval_ms: int, task: Callable[[], object]) -> Alarm:
        """Repeats until cancelled, and goes on when the wall clock steps back."""
        handle = Alarm(0, task)

        def repeat() -> None:
            if handle.task is not None:
                self._repeating.append(self.call_chore(interval_ms, repeat))
                task()

        self._repeating.append(self.call_chore(interval_ms, repeat))
        return handle

    def next_deadline_ms(self, limit_ms: int) -> int:
        """When the first alarm that is no chore is due, or `limit_ms` if that comes sooner."""
        places = [0]
        while places:
            place = places.pop()
            if place < len(self._alarms) and (alarm := self._alarms[place][2]).due_ms < limit_ms:
                if alarm.task is None or alarm.is_chore:
                    places += (2 * place + 1, 2 * place + 2)  # its children in the heap
                else:
                    limit_ms = alarm.due_ms
        return limit_ms

    def ring(self) -> None:
        """Run what is due. Call this after moving an injected clock."""
        now_ms = self.now_ms()
        due = [*self._repeating] if now_ms < self._last_seen_ms else []
        self._last_seen_ms = now_ms
        while self._alarms and self._alarms[0][0] <= now_ms:
            due.append(heapq.heappop(self._alarms)[2])
        for alarm in due:
            task, alarm.task = alarm.task, None
            if task is not None and not self._stopped:
                try:
                    task()
                except Exception:
                    _log.failure("A scheduled task failed")
        self._repeating = [alarm for alarm in self._repeating if alarm.task is not None]
        self._go_to_sleep()

    def stop(self) -> None:
        self._stopped = True
        self._alarms.clear()
        self._go_to_sleep()

    def _go_to_sleep(self) -> None:
        if self._sleep is not None:
            self._sleep.cancel()
            self._sleep = None
        if self._alarms and not self._stopped:
            now_ms = self.now_ms()
            self._last_seen_ms = max(self._last_seen_ms, now_ms)
            self._sleep = self._loop.schedule(min(max(self._alarms[0][0] - now_ms, 0), _SLEEP_MS_MAX) / 1000, self.ring)
