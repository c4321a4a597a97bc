"""One handler's RocketMQ consumers, one for each of its event types.

A broker doesn't mark redeliveries. So a worker that is assigned a queue records the first message that it gets there.
If an earlier worker started at the same message, it may have crashed on that one or on one soon after it.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable

import attrs
from zope.interface import implementer

from qmesh.client import BrokerError, CallbackConsumer, InvalidMessageError, MessageQueue, ReceivedMessage
from qmesh.events.backends.rocketmq.crash_counts import CrashCounts
from qmesh.events.backends.rocketmq.layout import DUE_MS, FAILURES, Layout, int_property
from qmesh.events.backends.rocketmq.topics import backend_errors
from qmesh.events.envelopes import EventDelivery, Subscription
from qmesh.events.errors import BackendError
from qmesh.events.interfaces import IBackendConsumer
from qmesh.events.threads import start_thread
from qmesh.logs import get_logger
from qmesh.net import EventLoop, current_loop
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.properties import UNTIMED
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX

log = get_logger("qmesh.events")

PREFETCH = 1024
COMMIT_SECONDS = 0.05
SUSPECTS = 64
"""How many of a queue's events are suspects after one repeated start. Further repeats widen that."""


@attrs.define
class _Assignment:
    """One period of holding a queue. Its messages wait until the start has been recorded."""

    first: ReceivedMessage
    buffer: object
    waiting: list[ReceivedMessage] | None
    suspects_left: int = 0


@implementer(IBackendConsumer)
class RocketMQConsumer:
    def __init__(
        self, url: str, layout: Layout, counts: CrashCounts, subscriptions: Iterable[Subscription], all_groups: set[str]
    ) -> None:
        self._all_groups = all_groups
        self._later_topic = layout.later_topic
        self._counts = counts
        self._assignments: dict[tuple[str, MessageQueue], _Assignment] = {}
        self._consumers = {
            subscription.type: CallbackConsumer(
                url,
                group=layout.group(subscription),
                topics={layout.events_topic: subscription.type, layout.later_topic: layout.filter(subscription)},
                on_messages=functools.partial(self._received, subscription.type),
                prefetch=PREFETCH,
                commit_interval=COMMIT_SECONDS,
            )
            for subscription in subscriptions
        }

    def start(self, deliver: Callable[[list[EventDelivery]], None]) -> None:
        self._deliver = deliver
        with backend_errors():
            for consumer in self._consumers.values():
                try:
                    consumer.start()
                except BrokerError as error:
                    if error.code != Response.SUBSCRIPTION_GROUP_NOT_EXIST:
                        raise
                    groups = ", ".join(sorted(self._all_groups))
                    raise BackendError(f"{error}. This worker needs the groups {groups}") from error

    def holds(self, delivery: EventDelivery) -> bool:
        return self._consumers[delivery.type].holds(delivery.receipt)

    def finish(self, delivery: EventDelivery) -> None:
        self._consumers[delivery.type].done(delivery.receipt)

    def pause(self) -> None:
        for consumer in self._consumers.values():
            consumer.pause()

    def close(self) -> None:
        for stopped in [consumer.shutdown_async() for consumer in self._consumers.values()]:
            if error := stopped.exception():
                log.warning("Could not report to the broker, so the last events will run again: %s", error)
        with contextlib.suppress(BackendError), backend_errors():
            for (event_type, _), assignment in self._assignments.items():
                if assignment.first.buffer is not None:  # Unfinished, but not because of a crash.
                    self._counts.set(self._start_key(event_type, assignment), 0)

    def _received(self, event_type: str, messages: list[ReceivedMessage]) -> None:
        for queue, run in itertools.groupby(messages, lambda message: message.queue):
            batch = list(run)
            assignment = self._assignments.get((event_type, queue))
            if assignment is None or assignment.buffer is not batch[0].buffer:
                assignment = self._assignments[event_type, queue] = _Assignment(batch[0], batch[0].buffer, batch)
                start_thread("count", self._count_start, current_loop(), event_type, assignment)
            elif assignment.waiting is not None:
                assignment.waiting += batch
            else:
                self._hand_over(event_type, assignment, batch)

    def _count_start(self, loop: EventLoop, event_type: str, assignment: _Assignment) -> None:
        key, earlier_starts = self._start_key(event_type, assignment), 0
        try:
            with contextlib.suppress(BackendError), backend_errors():
                self._counts.refresh()
                earlier_starts = self._counts.get(key)
                self._counts.set(key, earlier_starts + 1)
        finally:
            loop.try_execute(self._begin_assignment, event_type, assignment, SUSPECTS * earlier_starts**2)

    def _begin_assignment(self, event_type: str, assignment: _Assignment, suspects: int) -> None:
        messages, assignment.waiting, assignment.suspects_left = assignment.waiting or [], None, suspects
        self._hand_over(event_type, assignment, messages)

    def _hand_over(self, event_type: str, assignment: _Assignment, messages: list[ReceivedMessage]) -> None:
        due = []
        for message in messages:
            delivery = EventDelivery(event_type, _body(message), 0, message)
            if assignment.suspects_left:
                assignment.suspects_left -= 1
                delivery.suspect_key = self._key(event_type, message)
            if message.queue.topic == self._later_topic:
                delivery.failures = int_property(message, FAILURES)
                # Apache's broker rounds a timer down to the second, and before version 5 ignores it.
                early = int_property(message, DUE_MS) / 1000 - time.time() if UNTIMED in message.properties else 0
                if early > 0 and (loop := current_loop()):
                    loop.clock.callLater(early, self._deliver, [delivery])
                    continue
            due.append(delivery)
        if due:
            self._deliver(due)

    def _start_key(self, event_type: str, assignment: _Assignment) -> str:
        return f"start {self._key(event_type, assignment.first)}"

    def _key(self, event_type: str, message: ReceivedMessage) -> str:
        queue = message.queue
        return (
            f"{self._consumers[event_type].group} {queue.topic} {queue.broker_name} {queue.queue_id} {message.offset}"
        )


def _body(message: ReceivedMessage) -> bytes:
    """The decompressed body. A damaged or oversized one is left compressed, and so becomes a dead letter."""
    try:
        body = message.body
    except InvalidMessageError:
        return message.record.body
    return body if 0 < len(body) <= BODY_BYTES_MAX else message.record.body
