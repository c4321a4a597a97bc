"""The messages of one stream that wait for a consumer or are in flight, and which of them are in memory.

    settled, in flight or requeued | ready (in memory) | on disk only | tail (in memory)
                                   ^ _front            ^ _next_load                     ^ stream.next_offset

While consumers keep up, the last two parts are empty and nothing is ever read back. After a `rewind`, the part
on disk also has messages that are in flight, which loading passes over.
"""

import heapq
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, filterfalse
from operator import attrgetter

from msgspec.structs import replace

from qmesh.broker.messages.cache import OVERHEAD_BYTES, weight
from qmesh.broker.queues.in_flight import new_deliveries, put_in_flight, take_from_flight
from qmesh.broker.queues.interfaces import Arrival, Delivery, DeliveryHolder
from qmesh.broker.runtime.context import Context
from qmesh.broker.runtime.stored_time import StoredTime
from qmesh.broker.store import Entry, Stream
from qmesh.broker.store.ranges import to_bounds

_READ_COUNT_MAX = 1024
_offset = attrgetter("offset")

DeliverMany = Callable[[Iterable[Delivery], int], int]
"""See `IBatchConsumer.deliver_many`."""
ReadFailed = Callable[[Exception, Callable[[], None]], None]
"""Called with the error, and a function that tries again."""


class _Requeued:
    """Requeued messages, which lie before the first undelivered one. They leave lowest offset first."""

    __slots__ = ("_heap", "in_memory", "offsets")

    def __init__(self, offsets: Iterable[int] = ()) -> None:
        self._heap = sorted(offsets)  # it may also have repeats, and offsets that have left
        self.offsets = set(self._heap)
        self.in_memory: dict[int, Delivery] = {}

    def add(self, offset: int) -> None:
        if len(self._heap) > 2 * len(self.offsets) + 64:
            self._heap = sorted(self.offsets)
        self.offsets.add(offset)
        heapq.heappush(self._heap, offset)

    def remove(self, offset: int) -> None:
        self.offsets.remove(offset)
        self.in_memory.pop(offset, None)

    def first(self) -> int:
        while self._heap[0] not in self.offsets:
            heapq.heappop(self._heap)
        return self._heap[0]

    def first_on_disk(self, count_max: int) -> list[int]:
        """Those of the lowest `count_max` offsets that are not in memory."""
        popped = {heapq.heappop(self._heap) for _ in range(min(count_max, len(self._heap)))}
        lowest = sorted(popped & self.offsets)
        for offset in lowest:
            heapq.heappush(self._heap, offset)
        return [offset for offset in lowest if offset not in self.in_memory]


