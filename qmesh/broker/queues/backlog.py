"""One stream, shared out among consumers.

    settled or in flight, and returned | ready (in memory) | on disk only | tail (in memory)
                                                           ^ _next_load                     ^ stream.next_offset

While consumers keep up, the last two parts are empty and nothing is ever read back. After a `rewind`, the part
on disk also has messages that are in flight, which loading passes over.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import msgspec

from qmesh.broker.cache import OVERHEAD_BYTES, weight
from qmesh.broker.context import Context
from qmesh.broker.message import Message
from qmesh.broker.store import Entry, Stream

if TYPE_CHECKING:
    from qmesh.broker.queues.queue import Queue

_READ_COUNT_MAX = 1024
_offset = attrgetter("offset")


class Delivery(msgspec.Struct, eq=False):
    """A queue's message on its way to a consumer, who must in the end settle, requeue or reject it."""

    backlog: Backlog
    offset: int
    message: Message
    """Use the payload at once: it is emptied if memory runs short while the delivery is unsettled."""
    redelivered: bool = False
    declined_by: tuple[object, ...] = ()
    requeue_count: int = 0

    @property
    def queue(self) -> Queue:
        return self.backlog.queue

    @property
    def is_in_flight(self) -> bool:
        return self.backlog.in_flight.get(self.offset) is self

    @property
    def delivery_count(self) -> int:
        """How often it was requeued. Unless its queue `counts_deliveries`, that is forgotten if it leaves memory."""
        return self.queue.delivery_count(self) if self.queue.counts_deliveries else self.requeue_count


