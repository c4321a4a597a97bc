"""RabbitMQ's `message_stats`: the counters of the broker, a virtual host, a queue, an exchange or a channel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from qmesh.broker.runtime.history import LENGTHS, History

DELIVERIES = ("deliver", "deliver_no_ack", "get", "get_no_ack")
"""The counters whose sum is `deliver_get`."""

_NOTHING: Mapping[str, int] = {}


class MessageStats:
    """Counters have RabbitMQ's names. Counting also lists this object for the `Sampler`, which visits no others."""

    __slots__ = ("_before", "_parent", "_sampled", "_seconds", "changed", "counts", "history")

    def __init__(self, parent: MessageStats | None = None, history_ms: int = 0) -> None:
        self._parent = parent
        self.changed: dict[MessageStats, None] = {} if parent is None else parent.changed
        """All those of this broker that are due for a sample."""
        self.counts: dict[str, int] = {}
        """The `Sampler` also keeps the `LENGTHS` here, so that they get rates and a history."""
        self.history = History(history_ms) if history_ms else None
        self._before = self._sampled = _NOTHING  # the last two samples, which are one object if they are equal
        self._seconds = 1.0  # between them

    @property
    def is_moving(self) -> bool:
        return self._before is not self._sampled

    @property
    def rates(self) -> Mapping[str, float]:
        """The changes per second between the last two samples, leaving out those of zero.

        They are not kept. When thousands of queues fell idle, theirs would leave holes all over the heap, over which
        the objects of every later message would be spread.
        """
        if not self.is_moving:
            return _NOTHING
        return {name: change / self._seconds for name, change in _changes(self._before, self._sampled)}

    def add(self, counter: str, count: int = 1) -> None:
        self.counts[counter] = self.counts.get(counter, 0) + count
        self.changed[self] = None

    def add_up(self, counter: str, count: int = 1) -> None:
        """`add`, also for the virtual host and the broker."""
        stats: MessageStats | None = self
        while stats is not None:
            stats.counts[counter] = stats.counts.get(counter, 0) + count
            stats.changed[stats] = None
            stats = stats._parent

    def set(self, counter: str, total: int) -> None:
        """For a counter that is kept elsewhere."""
        if total != self.counts.get(counter, 0):
            self.counts[counter] = total
            self.changed[self] = None

    def set_lengths(self, *lengths: int) -> None:
        """A queue's `LENGTHS`, which are part of its virtual host's and the broker's."""
        for name, length in zip(LENGTHS, lengths, strict=True):
            if change := length - self.counts.get(name, 0):
                self.add_up(name, change)

    def close(self) -> None:
        """For a queue that is deleted."""
        self.set_lengths(0, 0)
        if self._sampled is _NOTHING:
            self.changed.pop(self, None)
        else:
            self.changed[self] = None  # so that the `Sampler` forgets it
        self.history = None

    def totals(self) -> dict[str, int]:
        counts = self.counts
        return {"deliver_get": sum([counts.get(each, 0) for each in DELIVERIES]), **counts}

    def sample(self, at_ms: int, seconds: float, is_first_round: bool) -> None:
        """`seconds` have passed since the `Sampler`'s last round."""
        before, totals = self._sampled, self.totals()
        if is_first_round:  # what the queues held at the start did not arrive just now
            before = {name: totals.get(name, 0) for name in LENGTHS}
        if any(_changes(before, totals)):
            self._before, self._sampled, self._seconds = before, totals, seconds
            self.changed[self] = None  # the next round may have to take the rates back to zero
        else:
            self._before = self._sampled = totals
        if self.history is not None and (self.is_moving or is_first_round):
            self.history.add(at_ms, totals)


def _changes(before: Mapping[str, int], after: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    return ((name, change) for name, total in after.items() if (change := total - before.get(name, 0)))