class Backlog:
    """One priority level of a queue. It calls `changed` when its head may have entered or left memory."""

    def __init__(
        self,
        context: Context,
        stream: Stream,
        delivered_below: int,
        changed: Callable[[], None],
        read_failed: ReadFailed,
    ) -> None:
        self._context = context
        self._cache = context.cache
        self._changed = changed
        self._read_failed = read_failed
        self.stream = stream
        self.count = stream.live_count
        """How many messages wait."""
        self.body_bytes = stream.body_bytes
        """The size of their bodies."""
        self.taken_count = 0
        """How many have left since the start or a purge. A requeued message doesn't count again."""
        self.delivered_below = delivered_below
        self.in_flight: dict[int, Delivery] = {}
        self.counted: set[int] = set()
        """The offsets whose delivery counts are in the store."""
        self.skipped_count = self._skipped_bytes = self._skipped_from = 0
        self.busy = False
        self.head_changed = True
        """Since the dispatcher last saw when the head expires."""
        self._requeued = _Requeued()
        self._unseen: set[int] = set()  # offsets below `delivered_below` that nobody has had after all
        self._ready: deque[Delivery] = deque()
        self._tail: list[Delivery] = []
        self._next_load = stream.first_offset
        self._head_time = StoredTime(context.store, stream, changed)
        self._last_head = -1, 0  # its offset and position
        self._idle_weight: int | None = None  # what `weigh` last found, plus arrivals; void while it is `busy`
        self._loading = False
        self._read_ahead_at = 0
        self._message_weight = OVERHEAD_BYTES  # the average in the last read
        self._read_bytes = OVERHEAD_BYTES  # what the cache allowed for that read

    @property
    def _front(self) -> int:
        return self._ready[0].offset if self._ready else self._next_load

    def is_far_behind(self, arrival: Arrival) -> bool:
        """Whether an arrival would be shed before its turn: it waits behind messages on disk, as its copies do."""
        if self._next_load == self.stream.next_offset - len(arrival.messages):
            return False
        return (self.body_bytes + OVERHEAD_BYTES * self.count) * arrival.queue_count > self._cache.budget_bytes

    def push(self, arrival: Arrival, keep_in_memory: bool) -> None:
        """Take in the messages that were just appended to the stream."""
        stream, messages = self.stream, arrival.messages
        self.count += len(messages)
        self.body_bytes += arrival.body_bytes
        if not keep_in_memory:
            self._drop_tail()  # since it must reach to the stream's end
            return
        first = stream.next_offset - len(messages)
        deliveries = new_deliveries(stream, first, messages)
        if first == self._next_load:
            self._next_load = stream.next_offset
            self._ready += deliveries
        else:
            self._tail += deliveries
        if self._idle_weight is not None:
            self._idle_weight += arrival.cache_bytes
        self._cache.users[self] = None
        self._cache.charge(arrival.cache_bytes)

    def head(self) -> Delivery | None:
        """The next message, or None if that has to be loaded first."""
        if self._requeued.offsets:
            return self._requeued.in_memory.get(self._requeued.first())
        return self._ready[0] if self._ready else None

    @property
    def has_requeued(self) -> bool:
        return bool(self._requeued.offsets)

    def head_position(self) -> int | None:
        """The place in the log of the next message that isn't requeued. It stays known if that leaves memory again."""
        if self._ready:
            self._last_head = self._front, self._ready[0].message.position
        offset, position = self._last_head
        return position if offset == self._front else None

    def head_time_ms(self) -> int | None:
        """When the next message was stored."""
        if (head := self.head()) is not None:
            return self._head_time.note(head.offset, head.message.time_ms)
        if self._requeued.offsets:
            return self._head_time.of(self._requeued.first())
        if self._next_load + self.count == self.stream.next_offset:  # all of the rest waits, as in most idle queues
            return self._head_time.of(self._next_load)
        on_disk = chain.from_iterable(self.stream.live_ranges(self._next_load))
        return self._head_time.of(next(filterfalse(self.in_flight.__contains__, on_disk), -1))

    def first_taken_ms(self) -> int | None:
        """When the oldest delivery in flight was handed to a client."""
        return next((each.taken_ms for each in self.in_flight.values() if each.taken_ms is not None), None)

    def take(self, delivery: Delivery, holder: DeliveryHolder, now_ms: int | None = None) -> Delivery:
        """Put the head, or any requeued message, in flight. Give the monotonic time if it goes to a client."""
        offset = delivery.offset
        if self._requeued.offsets:
            self._requeued.remove(offset)
        else:
            self._ready.popleft()
            self.taken_count += 1
        self.in_flight[offset] = delivery
        delivery.holder = holder
        delivery.taken_ms = now_ms
        holder.unsettled_count += 1
        self.count -= 1
        self.body_bytes -= delivery.message.body_bytes
        self.busy = self.head_changed = True
        if offset < self.delivered_below:
            delivery.redelivered = self.was_seen(offset)
            self._unseen.discard(offset)
        else:
            self.delivered_below = offset + 1
        return delivery

    def hand_out(self, deliver_many: DeliverMany, holder: DeliveryHolder, count_max: int, now_ms: int) -> int:
        """Offer the messages in memory, if nobody has had them yet. Those that are taken are put in flight."""
        ready = self._ready
        if self._requeued.offsets or not ready or ready[0].offset < self.delivered_below:
            return 0
        if count := deliver_many(ready, count_max):
            last = ready[count - 1].offset
            body_bytes = put_in_flight(self.in_flight, ready, count, holder, now_ms)
            self.count -= count
            self.taken_count += count
            self.body_bytes -= body_bytes
            self.busy = self.head_changed = True
            self.delivered_below = last + 1
        return count

    def acquire(self, delivery: Delivery, holder: DeliveryHolder) -> bool:
        """Put any waiting message in flight. False if it doesn't wait, or too many would have to be passed over."""
        offset = delivery.offset
        if offset >= self._front and offset not in self.in_flight and self.stream.is_live(offset):
            self._move_front_past(offset)
        if offset not in self._requeued.offsets:
            return False
        self._shed_in_flight()  # it may come without its payload, and those that have theirs must be the newest
        self.take(delivery, holder, self._context.scheduler.monotonic_ms())
        return True

    def _move_front_past(self, last: int) -> None:
        """The messages on the way are kept as requeued ones that nobody has seen, unless they are too many."""
        front, requeued, passed_max = self._front, self._requeued, self._context.settings.unsettled_max
        passed = self.stream.live_offsets(front, min(last - front, passed_max) + 1)
        del passed[bisect_left(passed, last) :]
        if passed and len(passed) + max(len(requeued.offsets), len(self._unseen)) > passed_max:
            return
        passed = [each for each in passed if each not in self.in_flight]
        self._unseen.update(passed[bisect_left(passed, self.delivered_below) :])
        for offset in (*passed, last):
            requeued.add(offset)
        while self._ready and self._ready[0].offset <= last:
            delivery = self._ready.popleft()
            requeued.in_memory[delivery.offset] = delivery
        if last >= self._next_load:
            del self._tail[: bisect_left(self._tail, last + 1, key=_offset)]
            self._next_load = last + 1

    def was_seen(self, offset: int) -> bool:
        return offset < self.delivered_below and offset not in self._unseen

    def is_in_flight(self, delivery: Delivery) -> bool:
        return self.in_flight.get(delivery.offset) is delivery

    def remove_in_flight(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        """Returns those that were in flight."""
        return take_from_flight(self.in_flight, deliveries)

    def reissue(self, delivery: Delivery, holder: DeliveryHolder) -> Delivery:
        """Keep a message in flight under a new delivery, so that the old one can no longer settle or requeue it."""
        delivery.holder.unsettled_count -= 1
        holder.unsettled_count += 1
        successor = self.in_flight[delivery.offset] = replace(delivery, holder=holder)
        return successor

    def requeue(self, deliveries: Iterable[Delivery], counted: bool, seen: bool) -> None:
        """Return messages that `remove_in_flight` gave to their places in the order."""
        requeued, front = self._requeued, self._front
        for delivery in deliveries:
            offset = delivery.offset
            self.count += 1
            self.body_bytes += delivery.message.body_bytes
            if not (seen or delivery.redelivered):
                self._unseen.add(offset)
            if offset < front:
                requeued.add(offset)
                if delivery.message.payload:
                    requeued.in_memory[offset] = replace(  # its holder would keep a closed connection in memory
                        delivery,
                        holder=None,
                        redelivered=False,
                        requeue_count=delivery.requeue_count + counted,
                        taken_ms=None,
                    )
            elif offset < self._next_load:  # a load after a `rewind` has passed over it
                self._unload()
        self.head_changed = True

    def skip(self, delivery: Delivery) -> None:
        """Forget a delivery in flight. Its message stays on disk, and waits for a `rewind`."""
        self.remove_in_flight([delivery])
        self._skipped_from = min(self._skipped_from, delivery.offset) if self.skipped_count else delivery.offset
        self.skipped_count += 1
        self._skipped_bytes += delivery.message.body_bytes

    def rewind(self) -> None:
        """Go back to the messages that were skipped. They will count as redelivered."""
        if self.skipped_count:
            self.count += self.skipped_count
            self.body_bytes += self._skipped_bytes
            self.skipped_count = self._skipped_bytes = 0
            self.head_changed = True
            self.shed()
            self._next_load = min(self._skipped_from, self._next_load)
            self._requeued = _Requeued(offset for offset in self._requeued.offsets if offset < self._next_load)

    def purge(self) -> None:
        """Settle all that wait."""
        bounds = [self.stream.first_offset, *to_bounds(self.in_flight), self.stream.next_offset]
        pairs = zip(bounds[::2], bounds[1::2], strict=True)
        bounds = [bound for pair in pairs if pair[0] < pair[1] for bound in pair]
        kept = ((offset, delivery.message) for offset, delivery in self.in_flight.items())
        self._context.store.settle_bounds(self.stream, bounds, kept)
        self._forget_waiting()

    def close(self) -> None:
        """Forget every message, without settling any."""
        self._forget_waiting()
        self.in_flight.clear()
        self._cache.forget(self)

    def _forget_waiting(self) -> None:
        self._unload()
        self._requeued = _Requeued()
        self._unseen.clear()
        self._next_load = self.stream.next_offset
        self.count = self.body_bytes = self.taken_count = self.skipped_count = self._skipped_bytes = 0
        self.head_changed = True

    # Paging

    def read_ahead(self) -> None:
        """`load` before anyone waits for it, unless a single message is more than its share of the cache."""
        if self._message_weight <= self._read_bytes:
            self.load()

    def load(self) -> None:
        """Read more if the messages in memory are running out."""
        if self._loading:
            return
        if self._requeued.offsets:
            if self.head() is None:
                self._load(self._requeued.first_on_disk, None)
        elif len(self._ready) <= self._read_ahead_at and self._next_load < self.stream.next_offset:
            if self._offsets_on_disk(1):
                self._load(self._offsets_on_disk, self._next_load)
            else:
                self._join_tail()
                self._changed()

    def _offsets_on_disk(self, count_max: int) -> list[int]:
        offsets = self.stream.live_offsets(self._next_load, count_max)
        return offsets[: bisect_left(offsets, self._tail[0].offset)] if self._tail else offsets

    def _join_tail(self) -> None:
        self._ready.extend(self._tail)
        self._tail.clear()
        self._next_load = self.stream.next_offset

    def _load(self, find_offsets: Callable[[int], list[int]], start: int | None) -> None:
        """Read the messages from `start` on, or with None the requeued ones."""

        def loaded(entries: list[Entry]) -> None:
            self._loading, self._idle_weight = False, None
            deliveries = [Delivery(self.stream, *entry) for entry in entries if entry[0] not in self.in_flight]
            if start is None:
                requeued = self._requeued
                requeued.in_memory.update((each.offset, each) for each in deliveries if each.offset in requeued.offsets)
            elif start == self._next_load and entries:  # else a purge or a sweep came between
                self._ready += deliveries
                self._next_load = entries[-1][0] + 1
                if not self._offsets_on_disk(1):
                    self._join_tail()
            self._read_ahead_at = len(entries) // 2
            self._cache.users[self] = None
            self._changed()
            if size := weight([message for _, message in entries]):
                self._message_weight = size // len(entries)
                self._cache.charge(size)

        def retry() -> None:
            self._loading = False
            self._changed()

        self._loading = True
        size = self._read_bytes = self._cache.read_ahead_bytes(self)
        offsets = find_offsets(min(size // self._message_weight, _READ_COUNT_MAX) or 1)
        self._context.store.read(self.stream, offsets, size, loaded, lambda error: self._read_failed(error, retry))

    def _unshed_in_flight(self) -> list[Delivery]:
        unshed = []
        for delivery in reversed(self.in_flight.values()):  # each shedding empties all, so the rest are newest
            if not delivery.message.payload:
                break
            unshed.append(delivery)
        return unshed

    def weigh(self) -> int:
        if self._idle_weight is not None and not self.busy:
            return self._idle_weight
        parts = self._requeued.in_memory.values(), self._ready, self._tail, self._unshed_in_flight()
        size = weight([each.message for part in parts for each in part])
        self._idle_weight = None if self.in_flight else size
        return size

    def _shed_in_flight(self) -> None:
        for delivery in self._unshed_in_flight():
            delivery.message = replace(delivery.message, payload=b"", extra_keys=())

    def _unload(self) -> None:
        self._next_load = self._front
        self._ready.clear()
        self._drop_tail()

    def _drop_tail(self) -> None:
        self._tail.clear()
        self._idle_weight = None

    def shed_all_but_read_ahead(self) -> None:
        self._shed_in_flight()
        self._drop_tail()

    def shed_half(self) -> None:
        """The whole tail goes, and counts toward the half."""
        for _ in range((len(self._ready) - len(self._tail)) // 2):
            self._next_load = self._ready.pop().offset
        self.shed_all_but_read_ahead()

    def shed(self) -> None:
        self._shed_in_flight()
        self._requeued.in_memory.clear()
        self._unload()
        self._changed()
