"""Which of a partition's messages some consumer has received. When the disk is low, only those are deleted early.

A group's offset doesn't tell, since it also passes what the group's filter rejects and what a reset skips. So each
filter has the ranges of offsets that were read through it, and a message was received if such a filter matches it.
"""

from heapq import nlargest
from itertools import chain
from typing import Final

from qmesh.broker.store import Store, Table
from qmesh.broker.store.ranges import RangeSet
from qmesh.broker.topics.filters import Filter

DELIVERED_RANGES = Table("delivered ranges", tuple[int, str, str], list[int])  # stream id and filter -> bounds

# What is past these limits counts as not received, and so stays for its full retention.
FILTERS_MAX: Final = 256
RANGES_MAX: Final = 64


class DeliveredRanges:
    def __init__(self, store: Store, stream_id: int) -> None:
        self._store = store
        self._stream_id = stream_id
        self.by_filter: dict[Filter, RangeSet] = {}
        """Empty until a consumer group first uses the partition."""
        self.checked_below = 0
        """Retention has already matched the messages below this offset against the filters."""
        self._unsaved: set[Filter] = set()

    def add(self, wanted: Filter, start: int, end: int) -> None:
        if (ranges := self.by_filter.get(wanted)) is None:
            if len(self.by_filter) >= FILTERS_MAX:
                return
            ranges = self.by_filter[wanted] = RangeSet()
        if start < end:
            ranges.add(start, end)
        if start < self.checked_below:
            self.checked_below = start
        self._unsaved.add(wanted)

    def save(self) -> None:
        for wanted in self._unsaved:
            bounds = self.by_filter[wanted].bounds
            if len(bounds) > 2 * RANGES_MAX:
                ranges = zip(bounds[::2], bounds[1::2], strict=True)
                bounds = sorted(chain(*nlargest(RANGES_MAX, ranges, key=lambda each: each[1] - each[0])))
                self.by_filter[wanted] = RangeSet.of(bounds)
            self._store.put(DELIVERED_RANGES, (self._stream_id, *wanted), bounds, can_wait=True)
        self._unsaved.clear()

    def forget(self, wanted: Filter) -> None:
        del self.by_filter[wanted]
        self._unsaved.discard(wanted)
        self._store.delete(DELIVERED_RANGES, (self._stream_id, *wanted), can_wait=True)
