"""The last few minutes of what someone has looked at, for the charts. An unwatched broker keeps nothing.

Each look adds the figures that its page had fetched anyway. A timer fills in while the visitor is elsewhere.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from twisted.internet.defer import Deferred

from qmesh.admin.errors import HttpError
from qmesh.broker import BrokerError
from qmesh.net import EventLoop

KEPT_SECONDS = 300
FILL_SECONDS = 5
GAP_SECONDS_MIN = 1
HISTORIES_MAX = 16


class Figures(NamedTuple):
    published: int
    delivered: int
    settled: int
    ready: int
    unsettled: int


class Sample(NamedTuple):
    at: float
    figures: Figures


Reader = Callable[[], Awaitable[Figures]]
"""A refusal from it ends the history."""


class _History:
    def __init__(self, loop: EventLoop, read: Reader, forget: Callable[[], object]) -> None:
        self._loop = loop
        self._forget = forget
        self._timer = loop.schedule_periodic(FILL_SECONDS, lambda: Deferred.fromCoroutine(self._fill()))
        self.read = read
        self.seen_at = loop.clock.seconds()
        self.samples: deque[Sample] = deque()

    def add(self, figures: Figures) -> None:
        now, samples = self._loop.clock.seconds(), self.samples
        if not samples or now - samples[-1].at >= GAP_SECONDS_MIN:
            samples.append(Sample(now, figures))
        while now - samples[0].at > KEPT_SECONDS:
            samples.popleft()

    def end(self) -> None:
        self._timer.cancel()
        self._forget()

    async def _fill(self) -> None:
        unseen_seconds = self._loop.clock.seconds() - self.seen_at
        if unseen_seconds > KEPT_SECONDS:
            self.end()
        elif unseen_seconds >= FILL_SECONDS:
            try:
                self.add(await self.read())
            except (BrokerError, HttpError):
                self.end()


class Histories:
    """At the limit, the one that has gone unseen longest ends."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _History] = {}

    def look(self, loop: EventLoop, subject: Hashable, figures: Figures, read: Reader) -> list[Sample]:
        """All who name one `subject` share its samples, so it must tell apart those who see different figures."""
        if subject not in self._kept:
            if len(self._kept) >= HISTORIES_MAX:
                min(self._kept.values(), key=lambda each: each.seen_at).end()
            self._kept[subject] = _History(loop, read, lambda: self._kept.pop(subject, None))
        history = self._kept[subject]
        history.read, history.seen_at = read, loop.clock.seconds()
        history.add(figures)
        return list(history.samples)
