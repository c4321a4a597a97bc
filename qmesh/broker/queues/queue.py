"""A queue: one backlog for each priority, its consumers, and its limits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
from twisted.logger import Logger

from qmesh.broker.context import READ_RETRY_MS, Context
from qmesh.broker.errors import AccessRefusedError, BrokerError, NotFoundError
from qmesh.broker.message import Message
from qmesh.broker.queues.arguments import QueueArguments
from qmesh.broker.queues.backlog import Backlog, Delivery
from qmesh.broker.queues.browser import Browser
from qmesh.broker.queues.dead_letters import DeadLetters
from qmesh.broker.queues.dispatcher import Dispatcher
from qmesh.broker.queues.subscriptions import IConsumer, Subscription, Subscriptions
from qmesh.broker.scheduler import DelayedCall
from qmesh.broker.store import Stream, Table

if TYPE_CHECKING:
    from qmesh.broker.virtual_host import VirtualHost

_log = Logger()
DELIVERY_COUNTS = Table("returns", tuple[int, int], int)  # stream id, offset -> how often it was requeued


@attrs.frozen(kw_only=True)
class QueueDefinition:
    name: str
    durable: bool = True
    auto_delete: bool = False
    owner: object = None
    """Whoever has it to themselves, if it is exclusive."""
    table: Mapping[str, Any] = attrs.Factory(dict)
    """Its arguments as they were declared."""

    @property
    def survives_restart(self) -> bool:
        return self.durable and self.owner is None


class QueueStats(msgspec.Struct, gc=False):
    waiting: int = 0
    unsettled: int = 0
    stored_bytes: int = 0
    consumers: int = 0
    published: int = 0
    delivered: int = 0
    settled: int = 0


class Queue:
    def __init__(
        self,
        context: Context,
        virtual_host: VirtualHost,
        definition: QueueDefinition,
        arguments: QueueArguments,
        streams: Sequence[Stream],
        delivered_below: Callable[[Stream], int],
    ) -> None:
        self._context = context
        self._store = context.store
        self.virtual_host = virtual_host
        self.name = definition.name
        self.definition = definition
        self.arguments = arguments
        self.deleted = False
        self.limited = arguments.max_length is not None or arguments.max_length_bytes is not None
        self.counts_deliveries = arguments.delivery_limit is not None or arguments.queue_type == "quorum"
        self.backlogs = [Backlog(context, self, stream, delivered_below(stream)) for stream in streams]
        """By rising priority."""
        self.subscriptions = Subscriptions(bool(arguments.single_active_consumer))
        self.browsers: dict[Browser, None] = {}
        self.dead_letters = DeadLetters(context, self)
        self._dispatcher = Dispatcher(context, self)
        self.wake = self._dispatcher.wake
        self.dispatch = self._dispatcher.dispatch
        """Deliver now what would otherwise go out later in this turn of the loop."""
        self.delivered = self.settled = 0
        """Messages since the broker started, as is `published`."""
        self._published_before = sum(stream.next_offset for stream in streams)
        self._expiry: DelayedCall | None = None
        self._read_error: Exception | None = None

    def __str__(self) -> str:
        return f"queue {self.name!r} in vhost {self.virtual_host.name!r}"

    def warn(self, format: str, error: Exception) -> None:
        """Log a `reason` that concerns one message of this `queue`, and may concern any number more."""
        self.virtual_host.warn(format, queue=str(self), reason=str(error)[:1000])

    @property
    def published(self) -> int:
        return sum(backlog.stream.next_offset for backlog in self.backlogs) - self._published_before

    @property
    def waiting_count(self) -> int:
        return sum(backlog.count for backlog in self.backlogs) + self._dispatcher.declined.count

    def message_count(self) -> int:
        """How many wait once consumers have had their share and the expired are gone: the figure to tell clients."""
        self.dispatch()
        return self.waiting_count

    @property
    def unsettled_count(self) -> int:
        return sum(len(backlog.in_flight) for backlog in self.backlogs) - self._dispatcher.declined.held_count

    @property
    def stored_bytes(self) -> int:
        return sum(backlog.stream.live_bytes for backlog in self.backlogs)

    def stats(self) -> QueueStats:
        """The counts above in one pass, for monitors: across thousands of queues, each pass misses the CPU's cache."""
        declined = self._dispatcher.declined
        waiting, unsettled, stored_bytes, published = declined.count, -declined.held_count, 0, -self._published_before
        for backlog in self.backlogs:
            waiting += backlog.count
            unsettled += len(backlog.in_flight)
            published += backlog.stream.next_offset
            stored_bytes += backlog.stream.live_bytes
        return QueueStats(
            waiting, unsettled, stored_bytes, len(self.subscriptions), published, self.delivered, self.settled
        )

    # Taking messages in

    def backlog_for(self, message: Message) -> Backlog:
        return self.backlogs[min(message.priority, len(self.backlogs) - 1)]

    def exceeds_limit(self, more_count: int = 0, more_bytes: int = 0) -> bool:
        count_max, bytes_max = self.arguments.max_length, self.arguments.max_length_bytes
        return (count_max is not None and sum(each.count for each in self.backlogs) + more_count > count_max) or (
            bytes_max is not None and sum(each.body_bytes for each in self.backlogs) + more_bytes > bytes_max
        )

    @property
    def drops_head(self) -> bool:
        return self.limited and self.arguments.overflow in (None, "drop-head")

    def refuses(self, message: Message) -> bool:
        return self.limited and not self.drops_head and self.exceeds_limit(1, message.body_bytes)

    # Giving them out

    def subscribe(self, consumer: IConsumer, priority: int = 0, exclusive: bool = False) -> Subscription:
        """Deliveries begin after this call has returned."""
        self.dispatch()
        first = next(iter(self.subscriptions), None)
        if exclusive and self.arguments.single_active_consumer:
            raise AccessRefusedError(f"{self} has a single active consumer, so none can be exclusive")
        if first is not None and (exclusive or first.exclusive):
            raise AccessRefusedError(f"{self} in exclusive use")
        subscription = Subscription(self, consumer, priority, exclusive)
        self.subscriptions.add(subscription)
        self._dispatcher.declined.recall_all()
        self.touch()
        self.wake()
        return subscription

    def browse(self, consumer: IConsumer, sees_requeued: bool = False) -> Browser:
        """Show messages without taking them. If it `sees_requeued`, it goes back to each one that is requeued."""
        browser = Browser(self._context, self, consumer, sees_requeued)
        self.browsers[browser] = None
        self.touch()
        self.wake()
        return browser

    def acquire(self, delivery: Delivery) -> bool:
        """Put what a browser was shown in flight, if it still waits."""
        if self.deleted or self.has_expired(delivery.message) or not delivery.backlog.acquire(delivery):
            return False
        self.wake()
        return True

    def has_expired(self, message: Message) -> bool:
        return self._dispatcher.deadline_ms(message) < self._context.scheduler.now_ms()

    @property
    def has_more_coming(self) -> bool:
        return self.waiting_count > 0 and self._dispatcher.has_more_to_do

    def would_deliver_at_once(self) -> bool:
        return not self.message_count() and self.subscriptions.has_ready_consumer()

    def unsubscribe(self, subscription: Subscription) -> None:
        self.subscriptions.remove(subscription)
        if self.definition.auto_delete and not self.subscriptions:
            self.virtual_host.remove_queue(self)
        else:
            if not self.subscriptions:
                self._dispatcher.declined.recall_all()
            self.touch()
            self.wake()

    def get(self, done: Callable[[Delivery | None], None], failed: Callable[[BrokerError], None]) -> None:
        """Take one message, if there is one. Calls back before it returns, unless the message is on disk only.

        `done` may raise `Declined`, to be called again with the next. Later gets pass over that message too.
        """
        self.touch()
        if self._read_error is not None and self._dispatcher.head_is_on_disk:
            failed(BrokerError(str(self._read_error)))
        else:
            self._dispatcher.get(done, failed)

    def read_failed(self, error: Exception, retry: Callable[[], None]) -> None:
        """The queue waits at a message that can't be read, rather than skip it."""

        def try_again() -> None:
            self._read_error = None
            retry()

        _log.critical("Deliveries from {queue} have stopped: {error}", queue=self, error=error)
        self._read_error = error
        self._dispatcher.fail_getters(BrokerError(str(error)))
        self._context.scheduler.call_later(READ_RETRY_MS, try_again)

    # Hearing back. These take deliveries of this queue, and ignore any that are no longer in flight.

    def settle(self, deliveries: Iterable[Delivery]) -> None:
        for backlog, group in groupby(deliveries, attrgetter("backlog")):
            was_full = len(backlog.in_flight) >= self._context.settings.unsettled_max
            removed = backlog.remove_all_unacked(group)
            self._store.settle(backlog.stream, removed, removed.items())
            self.settled += len(removed)
            self._context.traffic.settled += len(removed)
            if backlog.counted:
                self._forget_counts(backlog, backlog.counted.intersection(removed))
            if was_full:
                self.wake()

    def requeue(self, deliveries: Iterable[Delivery], counted: bool = True, seen: bool = True) -> None:
        """Put messages back in their old places.

        If not `counted`, it brings them no nearer to a delivery limit. If not `seen`, it doesn't make them redelivered.
        """
        limit = self.arguments.delivery_limit
        exhausted = []
        for backlog, group in _by_backlog(deliveries).items():
            landed = []
            for delivery in sorted(filter(attrgetter("is_in_flight"), set(group)), key=attrgetter("offset")):
                if counted and self.counts_deliveries:
                    returns = self.delivery_count(delivery) + 1
                    if limit is not None and returns > limit:
                        exhausted.append(delivery)
                        continue
                    self._store.put(DELIVERY_COUNTS, (backlog.stream.id, delivery.offset), returns)
                    backlog.counted.add(delivery.offset)
                delivery.requeue_count += counted
                backlog.remove_unacked(delivery)
                landed.append(delivery)
            if landed:
                backlog.put_back(landed, seen)
                for browser in self.browsers:
                    browser.note_requeued(landed[0])
        self.dead_letters.dead_letter(exhausted, "delivery_limit")
        self.wake()

    def reject(self, deliveries: Iterable[Delivery]) -> None:
        """Dead-letter messages, or drop them if the queue has no dead-letter exchange."""
        self.dead_letters.dead_letter(list(deliveries), "rejected")

    def delivery_count(self, delivery: Delivery) -> int:
        count = self._store.table(DELIVERY_COUNTS).get((delivery.backlog.stream.id, delivery.offset), 0)
        return count

    # Its life

    def touch(self) -> None:
        """Note a use, which puts off `x-expires`."""
        if self._expiry is not None:
            self._expiry.cancel()
        if self.arguments.expires is not None and not (self.subscriptions or self.browsers or self.deleted):
            self._expiry = self._context.scheduler.call_later(self.arguments.expires, self._expire)

    def _expire(self) -> None:
        if self.waiting_count:
            self.virtual_host.warn(
                "Deleted {queue} with {count} messages, since it was unused for its x-expires of {expires} ms",
                queue=str(self),
                count=self.waiting_count,
                expires=self.arguments.expires,
            )
        self.virtual_host.remove_queue(self)

    def purge(self) -> int:
        """Drop the waiting messages, and return how many there were."""
        self.dispatch()
        self._dispatcher.declined.recall_all()
        purged = sum(backlog.purge() for backlog in self.backlogs)
        self._forget_settled_counts()
        self.wake()
        return purged

    def destroy(self) -> None:
        """Only for `VirtualHost.remove_queue`."""
        self.stop()
        for backlog in self.backlogs:
            self._store.drop_stream(backlog.stream)
        self._forget_settled_counts()
        self._dispatcher.fail_getters(NotFoundError(f"no {self}"))
        for subscription in list(self.subscriptions):
            self.subscriptions.remove(subscription)
            self._context.loop.execute(subscription.consumer.cancelled)
        for browser in list(self.browsers):
            browser.cancel()
            self._context.loop.execute(browser.consumer.cancelled)

    def stop(self) -> None:
        self.deleted = True
        self.touch()
        self._dispatcher.stop()
        for backlog in self.backlogs:
            backlog.abandon()

    def _forget_settled_counts(self) -> None:
        for backlog in self.backlogs:
            self._forget_counts(backlog, {each for each in backlog.counted if not backlog.stream.is_live(each)})

    def _forget_counts(self, backlog: Backlog, offsets: set[int]) -> None:
        for offset in offsets:
            backlog.counted.remove(offset)
            self._store.delete(DELIVERY_COUNTS, (backlog.stream.id, offset))


def _by_backlog(deliveries: Iterable[Delivery]) -> dict[Backlog, list[Delivery]]:
    groups: dict[Backlog, list[Delivery]] = {}
    for backlog, group in groupby(deliveries, attrgetter("backlog")):
        groups.setdefault(backlog, []).extend(group)
    return groups


def settle(deliveries: Iterable[Delivery]) -> None:
    """`Queue.settle` for deliveries from any queues."""
    for backlog, group in _by_backlog(deliveries).items():
        backlog.queue.settle(group)


def requeue(deliveries: Iterable[Delivery], counted: bool = True, seen: bool = True) -> None:
    for backlog, group in _by_backlog(deliveries).items():
        backlog.queue.requeue(group, counted, seen)


def reject(deliveries: Iterable[Delivery]) -> None:
    for backlog, group in _by_backlog(deliveries).items():
        backlog.queue.reject(group)
