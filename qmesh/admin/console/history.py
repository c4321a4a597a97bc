"""Recent samples for the charts, kept only for what someone has viewed in the last few minutes.

Each page view adds the stats that the page fetched anyway. A timer adds samples while the user is elsewhere.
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


class Counts(NamedTuple):
    published: int
    delivered: int
    settled: int
    ready: int
    unsettled: int


class Sample(NamedTuple):
    at: float
    stats: Counts


Reader = Callable[[], Awaitable[Counts]]
"""Fetches the current stats. If it raises a refusal, the history ends."""


class _History:
    def __init__(self, broker: Broker, read: Reader) -> None:
        self._now = broker.loop.clock.seconds
        self._timer = broker.scheduler.call_every(FILL_SECONDS * 1000, lambda: Deferred.fromCoroutine(self._fill()))
        self._read = read
        self.seen_at = self._now()
        self.samples: deque[Sample] = deque()
        self.has_ended = False

    def record(self, stats: Counts, read: Reader) -> list[Sample]:
        self._read, self.seen_at = read, self._now()
        self._add(stats)
        *earlier, newest = self.samples  # The newest may be up to a gap old, and the page should agree with itself.
        return [*earlier, Sample(max(newest.at, self.seen_at), stats)]

    def end(self) -> None:
        self._timer.cancel()
        self.has_ended = True

    def _add(self, stats: Counts) -> None:
        now, samples = self._now(), self.samples
        if not samples or now - samples[-1].at >= GAP_SECONDS_MIN:
            samples.append(Sample(now, stats))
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
    """The histories of one console. At the limit, the least recently viewed one is dropped."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _History] = {}

    def record(self, broker: Broker, subject: Hashable, stats: Counts, read: Reader) -> list[Sample]:
        """Add a sample and return them all. Users share a `subject`'s samples, so it must reflect their permissions."""
        self._kept = kept = {key: each for key, each in self._kept.items() if not each.has_ended}
        if subject not in kept:
            if len(kept) >= HISTORIES_MAX:
                min(kept.values(), key=lambda each: each.seen_at).end()
            kept[subject] = _History(broker, read)
        return kept[subject].record(stats, read)
