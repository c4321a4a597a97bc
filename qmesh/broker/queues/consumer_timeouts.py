"""`x-consumer-timeout`: takes messages back from a consumer that leaves one unsettled for too long."""

from collections.abc import Sequence
from typing import cast

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.queues.backlog import Backlog
from qmesh.broker.queues.interfaces import Delivery, DeliveryHolder, IQueue, ISubscription
from qmesh.broker.runtime.scheduler import DelayedCall, Scheduler

_CHECK_INTERVAL_MS_MIN = 100


class ConsumerTimeouts:
    """It has one timer, for the oldest delivery, and none while nothing is in flight."""

    def __init__(self, scheduler: Scheduler, queue: IQueue, backlogs: Sequence[Backlog], own: DeliveryHolder) -> None:
        self._scheduler = scheduler
        self._queue = queue
        self._backlogs = backlogs
        self._own = own
        self._call: DelayedCall | None = None
        self._timeout_ms: int | None = None  # the one that the call was set for

    def note_deliveries(self, timeout_ms: int) -> None:
        if (self._call is None or timeout_ms != self._timeout_ms) and any(each.in_flight for each in self._backlogs):
            self.stop()
            self._call = self._scheduler.call_later(min(timeout_ms, _CHECK_INTERVAL_MS_MIN), self._check)
            self._timeout_ms = timeout_ms

    def stop(self) -> None:
        if self._call is not None:
            self._call.cancel()
            self._call = None

    def _check(self) -> None:
        self._call = None
        if (timeout_ms := self._queue.arguments.consumer_timeout) is None:
            return
        now_ms, waits_ms = self._scheduler.monotonic_ms(), []
        overdue: dict[DeliveryHolder, list[Delivery]] = {}
        for backlog in self._backlogs:
            for delivery in backlog.in_flight.values():  # oldest first
                if delivery.holder is self._own or delivery.taken_ms is None:
                    continue
                if (wait_ms := delivery.taken_ms + timeout_ms - now_ms) > 0:
                    waits_ms.append(wait_ms)
                    break
                overdue.setdefault(delivery.holder, []).append(delivery)
        if waits_ms:
            self._call = self._scheduler.call_later(max(min(waits_ms), _CHECK_INTERVAL_MS_MIN), self._check)
        for holder, deliveries in overdue.items():
            self._time_out(holder, deliveries, timeout_ms)

    def _time_out(self, holder: DeliveryHolder, deliveries: list[Delivery], timeout_ms: int) -> None:
        error = PreconditionFailedError(
            f"delivery acknowledgement from {self._queue} timed out after {timeout_ms} ms: "
            "acknowledge sooner, or raise the queue's consumer timeout"
        )
        self._queue.warn("Took messages back from a consumer of {queue}: {reason!r}", error)
        if ISubscription.providedBy(holder):
            cast(ISubscription, holder).consumer.timed_out(error)
        self._queue.requeue(deliveries)  # those of a get have no consumer to give them back
