"""One handler's RocketMQ consumers, one for each of its event types.

A broker doesn't mark redeliveries. So a worker that is assigned a queue records the first message that it gets there.
If an earlier worker started at the same message, it may have crashed on that one or on one soon after it.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from operator import attrgetter

import attrs
from zope.interface import implementer

from qmesh.bus_names import DUE_MS, FAILURES, HANDLER, LABEL_TYPES_MAX, HandlerLabel
from qmesh.client import BrokerError, CallbackConsumer, InvalidMessageError, MessageQueue, ReceivedMessage
from qmesh.events.backends.rocketmq.crash_counts import CrashCounts
from qmesh.events.backends.rocketmq.layout import Layout, int_property
from qmesh.events.backends.rocketmq.topics import backend_errors
from qmesh.events.envelopes import EventDelivery, Subscription
from qmesh.events.errors import BackendError
from qmesh.events.interfaces import IBackendConsumer
from qmesh.events.threads import start_thread
from qmesh.logs import get_logger
from qmesh.net import EventLoop, current_loop
from qmesh.protocols.rocketmq.wire.codes import Response, SysFlag
from qmesh.protocols.rocketmq.wire.properties import UNTIMED, Property
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX

log = get_logger("qmesh.events")

PREFETCH = 2048  # The queues of both topics share this, so about half of it is for new events.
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
        self, url: str, layout: Layout, counts: CrashCounts, subscriptions: list[Subscription], all_groups: set[str]
    ) -> None:
        self._all_groups = all_groups
        self._handler = subscriptions[0].handler
        self._later_topic = layout.later_topic
        self._counts = counts
        self._assignments: dict[tuple[str, MessageQueue], _Assignment] = {}
        self._types_by_tag = {tag: each.type for each in subscriptions for tag in layout.tags(each)}
        self._consumers_by_type = self._make_consumers(url, layout, subscriptions)
        self._consumers = list(dict.fromkeys(self._consumers_by_type.values()))
        for consumer in self._consumers:
            types = [name for name, each in self._consumers_by_type.items() if each is consumer]
            consumer.label(HandlerLabel(layout.bus, self._handler, tuple(types[:LABEL_TYPES_MAX])))

    def _make_consumers(
        self, url: str, layout: Layout, subscriptions: list[Subscription]
    ) -> dict[str, CallbackConsumer]:
        return {
            subscription.type: CallbackConsumer(
                url,
                group=layout.group_of(subscription),
                topics={layout.events_topic: subscription.type, layout.later_topic: layout.filter(subscription)},
                on_messages=functools.partial(self._received, layout.group_of(subscription)),
                prefetch=PREFETCH,
                commit_interval=COMMIT_SECONDS,
            )
            for subscription in subscriptions
        }

    def start(self, deliver: Callable[[list[EventDelivery]], None]) -> None:
        self._deliver = deliver
        with backend_errors():
            for consumer in self._consumers:
                try:
                    consumer.start()
                except BrokerError as error:
                    if error.code != Response.SUBSCRIPTION_GROUP_NOT_EXIST:
                        raise
                    groups = ", ".join(sorted(self._all_groups))
                    raise BackendError(f"{error}. This worker needs the groups {groups}") from error

    def holds(self, delivery: EventDelivery) -> bool:
        return self._consumers_by_type[delivery.type].holds(delivery.receipt)

    def finish(self, delivery: EventDelivery) -> None:
        self._consumers_by_type[delivery.type].done(delivery.receipt)

    def pause(self) -> None:
        for consumer in self._consumers:
            consumer.pause()

    def close(self) -> None:
        for stopped in [consumer.shutdown_async() for consumer in self._consumers]:
            if error := stopped.exception():
                log.warning("Could not report to the broker, so the last events will run again: %s", error)
        with contextlib.suppress(BackendError), backend_errors():
            for (group, _), assignment in self._assignments.items():
                if assignment.first.buffer is not None:  # Unfinished, but not because of a crash.
                    self._counts.set(_start_key(group, assignment), 0)

    def _received(self, group: str, messages: list[ReceivedMessage]) -> None:
        for queue, run in itertools.groupby(messages, attrgetter("queue")):
            batch = list(run)
            assignment = self._assignments.get((group, queue))
            if assignment is None or assignment.buffer is not batch[0].buffer:
                assignment = self._assignments[group, queue] = _Assignment(batch[0], batch[0].buffer, batch)
                start_thread("count", self._count_start, current_loop(), group, assignment)
            elif assignment.waiting is not None:
                assignment.waiting += batch
            else:
                self._hand_over(group, assignment, batch)

    def _count_start(self, loop: EventLoop, group: str, assignment: _Assignment) -> None:
        key, earlier_starts = _start_key(group, assignment), 0
        try:
            with contextlib.suppress(BackendError), backend_errors():
                self._counts.refresh()
                earlier_starts = self._counts.get(key)
                self._counts.set(key, earlier_starts + 1)
        finally:
            loop.try_execute(self._begin_assignment, group, assignment, SUSPECTS * earlier_starts**2)

    def _begin_assignment(self, group: str, assignment: _Assignment, suspects: int) -> None:
        messages, assignment.waiting, assignment.suspects_left = assignment.waiting or [], None, suspects
        self._hand_over(group, assignment, messages)

    def _hand_over(self, group: str, assignment: _Assignment, messages: list[ReceivedMessage]) -> None:
        due, is_later = [], assignment.first.queue.topic == self._later_topic
        for message in messages:
            record = message.record
            body = _decompressed(message) if record.sys_flag & SysFlag.COMPRESSED else record.body
            delivery = EventDelivery(self._types_by_tag[record.properties[Property.TAGS]], body, 0, message)
            if assignment.suspects_left:
                assignment.suspects_left -= 1
                delivery.suspect_key = _key(group, message)
            if HANDLER in record.properties:
                if record.properties[HANDLER] != self._handler:
                    self.finish(delivery)
                    continue
                delivery.failures = int_property(message, FAILURES)
            elif is_later:
                delivery.failures = int_property(message, FAILURES)
                # Apache's broker rounds a timer down to the second, and before version 5 ignores it.
                early = int_property(message, DUE_MS) / 1000 - time.time() if UNTIMED in message.properties else 0
                if early > 0 and (loop := current_loop()):
                    loop.clock.callLater(early, self._deliver, [delivery])
                    continue
            due.append(delivery)
        if due:
            self._deliver(due)


def _start_key(group: str, assignment: _Assignment) -> str:
    return f"start {_key(group, assignment.first)}"


def _key(group: str, message: ReceivedMessage) -> str:
    queue = message.queue
    return f"{group} {queue.topic} {queue.broker_name} {queue.queue_id} {message.offset}"


def _decompressed(message: ReceivedMessage) -> bytes:
    """A damaged or oversized body is left compressed, and so becomes a dead letter."""
    try:
        body = message.body
    except InvalidMessageError:
        return message.record.body
    return body if 0 < len(body) <= BODY_BYTES_MAX else message.record.body
