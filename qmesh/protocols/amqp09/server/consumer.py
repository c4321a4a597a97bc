"""A basic.consume: the core's deliveries, as frames."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from zope.interface import implementer

from qmesh.broker import (
    Amendment,
    Codecs,
    Declined,
    Delivery,
    IConsumer,
    Queue,
    UnconvertibleError,
    settle,
)
from qmesh.protocols.amqp09.server.codec import FORMAT, check_fits_a_frame
from qmesh.protocols.amqp09.server.errors import precondition_failed
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.errors import AmqpError
from qmesh.protocols.amqp09.wire.payloads import DeliveryEncoder
from qmesh.protocols.formats import AMQP_0_9_1

if TYPE_CHECKING:
    from qmesh.protocols.amqp09.server.channel import AmqpChannel

Unsettled = tuple[int, Delivery, "Consumer | None"]
"""A delivery tag, what it names, and who got it, unless basic.get did."""

Verdict = Callable[[list[Delivery]], None]
"""The core's `settle`, `requeue` or `reject`."""

UNLIMITED = 2**29


def payload_for(delivery: Delivery, codecs: Codecs) -> bytes:
    """What an AMQP client gets of a delivery. Raises `Declined` if there is none that could take it."""
    try:
        message = codecs.convert(delivery.message, AMQP_0_9_1.id)
        if delivery.redelivered and delivery.queue.counts_deliveries:
            message = codecs.amend(message, Amendment(headers={"x-delivery-count": delivery.delivery_count}))
        check_fits_a_frame(message.payload)
    except UnconvertibleError as error:
        raise Declined.as_unfit(delivery, error) from None
    return message.payload


@implementer(IConsumer)
class Consumer:
    def __init__(self, channel: AmqpChannel, queue: Queue, method: m.BasicConsume) -> None:
        priority = method.arguments.get("x-priority", 0)
        if type(priority) is not int:
            raise precondition_failed(f"invalid arg 'x-priority' for {queue}: expected a whole number")
        self._channel = channel
        self._deliveries = channel.deliveries
        self._flow = channel.flow
        self._link = channel.flow.link
        self._encode = DeliveryEncoder(channel.number, method.consumer_tag, channel.terms.frame_bytes_max).encode
        self._no_ack = method.no_ack
        self._no_local = method.no_local and channel.terms.follows_qpid
        self._done_with: list[Delivery] = []
        self.tag = method.consumer_tag
        self.unsettled_count = 0
        self.subscription = queue.subscribe(self, priority, method.exclusive)

    def stop(self, broker_is_stopping: bool = False) -> None:
        self.subscription.cancel(broker_is_stopping)

    def can_take(self) -> bool:
        deliveries = self._deliveries
        return (
            self._link.is_writable
            and deliveries.is_flowing
            and (
                self._no_ack
                or (
                    self.unsettled_count < deliveries.consumer_prefetch
                    and deliveries.prefetched < deliveries.channel_prefetch
                    and deliveries.byte_credit > 0
                )
            )
        )

    def deliver(self, delivery: Delivery) -> None:
        message, deliveries = delivery.message, self._deliveries
        if self._no_local and message in self._channel.connection.own_messages:
            self._pass_over(delivery)
            return
        tag = deliveries.last_tag + 1
        try:
            is_as_stored = message.format == FORMAT and not delivery.redelivered
            payload = message.payload if is_as_stored else payload_for(delivery, self._channel.broker.codecs)
            frames = self._encode(tag, delivery.redelivered, payload)
        except AmqpError as error:
            payload_for(delivery, self._channel.broker.codecs)  # passes over it if no frame_max would do
            deliveries.is_flowing = False
            self._channel.broker.loop.execute(self._fail, error)
            raise Declined from None
        deliveries.last_tag = tag
        if self._no_ack:
            self._done_with.append(delivery)
        else:
            deliveries.unsettled[tag] = (tag, delivery, self)
            deliveries.prefetched += 1
            deliveries.byte_credit -= message.body_bytes
            self.unsettled_count += 1
        self._flow.write(frames)

    def flush(self) -> None:
        self._flow.flush()
        if self._done_with:
            done_with, self._done_with = self._done_with, []
            settle(done_with)

    def cancelled(self) -> None:
        if self._channel.is_waiting:  # perhaps to answer the delete, and py-amqp fails if the cancel comes first
            self._channel.broker.when_synced(self._announce_cancel)
        else:
            self._announce_cancel()

    def _announce_cancel(self) -> None:
        channel = self._channel
        if self._deliveries.forget(self) and channel.terms.understands("consumer_cancel_notify"):
            channel.send(m.BasicCancel(self.tag, nowait=True))
            self._flow.flush()

    def _pass_over(self, delivery: Delivery) -> None:
        """A message from this very connection is left for others, or dropped if there can be none."""
        if delivery.queue.definition.owner is None and not self.subscription.exclusive:
            raise Declined
        self._done_with.append(delivery)

    def _fail(self, error: AmqpError) -> None:
        self._channel.fail(error, m.BasicDeliver)
        self._channel.connection.catch_up()
