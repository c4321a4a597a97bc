"""One of a topic's streams. RocketMQ calls it a message queue."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from qmesh.broker.cache import weight
from qmesh.broker.context import Context
from qmesh.broker.message import Message
from qmesh.broker.store import Entry, Row, Stream

if TYPE_CHECKING:
    from qmesh.broker.topics.topic import Topic

Failed = Callable[[Exception], None]
_SEARCH_COUNT = 2048  # per job, so that consumers' reads get their turn


class Partition:
    """Readers see the offsets from `first` up to `end`, which are all synced."""

    def __init__(self, context: Context, topic: Topic, index: int, stream: Stream) -> None:
        self._context = context
        self._store = context.store
        self.topic = topic
        self.index = index
        self.stream = stream
        self._streams = (stream,)
        self.first = stream.first_offset
        self.end = stream.next_offset
        self.read_below = 0
        """Some reader has had everything below this. Retention saves it."""
        self.busy = False
        self._recent: list[Message] = []  # the last of the stream's messages
        self._recent_at_last_sweep = self._bytes_since_last_sweep = 0
        self._waiters: dict[Callable[[], object], None] = {}
        self._batch = -1
        self._batch_end = [0]

    def append(self, message: Message) -> int:
        """Returns its offset. For the core: protocols call `Topic.publish`."""
        return self.append_all((message,))

    def append_all(self, messages: Sequence[Message]) -> int:
        offset = self.stream.next_offset
        if self.topic.exchange.bindings:
            for message in messages:
                self.topic.host.share(self, message)
        else:
            self._store.append_all(self._streams, messages, self._context.scheduler.now_ms())
            self._keep(messages)
        return offset

    def push(self, message: Message, was_read: bool = False) -> None:
        """Take in the message that was just appended to the stream. A bound queue that got it too has read it."""
        if was_read and max(self.read_below, self.first) == self.stream.next_offset - 1:
            self.read_below = self.stream.next_offset
        self._keep((message,))

    def _keep(self, messages: Sequence[Message]) -> None:
        store, cache, size = self._store, self._context.cache, weight(messages)
        self._recent += messages
        self._bytes_since_last_sweep += size
        cache.users[self] = None
        cache.charge(size)
        if self._batch != store.batch:
            self._batch = store.batch
            batch_end = self._batch_end = [0]
            store.when_synced(lambda: self._reveal(batch_end[0]))
        self._batch_end[0] = self.stream.next_offset

    def wait(self, callback: Callable[[], object]) -> None:
        """Call back once, when `end` next moves or the topic is deleted."""
        self._waiters[callback] = None

    def stop_waiting(self, callback: Callable[[], object]) -> None:
        self._waiters.pop(callback, None)

    def _reveal(self, end: int) -> None:
        self.end = end
        waiters, self._waiters = self._waiters, {}
        for waiter in waiters:
            waiter()

    def read(
        self, offset: int, count_max: int, bytes_max: int, done: Callable[[list[Entry]], None], failed: Failed
    ) -> None:
        """Fetch visible messages from an offset on: at least one, if there is any.

        Calls back before it returns when they are in memory. Only `remove` and a repair leave gaps in the offsets.
        """
        offset = max(offset, self.first)
        count = min(count_max, self.end - offset)
        start = offset - (self.stream.next_offset - len(self._recent))
        self.busy = True
        if count <= 0 or self.topic.deleted:
            done([])
        elif start >= 0:
            messages = self._recent[start : start + count]
            totals = list(accumulate([len(message.payload) for message in messages]))
            done(list(enumerate(messages[: bisect_left(totals, bytes_max) + 1], offset)))
        else:
            offsets = [each for each in self.stream.live_offsets(offset, count) if each < self.end]
            self._store.read(self.stream, offsets, bytes_max, done, failed)

    def lag(self, offset: int) -> int:
        """How many offsets a reader who is at one has still to pass."""
        return self.end - max(offset, self.first)

    def mark_read(self, below: int) -> None:
        """Say that a reader who stores no offset, such as a broadcast consumer, has had messages."""
        self.read_below = max(self.read_below, min(below, self.end))

    def offset_at(self, time_ms: int, done: Callable[[int], None], failed: Failed) -> None:
        """Find the first offset stored at or after a time, or `end`. May call back before it returns."""
        extent = next(
            (extent for extent in self.stream.extents if extent.live_count and extent.newest_ms >= time_ms), None
        )

        def find(rows: list[Row]) -> int:
            return next((row[0] for row in rows if row[4] >= time_ms), extent_end)

        def found(offset: int) -> None:
            done(min(max(offset, self.first), self.end))

        if extent is None:
            done(self.end)
        elif extent.oldest_ms >= time_ms:
            found(extent.first)
        else:
            extent_end = extent.end
            self._store.scan(self.stream, extent, find, found, failed)

    def search(
        self,
        needle: bytes,
        accept: Callable[[Message], bool],
        times_ms: range,
        count_max: int,
        done: Callable[[list[Entry]], None],
        failed: Failed,
    ) -> None:
        """Find the newest messages stored within some times whose payload contains `needle` and that are accepted.

        It reads through the log rather than keep an index of keys, which every message would pay for.
        """
        extents = [
            extent
            for extent in self.stream.extents
            if extent.newest_ms >= times_ms.start and extent.oldest_ms < times_ms.stop
        ]
        first, end = (max(extents[0].first, self.first), min(extents[-1].end, self.end)) if extents else (0, 0)
        found: list[Entry] = []

        def step(entries: list[Entry]) -> None:
            nonlocal end
            found.extend(each for each in reversed(entries) if each[1].time_ms in times_ms and accept(each[1]))
            if end <= first or len(found) >= count_max:
                done(found[:count_max])
            else:
                offsets = range(max(first, end - _SEARCH_COUNT), end)
                end = offsets.start
                self._store.search(self.stream, offsets, needle, step, failed)

        step([])

    def trim(self, below: int) -> None:
        below = min(below, self.end)
        if below > self.first and not self.topic.deleted:
            self._store.settle_bounds(self.stream, [self.first, below])
            self.first = below

    def remove(self, offset: int) -> None:
        """Take one message out, which leaves a gap unless it is the first."""
        self._store.settle(self.stream, [offset])
        self.first = min(self.stream.first_offset, self.end)
        self.shed()

    def destroy(self) -> None:
        self._store.drop_stream(self.stream)
        self.shed()
        self._context.cache.forget(self)
        self._context.loop.execute(self._reveal, self.end)

    def weigh(self) -> int:
        del self._recent[: self._recent_at_last_sweep]  # readers that keep up are past these by now
        self._recent_at_last_sweep = len(self._recent)
        size, self._bytes_since_last_sweep = self._bytes_since_last_sweep, 0
        return size

    def shed(self) -> None:
        self._recent.clear()
        self._recent_at_last_sweep = self._bytes_since_last_sweep = 0
