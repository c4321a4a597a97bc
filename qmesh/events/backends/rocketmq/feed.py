"""One handler's consumers: one for each of its event types."""

import functools
import time
from collections.abc import Callable, Iterable

from zope.interface import implementer

from qmesh.client import CallbackConsumer, ReceivedMessage
from qmesh.events.backends.rocketmq.layout import DUE_MS, FAILURES, Layout, number
from qmesh.events.backends.rocketmq.topics import backend_errors
from qmesh.events.interfaces import IFeed
from qmesh.events.parcels import Delivery, Subscription
from qmesh.logs import get_logger
from qmesh.net import current_loop

log = get_logger("qmesh.events")

PREFETCH = 1024
COMMIT_SECONDS = 0.05


@implementer(IFeed)
class RocketMQFeed:
    def __init__(self, url: str, layout: Layout, subscriptions: Iterable[Subscription]) -> None:
        self._later_topic = layout.later_topic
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

    def start(self, deliver: Callable[[list[Delivery]], None]) -> None:
        self._deliver = deliver
        with backend_errors():
            for consumer in self._consumers.values():
                consumer.start()

    def holds(self, delivery: Delivery) -> bool:
        return self._consumers[delivery.type].holds(delivery.receipt)

    def finish(self, delivery: Delivery) -> None:
        self._consumers[delivery.type].done(delivery.receipt)

    def pause(self) -> None:
        for consumer in self._consumers.values():
            consumer.pause()

    def close(self) -> None:
        for stopped in [consumer.shutdown_async() for consumer in self._consumers.values()]:
            if error := stopped.exception():
                log.warning("Could not report to the broker, so the last events will run again: %s", error)

    def _received(self, event_type: str, messages: list[ReceivedMessage]) -> None:
        due = []
        for message in messages:
            if message.queue.topic != self._later_topic:
                due.append(Delivery(event_type, message.body, 0, message))
                continue
            delivery = Delivery(event_type, message.body, number(message, FAILURES), message)
            # Apache's broker rounds a timer down to the second, and before version 5 ignores it.
            if (early := number(message, DUE_MS) / 1000 - time.time()) > 0 and (loop := current_loop()):
                loop.clock.callLater(early, self._deliver, [delivery])
            else:
                due.append(delivery)
        if due:
            self._deliver(due)
