"""The last few minutes of what someone has looked at, for the charts. An unwatched broker keeps nothing.

Each look adds the figures that its page had fetched anyway. A timer fills in while the visitor is elsewhere.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from twisted.internet.defer import Deferred

from qmesh.admin.errors import HttpError
from qmesh.broker import Broker, BrokerError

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
    def __init__(self, broker: Broker, read: Reader) -> None:
        self._now = broker.loop.clock.seconds
        self._timer = broker.scheduler.call_every(FILL_SECONDS * 1000, lambda: Deferred.fromCoroutine(self._fill()))
        self._read = read
        self.seen_at = self._now()
        self.samples: deque[Sample] = deque()
        self.has_ended = False

    def look(self, figures: Figures, read: Reader) -> list[Sample]:
        self._read, self.seen_at = read, self._now()
        self._add(figures)
        *earlier, newest = self.samples  # The newest may be up to a gap old, and the page should agree with itself.
        return [*earlier, Sample(max(newest.at, self.seen_at), figures)]

    def end(self) -> None:
        self._timer.cancel()
        self.has_ended = True

    def _add(self, figures: Figures) -> None:
        now, samples = self._now(), self.samples
        if not samples or now - samples[-1].at >= GAP_SECONDS_MIN:
            samples.append(Sample(now, figures))
        while now - samples[0].at > KEPT_SECONDS:
            samples.popleft()

    async def _fill(self) -> None:
        unseen_seconds = self._now() - self.seen_at
        if unseen_seconds > KEPT_SECONDS:
            self.end()
        elif unseen_seconds >= FILL_SECONDS:
            try:
                self._add(await self._read())
            except (BrokerError, HttpError):
                self.end()


class Histories:
    """At the limit, the one that has gone unseen longest ends."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _History] = {}

    def look(self, broker: Broker, subject: Hashable, figures: Figures, read: Reader) -> list[Sample]:
        """All who name one `subject` share its samples, so it must tell apart those who see different figures."""
        self._kept = kept = {key: each for key, each in self._kept.items() if not each.has_ended}
        if subject not in kept:
            if len(kept) >= HISTORIES_MAX:
                min(kept.values(), key=lambda each: each.seen_at).end()
            kept[subject] = _History(broker, read)
        return kept[subject].look(figures, read)
