"""Lets a test broker's clock reach the tasks that Celery workers in this process keep for later.

A worker takes a task with a countdown at once, and waits for it on `time.monotonic`. Libraries that move the time of
day, such as time-machine, don't reach that wait, so this reads the worker's timer as `celery inspect scheduled` does.
"""

import math
import time
from collections import defaultdict
from typing import Any

from celery.bootsteps import RUN
from celery.worker import state
from celery.worker.request import Request

from qmesh.broker import Broker, IQueue
from qmesh.net import ChannelFuture
from qmesh.testing.instance import REST_SECONDS_MAX, ControlledInstance

_IMMINENT_SECONDS = 0.05  # The worker's own timer is left to run such a task, or else both might.


class CeleryWorkers:
    def __init__(self) -> None:
        self._queue_names: dict[Any, set[tuple[str, str]]] = {}
        self._advanced_seconds = defaultdict[object, float](float)

    def add(self, worker: Any) -> None:
        with worker.app.connection_for_read() as connection:
            self._queue_names[worker] = {
                (connection.virtual_host, name) for name in worker.app.amqp.queues.consume_from
            }

    def advance(self, instance: ControlledInstance, span_ms: int) -> None:
        """Stop the broker's clock at each task that falls due, until that task and all that it causes have run."""
        while True:
            self._wait_until_idle(instance)
            waits = {
                entry: due - time.monotonic() - self._advanced_seconds[_attempt(entry)]
                for due, entry, _ in self._held()
            }
            first = min(waits, key=waits.__getitem__, default=None)
            is_due = first is not None and waits[first] * 1000 <= span_ms
            if not (is_due or span_ms):
                return
            step_ms = max(math.floor(waits[first] * 1000), 0) if is_due else span_ms
            step_ms = min(step_ms, instance.ms_to_next_deadline(span_ms))  # A dead letter may be a task too.
            instance.advance(step_ms)
            span_ms -= step_ms
            for attempt in set(map(_attempt, waits)):
                self._advanced_seconds[attempt] += step_ms / 1000
            if first is not None and waits[first] * 1000 < step_ms + 1:
                self._run(first)

    def drop_tasks(self, instance: ControlledInstance) -> None:
        """Let the tasks end that have begun or were prefetched, and forget those that are kept for later."""
        self._wait_until_idle(instance, purge=True)
        self._advanced_seconds.clear()
        for _, entry, worker in self._held():
            entry.cancel()
            entry.args[0].acknowledge()
            state.task_ready(entry.args[0])
            worker.consumer.qos.decrement_eventually()

    def _run(self, entry: Any) -> None:
        """Not on the test's thread, since Celery closes the database connections of the thread that runs a task."""
        if any(each is entry and due > time.monotonic() + _IMMINENT_SECONDS for due, each, _ in self._held()):
            entry.cancel()
            ChannelFuture.in_thread("qmesh-celery", entry).result()

    def _held(self) -> list[tuple[float, Any, Any]]:
        """Each task that is kept for later: when it is due, its timer entry and its worker."""
        return [
            (due, entry, worker)
            for worker in self._queue_names
            for due, _, entry in worker.timer.queue
            if not entry.canceled and entry.args and isinstance(entry.args[0], Request)
        ]

    def _wait_until_idle(self, instance: ControlledInstance, purge: bool = False) -> None:
        """It looks twice, since a task may publish and end just after the broker was found at rest."""
        self._queue_names = {each: names for each, names in self._queue_names.items() if each.blueprint.state == RUN}
        core, deadline = instance.core, time.monotonic() + REST_SECONDS_MAX

        def delivered_if_idle() -> int | None:
            queues = self._queues(core)
            for queue in queues if purge else ():
                queue.purge()
            later = [due for due, _, _ in self._held() if due > time.monotonic() + _IMMINENT_SECONDS]
            is_busy = state.reserved_requests or sum(queue.unsettled_count for queue in queues) > len(later)
            return None if is_busy or any(queue.waiting_count for queue in queues) else core.traffic.delivered

        while self._queue_names:
            delivered = instance.at_rest(delivered_if_idle)
            if delivered is not None and delivered == instance.at_rest(delivered_if_idle):
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"a Celery worker was still busy after {REST_SECONDS_MAX:g} s: let its tasks end")
            time.sleep(0.001)

    def _queues(self, core: Broker) -> list[IQueue]:
        names = set().union(*self._queue_names.values())
        return [queue for queue in core.queues() if (queue.virtual_host.name, queue.name) in names]


def _attempt(entry: Any) -> object:
    """Names one run of a task. It stays the same when a lost connection has the task delivered again."""
    request = entry.args[0]
    return request.id, request.eta