class Backlog:
    def __init__(self, context: Context, queue: Queue, stream: Stream, delivered_below: int) -> None:
        self._context = context
        self._cache = context.cache
        self.queue = queue
        self.stream = stream
        self.count = stream.live_count
        """How many messages wait."""
        self.body_bytes = stream.body_bytes
        """The size of their bodies."""
        self.delivered_below = delivered_below
        self.in_flight: dict[int, Delivery] = {}
        self.counted: set[int] = set()
        """The offsets whose requeues are counted in the store."""
        self.skipped_count = self._skipped_bytes = self._skipped_from = 0
        self.busy = False
        self.head_changed = True
        """Since the dispatcher last saw when the head expires."""
        self._ready: deque[Delivery] = deque()
        self._requeued: list[int] = []  # sorted offsets of requeued messages that are on disk only
        self._unseen: set[int] = set()  # offsets below `delivered_below` that nobody has had after all
        self._tail: list[Delivery] = []
        self._next_load = self._taken_below = stream.first_offset
        self._loading = False
        self._read_ahead_at = 0

    def push(self, messages: Sequence[Message]) -> None:
        """Take in the messages that were just appended to the stream."""
        offset = self.stream.next_offset - len(messages)
        if offset == self._next_load:
            self._next_load = self.stream.next_offset
            keep = self._ready.append
        else:
            keep = self._tail.append
        body_bytes = payload_bytes = 0
        for message in messages:
            keep(Delivery(self, offset, message))
            body_bytes += message.body_bytes
            payload_bytes += len(message.payload)
            offset += 1
        self.count += len(messages)
        self.body_bytes += body_bytes
        self._cache.users[self] = None
        self._cache.charge(payload_bytes + OVERHEAD_BYTES * len(messages))
        self.queue.wake(messages[0].time_ms)

    def head(self) -> Delivery | None:
        """The next message, or None if that has to be loaded first."""
        if not self._ready or (self._requeued and self._requeued[0] < self._ready[0].offset):
            return None
        return self._ready[0]

    def take(self) -> Delivery:
        """Move the head into flight."""
        delivery = self._ready.popleft()
        offset = delivery.offset
        self.in_flight[offset] = delivery
        self.count -= 1
        self.body_bytes -= delivery.message.body_bytes
        self.busy = self.head_changed = True
        if offset >= self._taken_below:
            self._taken_below = offset + 1
        if offset < self.delivered_below:
            delivery.redelivered = self.was_seen(offset)
            self._unseen.discard(offset)
        else:
            self.delivered_below = offset + 1
        return delivery

    def acquire(self, delivery: Delivery) -> bool:
        """Move any waiting message into flight. False if it doesn't wait, or too many would have been passed over."""
        offset, passed_max = delivery.offset, self._context.settings.unsettled_max
        if offset in self.in_flight or not self.stream.is_live(offset):
            return False
        if self.skipped_count and self._skipped_from <= offset < self._taken_below:
            return False
        if offset >= self._taken_below:
            passed = self.stream.live_offsets(self._taken_below, min(offset - self._taken_below, passed_max) + 1)
            del passed[bisect_left(passed, offset) :]
            if passed and len(passed) + max(len(self._requeued), len(self._unseen)) > passed_max:
                return False
            passed = [each for each in passed if each not in self.in_flight]
            self._unseen.update(passed[bisect_left(passed, self.delivered_below) :])
            self._requeued += passed[bisect_left(passed, self._next_load) :]
            self._taken_below = offset + 1
        if offset >= self._next_load:
            del self._tail[: bisect_right(self._tail, offset, key=_offset)]
            self._next_load = offset + 1
        elif (at := bisect_left(self._requeued, offset)) < len(self._requeued) and self._requeued[at] == offset:
            del self._requeued[at]
        else:
            del self._ready[bisect_left(self._ready, offset, key=_offset)]
        self._shed_in_flight()  # it may come without its payload, and those that have theirs must be the newest
        self._ready.appendleft(delivery)
        self.take()
        return True

    def was_seen(self, offset: int) -> bool:
        return offset < self.delivered_below and offset not in self._unseen

    def remove_unacked(self, delivery: Delivery) -> bool:
        """Take a delivery out of flight. False if it isn't in flight, say because its queue is gone."""
        return bool(self.remove_all_unacked((delivery,)))

    def remove_all_unacked(self, deliveries: Iterable[Delivery]) -> dict[int, Message]:
        """`remove_unacked` each, and return the messages of those that were in flight, by offset."""
        in_flight, removed = self.in_flight, {}
        for delivery in deliveries:
            if in_flight.get(offset := delivery.offset) is delivery:
                del in_flight[offset]
                removed[offset] = delivery.message
        return removed

    def reissue(self, delivery: Delivery) -> Delivery:
        """Keep a message in flight under a new delivery, so that the old one can no longer settle or requeue it."""
        successor = self.in_flight[delivery.offset] = msgspec.structs.replace(delivery)
        return successor

    def put_back(self, deliveries: list[Delivery], seen: bool) -> None:
        """Return landed deliveries, given by rising offset, to their places in the order."""
        if not seen:
            self._unseen.update(each.offset for each in deliveries if not each.redelivered)
        self.head_changed = True
        self.count += len(deliveries)
        self.body_bytes += sum(each.message.body_bytes for each in deliveries)
        deliveries = deliveries[: bisect_left(deliveries, self._next_load, key=_offset)]
        self._insert([msgspec.structs.replace(each, redelivered=False) for each in deliveries if each.message.payload])
        if offsets := [each.offset for each in deliveries if not each.message.payload]:
            among = slice(bisect_left(self._requeued, offsets[0]), bisect_left(self._requeued, offsets[-1]))
            self._requeued[among] = sorted(self._requeued[among] + offsets)

    def skip(self, delivery: Delivery) -> None:
        """Land a delivery and remember nothing of it. Its message stays on disk, and waits for a `rewind`."""
        self.remove_unacked(delivery)
        self._skipped_from = min(self._skipped_from, delivery.offset) if self.skipped_count else delivery.offset
        self.skipped_count += 1
        self._skipped_bytes += delivery.message.body_bytes

    def rewind(self) -> None:
        """Go back to the messages that were left. They will count as redelivered."""
        if self.skipped_count:
            self.count += self.skipped_count
            self.body_bytes += self._skipped_bytes
            self.skipped_count = self._skipped_bytes = 0
            self._next_load = self._taken_below = min(self._skipped_from, self._taken_below)
            self.head_changed = True
            self.shed()

    def purge(self) -> int:
        """Settle all that wait, and return how many there were."""
        bounds = [self.stream.first_offset]
        for offset in sorted(self.in_flight):
            bounds += (offset, offset + 1)
        bounds.append(self.stream.next_offset)
        pairs = zip(bounds[::2], bounds[1::2], strict=True)
        bounds = [bound for pair in pairs if pair[0] < pair[1] for bound in pair]
        kept = ((offset, delivery.message) for offset, delivery in self.in_flight.items())
        self._context.store.settle_bounds(self.stream, bounds, kept)
        purged = self.count
        self._forget_waiting()
        return purged

    def abandon(self) -> None:
        self._forget_waiting()
        self.in_flight.clear()
        self._cache.forget(self)

    def _forget_waiting(self) -> None:
        self._ready.clear()
        self._requeued.clear()
        self._unseen.clear()
        self._tail.clear()
        self._next_load = self.stream.next_offset
        self.count = self.body_bytes = self.skipped_count = self._skipped_bytes = 0
        self.head_changed = True

    def _insert(self, deliveries: list[Delivery]) -> None:
        """Merge deliveries, given by rising offset, into those that are ready."""
        if deliveries:
            ready = self._ready
            start, end = (bisect_left(ready, deliveries[at].offset, key=_offset) for at in (0, -1))
            ready.rotate(-start)
            among = [ready.popleft() for _ in range(start, end)]
            ready.extendleft(sorted(among + deliveries, key=_offset, reverse=True))
            ready.rotate(start)

    # Paging

    def read_ahead(self) -> None:
        """Load more if the messages in memory are running out. The queue is woken when they are here."""
        if self._loading or (len(self._ready) > self._read_ahead_at and self.head() is not None):
            return
        if self._requeued:
            self._load(self._requeued[:_READ_COUNT_MAX], None)
        elif self._next_load < self.stream.next_offset:
            if offsets := self._offsets_on_disk(_READ_COUNT_MAX):
                self._load(offsets, self._next_load)
            else:
                self._join_tail()
                self.queue.wake()

    def _offsets_on_disk(self, count_max: int) -> list[int]:
        offsets = self.stream.live_offsets(self._next_load, count_max)
        return offsets[: bisect_left(offsets, self._tail[0].offset)] if self._tail else offsets

    def _join_tail(self) -> None:
        self._ready.extend(self._tail)
        self._tail.clear()
        self._next_load = self.stream.next_offset

    def _load(self, offsets: list[int], start: int | None) -> None:
        def loaded(entries: list[Entry]) -> None:
            self._loading = False
            if start is None:
                self._restore_requeued(entries)
            elif start == self._next_load and entries:  # else a purge or a sweep came between
                self._ready.extend([Delivery(self, *entry) for entry in entries if entry[0] not in self.in_flight])
                self._next_load = entries[-1][0] + 1
                if not self._offsets_on_disk(1):
                    self._join_tail()
            self._read_ahead_at = len(entries) // 2
            self._cache.users[self] = None
            self.queue.wake()
            self._cache.charge(weight(message for _, message in entries))

        def failed(error: Exception) -> None:
            self.queue.read_failed(error, retry)

        def retry() -> None:
            self._loading = False
            self.queue.wake()

        self._loading = True
        size = self._cache.read_ahead_bytes(self)
        self._context.store.read(self.stream, offsets[: size // OVERHEAD_BYTES + 1], size, loaded, failed)

    def _restore_requeued(self, entries: list[Entry]) -> None:
        if entries:
            messages, end = dict(entries), bisect_right(self._requeued, entries[-1][0])
            wanted = self._requeued[:end]
            self._requeued[:end] = [offset for offset in wanted if offset not in messages]
            self._insert([Delivery(self, offset, messages[offset]) for offset in wanted if offset in messages])

    def _unshed_in_flight(self) -> list[Delivery]:
        unshed = []
        for delivery in reversed(self.in_flight.values()):  # each shedding empties all, so the rest are newest
            if not delivery.message.payload:
                break
            unshed.append(delivery)
        return unshed

    def weigh(self) -> int:
        return weight(each.message for part in (self._ready, self._tail, self._unshed_in_flight()) for each in part)

    def _shed_in_flight(self) -> None:
        for delivery in self._unshed_in_flight():
            delivery.message = msgspec.structs.replace(delivery.message, payload=b"")

    def shed(self) -> None:
        self._shed_in_flight()
        offsets = [delivery.offset for delivery in self._ready]
        fresh = bisect_left(offsets, self._taken_below)
        if fresh < len(offsets):
            self._next_load = min(offsets[fresh], self._next_load)
        self._requeued = sorted(self._requeued + offsets[:fresh])
        del self._requeued[bisect_left(self._requeued, self._next_load) :]
        self._ready.clear()
        self._tail.clear()
        self.queue.wake()
