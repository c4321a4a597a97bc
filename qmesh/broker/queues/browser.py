"""Shows a consumer the messages that wait in a queue, without taking them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from qmesh.broker.context import Context
from qmesh.broker.queues.backlog import Backlog, Delivery
from qmesh.broker.queues.subscriptions import Declined, IConsumer
from qmesh.broker.store import Entry

if TYPE_CHECKING:
    from qmesh.broker.queues.queue import Queue

_READ_COUNT_MAX = 256


class Browser:
    """Stands where a `Subscription` would. Its deliveries are not in flight, unless `Queue.acquire` makes them so.

    It reads from the store, and keeps nothing but its place.
    """

    def __init__(self, context: Context, queue: Queue, consumer: IConsumer, sees_requeued: bool) -> None:
        self._context = context
        self._sees_requeued = sees_requeued
        self._next = {backlog: backlog.stream.first_offset for backlog in reversed(queue.backlogs)}
        self._read_count = 16
        self.queue = queue
        self.consumer = consumer
        self.active = True
        self.is_owed_more = False
        """Whether messages are on their way from the store."""

    def resume(self) -> None:
        if self.is_owed_more or not (self.active and self.consumer.can_take()):
            return
        for backlog, start in self._next.items():
            if offsets := backlog.stream.live_offsets(start, self._read_count):
                self.is_owed_more = True
                context, loaded = self._context, partial(self._show, backlog, start)
                context.store.read(backlog.stream, offsets, context.cache.read_bytes, loaded, self._read_failed)
                return

    def cancel(self, broker_is_stopping: bool = False) -> None:
        self.active = False
        self.queue.browsers.pop(self, None)
        self.queue.touch()

    def note_requeued(self, delivery: Delivery) -> None:
        if self._sees_requeued:
            self._next[delivery.backlog] = min(self._next[delivery.backlog], delivery.offset)

    def _show(self, backlog: Backlog, start: int, entries: list[Entry]) -> None:
        shown = 0
        for offset, message in entries if start == self._next[backlog] else ():
            if not (self.active and self.consumer.can_take()):
                break
            if offset not in backlog.in_flight and not self.queue.has_expired(message):
                try:
                    self.consumer.deliver(Delivery(backlog, offset, message, backlog.was_seen(offset)))
                except Declined:
                    if not self.consumer.can_take():  # so it may want this one later
                        break
            self._next[backlog] = offset + 1
            shown += 1
        self._read_count = min(2 * shown + 1, _READ_COUNT_MAX)
        self.is_owed_more = False
        self.resume()
        self.consumer.flush()

    def _read_failed(self, error: Exception) -> None:
        def retry() -> None:
            self.is_owed_more = False
            self.resume()

        self.queue.read_failed(error, retry)
