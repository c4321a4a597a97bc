"""Works on the head of a queue: hands messages to consumers, and gives up on the expired and the overflowing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from qmesh.broker.context import Context
from qmesh.broker.errors import BrokerError
from qmesh.broker.message import NO_TTL, Message
from qmesh.broker.queues.backlog import Backlog, Delivery
from qmesh.broker.queues.declined import DeclinedMessages, Decliners
from qmesh.broker.queues.subscriptions import Declined, Subscription
from qmesh.broker.scheduler import DelayedCall

if TYPE_CHECKING:
    from qmesh.broker.queues.queue import Queue

_BURST_MAX = 4096  # then other work gets a turn
_NEVER_MS = 2**63
_GETTERS = object()  # what one get declines, the next would too


class Dispatcher:
    def __init__(self, context: Context, queue: Queue) -> None:
        self._context = context
        self._queue = queue
        self._backlogs = queue.backlogs[::-1]
        self._ttl_ms = queue.arguments.message_ttl
        self._getters: deque[tuple[Callable[[Delivery | None], None], Callable[[BrokerError], None]]] = deque()
        self.declined = DeclinedMessages(context, queue, lambda delivery: self.deadline_ms(delivery.message))
        self._woken_ms: int | None = None
        self._running = False
        self._calls: dict[Backlog, DelayedCall] = {}  # for when each head expires

    def wake(self, arrival_ms: int = 0) -> None:
        """Dispatch later in this turn of the loop, once for all that arrived in it."""
        if self._woken_ms is None:
            self._woken_ms = arrival_ms or self._context.scheduler.now_ms()
            self._context.loop.execute(self.dispatch)

    def get(self, done: Callable[[Delivery | None], None], failed: Callable[[BrokerError], None]) -> None:
        self.dispatch()
        self._getters.append((done, failed))
        self.wake()
        self.dispatch()

    @property
    def head_is_on_disk(self) -> bool:
        backlog = self._first_backlog()
        return backlog is not None and backlog.head() is None

    @property
    def has_more_to_do(self) -> bool:
        return self._running or self._woken_ms is not None or self.head_is_on_disk

    def fail_getters(self, error: BrokerError) -> None:
        while self._getters:
            self._getters.popleft()[1](error)

    def _has_ready_consumer_besides(self, decliners: Decliners) -> bool:
        if self._getters and _GETTERS not in decliners:
            return True
        return self._queue.subscriptions.next_besides(decliners) is not None

    def _note_declined(self, delivery: Delivery, decliner: object) -> None:
        others = (each for each in delivery.declined_by if each is _GETTERS or each in self._queue.subscriptions)
        delivery.declined_by = (*others, decliner)
        self._queue.requeue([delivery], counted=False, seen=False)

    def stop(self) -> None:
        self.declined.clear()
        for call in self._calls.values():
            call.cancel()

    def dispatch(self) -> None:
        woken_ms = self._woken_ms
        if woken_ms is None or self._running or self._queue.deleted:
            return
        self._woken_ms = None
        self._running = True
        try:
            if self._getters or self._queue.subscriptions:
                # A TTL of 0 means "only if someone is waiting", so the time spent in this turn doesn't count.
                self._serve(woken_ms)
            self._trim(self._context.scheduler.now_ms() + 1)
        finally:
            self._running = False
        for browser in list(self._queue.browsers):
            browser.resume()

    def _first_backlog(self) -> Backlog | None:
        for backlog in self._backlogs:
            if backlog.count:
                return backlog
        return None

    def deadline_ms(self, message: Message) -> int:
        ttl_ms = self._ttl_ms
        if message.ttl_ms != NO_TTL and (ttl_ms is None or message.ttl_ms < ttl_ms):
            ttl_ms = message.ttl_ms
        return _NEVER_MS if ttl_ms is None else message.time_ms + ttl_ms

    def _serve(self, expired_before_ms: int) -> None:
        queue = self._queue
        subscriptions, unsettled_max = queue.subscriptions, self._context.settings.unsettled_max
        served: dict[Subscription, None] = {}
        declined = self.declined
        is_recalling = declined.held_count > 0
        delivered = 0
        for _ in range(_BURST_MAX):
            is_recalling = is_recalling and declined.recall(self._has_ready_consumer_besides)
            backlog = self._first_backlog()
            if backlog is None or len(backlog.in_flight) >= unsettled_max + declined.held_count:
                while self._getters:
                    self._getters.popleft()[0](None)
                break
            delivery = backlog.head()
            if delivery is None:
                if self._getters or subscriptions.has_ready_consumer():
                    backlog.read_ahead()
                break
            if self._ttl_ms is not None or delivery.message.ttl_ms != NO_TTL or queue.limited:
                # A lone message that fits no limit may still go straight to a waiting consumer.
                overflowing = queue.drops_head and queue.waiting_count > 1 and queue.exceeds_limit()
                if overflowing or self.deadline_ms(delivery.message) < expired_before_ms:
                    if not (queue.dead_letters.can_take or self._has_ready_consumer_besides(())):
                        break
                    queue.dead_letters.dead_letter([backlog.take()], "maxlen" if overflowing else "expired")
                    continue
            if self._getters and _GETTERS not in delivery.declined_by:
                getter = self._getters.popleft()
                try:
                    getter[0](backlog.take())
                    delivered += 1
                except Declined:
                    self._getters.appendleft(getter)
                    self._note_declined(delivery, _GETTERS)
                continue
            subscription = (
                subscriptions.next_besides(delivery.declined_by) if delivery.declined_by else subscriptions.next()
            )
            if subscription is None:
                if not delivery.declined_by:
                    break
                declined.add(backlog.take())
                continue
            served[subscription] = None
            try:
                subscription.consumer.deliver(backlog.take())
                delivered += 1
            except Declined:
                self._note_declined(delivery, subscription)
        else:
            self.wake()
        queue.delivered += delivered
        self._context.traffic.delivered += delivered
        for subscription in served:
            subscription.consumer.flush()
        if served and (backlog := self._first_backlog()) is not None:
            backlog.read_ahead()

    def _trim(self, expired_before_ms: int) -> None:
        queue = self._queue
        if self.declined.held_count:
            queue.dead_letters.dead_letter(self.declined.take_expired(expired_before_ms), "expired")
        while queue.drops_head and queue.exceeds_limit() and queue.dead_letters.can_take:
            backlog = self._first_backlog()
            assert backlog is not None
            if backlog.head() is None:
                backlog.read_ahead()
                break
            queue.dead_letters.dead_letter([backlog.take()], "maxlen")
        for backlog in self._backlogs:
            if backlog.count and (self._ttl_ms is not None or backlog.stream.has_ttls):
                self._expire(backlog, expired_before_ms)

    def _expire(self, backlog: Backlog, expired_before_ms: int) -> None:
        """Expire messages at the head, and set a call for the next. The head is read from disk at most once."""
        if not self._queue.dead_letters.can_take:
            return
        expired = []
        while (head := backlog.head()) is not None and self.deadline_ms(head.message) < expired_before_ms:
            expired.append(backlog.take())
        call = self._calls.get(backlog)
        if head is not None:
            backlog.head_changed = False
            self._calls[backlog] = self._context.scheduler.call_by(call, self.deadline_ms(head.message), self.wake)
        elif backlog.count and (call is None or call.task is None or backlog.head_changed):
            backlog.read_ahead()
        self._queue.dead_letters.dead_letter(expired, "expired")
        if expired:
            self.wake()
