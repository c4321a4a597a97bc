"""A stream that keeps its messages, and that any number of readers read by offset."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

from qmesh.broker.messages.cache import OVERHEAD_BYTES
from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.context import Context
from qmesh.broker.store import Entry, Row, Stream
from qmesh.broker.store.ranges import to_bounds

Failed = Callable[[Exception], None]


class Partition:
    """Readers see the offsets from `first` up to `end`, which are all synced.

    Offsets rise, but may have gaps: where messages were removed, and after a restore or a repair.
    """

    def __init__(self, context: Context, stream: Stream) -> None:
        self._context = context
        self._store = context.store
        self.stream = stream
        self._streams = (stream,)
        self._store.skip_to_floor(stream)
        self.first = stream.first_offset
        self.end = stream.next_offset
        self._cleared_below = 0
        self.deleted = False
        self.busy = False
        self._recent: list[Message] = []  # the last of the stream's messages
        self._recent_at_last_sweep = self._bytes_since_last_sweep = 0
        self._waiters: dict[Callable[[], object], None] = {}
        self._batch = -1
        self._batch_end = [0]

    @property
    def is_whole(self) -> bool:
        """Whether it still has every message that it has had since it was made, cleared or restored empty."""
        return self.first in (self._cleared_below, self._store.offset_floor)

    def append_all(self, messages: Sequence[Message]) -> int:
        """Store messages, and return the first one's offset."""
        offset = self.stream.next_offset
        self._store.append_all(self._streams, messages, self._context.scheduler.now_ms())
        self.push(messages)
        return offset

    def push(self, messages: Sequence[Message]) -> int:
        """Take in the messages that were just appended to the stream, and return the size of their payloads.

        Readers see them after the sync.
        """
        payload_bytes = sum([len(message.payload) for message in messages])
        store, cache, size = self._store, self._context.cache, payload_bytes + OVERHEAD_BYTES * len(messages)
        self._recent += messages
        self._bytes_since_last_sweep += size
        cache.users[self] = None
        cache.charge(size)
        if self._batch != store.batch:
            self._batch = store.batch
            batch_end = self._batch_end = [0]
            store.when_synced(lambda: self._reveal(batch_end[0]))
        self._batch_end[0] = self.stream.next_offset
        return payload_bytes

    def wait(self, callback: Callable[[], object]) -> None:
        """Call back once, when `end` next moves, or on `wake` or `destroy`."""
        self._waiters[callback] = None

    def stop_waiting(self, callback: Callable[[], object]) -> None:
        self._waiters.pop(callback, None)

    def _reveal(self, end: int) -> None:
        self.end = end
        self.wake()

    def wake(self) -> None:
        waiters, self._waiters = self._waiters, {}
        for waiter in waiters:
            waiter()

    def read(
        self, offset: int, count_max: int, bytes_max: int, done: Callable[[list[Entry]], None], failed: Failed
    ) -> None:
        """Fetch visible messages from an offset on: at least one, if there is any.

        Calls back before it returns when they are in memory.
        """
        offset = offset if offset > self.first else self.first
        count = count_max if offset + count_max < self.end else self.end - offset
        start = offset - (self.stream.next_offset - len(self._recent))
        self.busy = True
        if count <= 0 or self.deleted:
            done([])
        elif start >= 0:
            messages = self._recent[start : start + count]
            size = 0
            for message in messages:
                size += len(message.payload)
            if size > bytes_max:
                totals = list(accumulate([len(message.payload) for message in messages]))
                del messages[bisect_left(totals, bytes_max) + 1 :]
            done(list(enumerate(messages, offset)))
        else:
            offsets = [each for each in self.stream.live_offsets(offset, count) if each < self.end]
            self._store.read(self.stream, offsets, bytes_max, done, failed)

    def read_at(
        self, offsets: Sequence[int], bytes_max: int, done: Callable[[list[Entry]], None], failed: Failed
    ) -> None:
        """`read`, for some ascending offsets of live messages."""
        base = self.stream.next_offset - len(self._recent)
        self.busy = True
        if offsets and offsets[0] < base:
            return self._store.read(self.stream, offsets, bytes_max, done, failed)
        entries = [(offset, self._recent[offset - base]) for offset in offsets]
        totals = list(accumulate([len(message.payload) for _, message in entries]))
        done(entries[: bisect_left(totals, bytes_max) + 1])

    def next_live(self, offset: int) -> int:
        """The first offset from this one on that has a visible message, or `end`."""
        return min([*self.stream.live_offsets(offset, 1), self.end])

    def last_live_below(self, offset: int) -> int:
        """The last offset below this one that has a message, or else `first`."""
        for extent in reversed(self.stream.extents):
            if extent.first < offset and (live := list(extent.settled.gaps(extent.first, min(offset, extent.end)))):
                return live[-1][-1]
        return self.first

    def lag(self, offset: int) -> int:
        """How many visible messages a reader who is at an offset has still to pass."""
        stream, offset = self.stream, min(offset, self.end)
        count = self.end - stream.next_offset  # those that await their sync are live too
        for extent in reversed(stream.extents):
            if extent.first < offset:
                return count + sum(map(len, extent.live_ranges(offset)))
            count += extent.live_count
        return count

    def offset_at(self, time_ms: int, done: Callable[[int], None], failed: Failed) -> None:
        """Find the first offset stored at or after a time, or `end`. May call back before it returns."""
        extent = next(
            (extent for extent in self.stream.extents if extent.live_count and extent.newest_ms >= time_ms), None
        )

        def find(rows: list[Row]) -> int:
            return next((row[0] for row in rows if row[4] >= time_ms and row[0] >= first), extent_end)

        def found(offset: int) -> None:
            done(min(max(offset, self.first), self.end))

        if extent is None:
            done(self.end)
        elif extent.oldest_ms >= time_ms:
            found(extent.first)
        else:
            first, extent_end = self.first, extent.end
            self._store.scan(self.stream, extent, find, found, failed)

    def trim(self, below: int) -> None:
        below = min(below, self.end)
        if below > self.first and not self.deleted:
            self._store.settle_bounds(self.stream, [self.first, below])
            self.first = below

    def clear(self) -> None:
        """Drop the visible messages, so that readers find it as good as new. Its offsets go on from where they were."""
        self.trim(self.end)
        self._cleared_below = self.first

    def remove(self, *offsets: int) -> None:
        """Take visible messages out, which leaves gaps unless they are the first."""
        self.remove_ranges(to_bounds(offsets))

    def remove_ranges(self, bounds: list[int]) -> None:
        """`remove`, for ranges given as [start, end, start, end, ...]."""
        self._store.settle_bounds(self.stream, bounds)
        self.first = min(self.stream.first_offset, self.end)
        self.shed()

    def destroy(self) -> None:
        self.deleted = True
        self._store.drop_stream(self.stream)
        self.shed()
        self._context.cache.forget(self)
        self._context.loop.execute(self.wake)

    def weigh(self) -> int:
        del self._recent[: self._recent_at_last_sweep]  # readers that keep up are past these by now
        self._recent_at_last_sweep = len(self._recent)
        size, self._bytes_since_last_sweep = self._bytes_since_last_sweep, 0
        return size

    def shed_below(self, offset: int) -> None:
        count = len(self._recent) - (self.stream.next_offset - offset)
        if count > 0:
            del self._recent[:count]
            self._recent_at_last_sweep = max(self._recent_at_last_sweep - count, 0)

    def shed(self) -> None:
        self._recent.clear()
        self._recent_at_last_sweep = self._bytes_since_last_sweep = 0

    shed_half = shed  # what it holds must reach to its end, where readers come last
