"""Shows a consumer the messages that wait in a queue, without taking them."""

from collections.abc import Callable, Sequence
from functools import partial

from zope.interface import implementer

from qmesh.broker.queues.backlog import Backlog, ReadFailed
from qmesh.broker.queues.interfaces import Declined, Delivery, DeliveryHolder, IConsumer, IQueue, ISubscription
from qmesh.broker.runtime.context import Context
from qmesh.broker.store import Entry
from qmesh.net import LARGE_BYTES

_READ_COUNT_MAX = 256


@implementer(ISubscription)
class Browser(DeliveryHolder):
    """A subscription whose deliveries are not in flight, unless `IQueue.acquire` makes them so.

    It reads from the store, and keeps nothing but its place.
    """

    is_browser = True
    exclusive = is_standing_by = is_throttled = False
    priority = 0

    def __init__(
        self,
        context: Context,
        queue: IQueue,
        backlogs: Sequence[Backlog],
        consumer: IConsumer,
        sees_requeued: bool,
        read_failed: ReadFailed,
        on_cancel: Callable[[], None],
    ) -> None:
        super().__init__(queue)
        self._context = context
        self._sees_requeued = sees_requeued
        self._read_failed = read_failed
        self._on_cancel = on_cancel
        self._next = {backlog: backlog.stream.first_offset for backlog in reversed(backlogs)}
        self._read_count = 16
        self.consumer = consumer
        self.active = True
        self.is_owed_more = False

    def resume(self) -> None:
        if self.is_owed_more or not (self.active and self.consumer.can_take()):
            return
        for backlog, start in self._next.items():
            if offsets := backlog.stream.live_offsets(start, self._read_count):
                self.is_owed_more = True
                context, loaded = self._context, partial(self._show, backlog, start)
                context.store.read(backlog.stream, offsets, context.cache.read_bytes, loaded, self._failed)
                return

    def cancel(self, broker_is_stopping: bool = False) -> None:
        if self.active:
            self.active = False
            self._context.alarm.memory.withdraw(self._retry)
            self._on_cancel()

    def add_highest(self, backlog: Backlog) -> None:
        self._next = {backlog: backlog.stream.first_offset, **self._next}

    def note_requeued(self, backlog: Backlog, offset: int) -> None:
        if self._sees_requeued:
            self._next[backlog] = min(self._next[backlog], offset)

    def _show(self, backlog: Backlog, start: int, entries: list[Entry]) -> None:
        shown, memory = 0, self._context.alarm.memory
        for offset, message in entries if start == self._next[backlog] else ():
            if not (self.active and self.consumer.can_take()):
                break
            if offset not in backlog.in_flight and not self.queue.has_expired(message):
                if message.body_bytes > LARGE_BYTES and not memory.admit_delivery(len(message.payload), self._retry):
                    self.consumer.flush()
                    return
                try:
                    self.consumer.deliver(Delivery(backlog.stream, offset, message, backlog.was_seen(offset), self))
                except Declined:
                    if not self.consumer.can_take():  # so it may want this one later
                        break
            self._next[backlog] = offset + 1
            shown += 1
        self._read_count = min(2 * shown + 1, _READ_COUNT_MAX)
        self.is_owed_more = False
        self.resume()
        self.consumer.flush()

    def _failed(self, error: Exception) -> None:
        self._read_failed(error, self._retry)

    def _retry(self) -> None:
        self.is_owed_more = False
        self.resume()
