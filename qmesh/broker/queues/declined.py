"""Messages that no consumer at hand would take. They wait aside, so that they block nothing behind them."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain

from qmesh.broker.queues.backlog import Backlog
from qmesh.broker.queues.interfaces import Delivery, IQueue
from qmesh.broker.runtime.context import Context
from qmesh.broker.runtime.scheduler import DelayedCall

Decliners = tuple[object, ...]


class DeclinedMessages:
    """The first `unsettled_max` are held in flight. Later ones are left on disk until those have gone."""

    def __init__(self, context: Context, queue: IQueue, backlogs: Sequence[Backlog]) -> None:
        self._context = context
        self._queue = queue
        self._backlogs = backlogs
        self._held: dict[Decliners, deque[Delivery]] = {}
        self._call: DelayedCall | None = None
        self.held_count = 0

    def add(self, backlog: Backlog, delivery: Delivery) -> None:
        if self.held_count < self._context.settings.unsettled_max:
            self._held.setdefault(delivery.declined_by, deque()).append(delivery)
            self.held_count += 1
        else:
            backlog.skip(delivery)

    def first_times_ms(self) -> list[int]:
        """When the first message of each set of decliners was stored."""
        return [deliveries[0].message.time_ms for deliveries in self._held.values()]

    def recall(self, has_ready_consumer_besides: Callable[[Decliners], bool]) -> bool:
        """Return one message to its place, if someone who hasn't declined it can take it now."""
        for decliners in self._held:
            if has_ready_consumer_besides(decliners):
                self._queue.requeue([self._pop(decliners)], counted=False, seen=False)
                return True
        return False

    def recall_all(self) -> None:
        if self._held:
            held = self._held
            self.clear()
            self._queue.requeue(chain.from_iterable(held.values()), counted=False, seen=False)
            self._rewind()

    def take_expired(self, expired_before_ms: int, count_max: int) -> list[Delivery]:
        """Also sets a call for the next. As in the queue, a message expires once those before it have gone."""
        expired: list[Delivery] = []
        deadline_ms = self._queue.arguments.deadline_ms
        for decliners, deliveries in list(self._held.items()):
            while deliveries and deadline_ms(deliveries[0].message) < expired_before_ms and len(expired) < count_max:
                expired.append(self._pop(decliners))
        if self._held:
            due_ms = min(deadline_ms(deliveries[0].message) for deliveries in self._held.values())
            self._call = self._context.scheduler.call_by(self._call, due_ms, self._queue.wake)
        return expired

    def clear(self) -> None:
        self._held, self.held_count = {}, 0
        if self._call is not None:
            self._call.cancel()

    def _pop(self, decliners: Decliners) -> Delivery:
        delivery = self._held[decliners].popleft()
        self.held_count -= 1
        if not self._held[decliners]:
            del self._held[decliners]
        if not self._held:
            self._rewind()
        return delivery

    def _rewind(self) -> None:
        for backlog in self._backlogs:
            backlog.rewind()
