"""An ordered handler's consumer. It reads each of its queues for all of the handler's types, under a lock.

A key's events share a queue of the events topic. One that was delayed or replayed arrives in the other topic, whose
queues may be another worker's, so it is forwarded to its key's queue and takes its turn there.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from zope.interface import implementer

from qmesh.client import CallbackConsumer, Message
from qmesh.client.rocketmq.locking import LockingConsumer
from qmesh.events import codec
from qmesh.events.backends.rocketmq.consumer import COMMIT_SECONDS, RocketMQConsumer, log
from qmesh.events.backends.rocketmq.crash_counts import CrashCounts
from qmesh.events.backends.rocketmq.layout import Layout
from qmesh.events.envelopes import Envelope, EventDelivery, Subscription
from qmesh.events.errors import BackendError
from qmesh.events.interfaces import IOrderedConsumer
from qmesh.net import ChannelFuture, EventLoop, current_loop

PREFETCH = 4096  # Events that wait behind a retry count too.
FORWARD_AGAIN_SECONDS = 1.0


@implementer(IOrderedConsumer)
class OrderedConsumer(RocketMQConsumer):
    def __init__(
        self,
        url: str,
        layout: Layout,
        counts: CrashCounts,
        subscriptions: list[Subscription],
        all_groups: set[str],
        send: Callable[[Envelope, Message], ChannelFuture[None]],
    ) -> None:
        super().__init__(url, layout, counts, subscriptions, all_groups)
        self.url = url
        self._layout = layout
        self._send = send

    def _make_consumers(
        self, url: str, layout: Layout, subscriptions: list[Subscription]
    ) -> dict[str, CallbackConsumer]:
        group = layout.lock_group(self._handler)
        self._locking = LockingConsumer(
            url,
            group=group,
            topics=[layout.events_topic, layout.later_topic],
            groups_by_tag={tag: layout.group_of(each) for each in subscriptions for tag in layout.tags(each)},
            on_messages=functools.partial(self._received, group),
            prefetch=PREFETCH,
            commit_interval=COMMIT_SECONDS,
        )
        return {subscription.type: self._locking for subscription in subscriptions}

    def start(self, deliver: Callable[[list[EventDelivery]], None]) -> None:
        super().start(functools.partial(self._route, deliver))

    def begin(self, delivery: EventDelivery) -> bool:
        return self._locking.begin(delivery.receipt)

    def suspend(self, delivery: EventDelivery) -> None:
        self._locking.suspend(delivery.receipt)

    def _route(self, deliver: Callable[[list[EventDelivery]], None], deliveries: list[EventDelivery]) -> None:
        loop, in_turn = current_loop(), []
        assert loop is not None
        for delivery in deliveries:
            if delivery.receipt.queue.topic == self._later_topic and (key := codec.key_of(delivery.body)) is not None:
                self._forward(loop, delivery, key)
            else:
                in_turn.append(delivery)
        if in_turn:
            deliver(in_turn)

    def _forward(self, loop: EventLoop, delivery: EventDelivery, key: str) -> None:
        def try_again(error: BaseException) -> None:
            log.warning("Cannot pass an event of %s to its key's queue, and will keep trying: %s", self._handler, error)
            loop.schedule(FORWARD_AGAIN_SECONDS, self._forward, loop, delivery, key)

        def settle(sent: Future[None]) -> None:
            if error := sent.exception():
                try_again(error)
            else:
                self.finish(delivery)

        if self.holds(delivery):
            envelope = Envelope(delivery.type, delivery.body, self._handler, delivery.failures, key)
            try:
                self._send(envelope, self._layout.forwarded(envelope)).add_done_callback(settle)
            except BackendError as error:
                try_again(error)
