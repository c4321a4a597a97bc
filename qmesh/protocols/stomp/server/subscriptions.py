"""What a connection receives: SUBSCRIBE, UNSUBSCRIBE, ACK and NACK, and the temporary queues for replies."""

import re
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from qmesh.net import Channel
from qmesh.plugin import BrokerError, Session
from qmesh.protocols.stomp.server.consumer import StompConsumer
from qmesh.protocols.stomp.server.queues import SharedQueues, is_durable, shared_queue, subscription_queue
from qmesh.protocols.stomp.wire.destinations import TEMP_QUEUE, Destination, Kind, checked_name, parse_destination
from qmesh.protocols.stomp.wire.frames import Frame, FrameError, quoted

_MESSAGE_ID = re.compile(r"(?P<prefix>.*\.)(?P<tag>[0-9]{1,18})")


class Subscriptions:
    def __init__(
        self,
        session: Session,
        link: Channel,
        version: str,
        queues: SharedQueues,
        on_stop: Callable[[StompConsumer, BrokerError], object],
    ) -> None:
        self.session_id = f"session-{secrets.token_hex(8)}"
        """Begins each message id, so that an id from a client's earlier connection settles no other message."""
        self._session = session
        self._link = link
        self._version = version
        self._queues = queues
        self._on_stop = on_stop
        self._numbers = count(1)
        self._by_id: dict[str, StompConsumer] = {}
        # After an UNSUBSCRIBE, the session keeps a consumer alive for as long as it has unacknowledged messages.
        self._by_id_prefix: WeakValueDictionary[str, StompConsumer] = WeakValueDictionary()

    def subscribe(self, frame: Frame) -> StompConsumer:
        destination = parse_destination(frame.required("destination"))
        if (subscription_id := _subscription_id(frame)) in self._by_id:
            raise FrameError(f"the subscription {quoted(subscription_id)} exists already: give each its own id")
        if frame.headers.get("selector"):
            raise FrameError("qmesh has no selectors: filter with the key of a /topic, or with a headers exchange")
        priority = frame.integer("x-priority", least=-(2**31), most=2**31 - 1) or 0
        prefetch = frame.integer("prefetch-count", most=2**31 - 1) or 0
        consumer = self._new_consumer(subscription_id, frame.headers.get("ack", "auto"), prefetch)
        if destination.exchange:
            self._bind_and_consume(destination, frame, consumer, priority)
        else:
            if destination.kind is Kind.QUEUE:
                self._queues.ensure(destination.key, shared_queue(destination.key, frame))
            self._session.consume(destination.key, consumer, priority=priority, **_stream_options(frame))
        self._by_id[subscription_id] = consumer
        return consumer

    def unsubscribe(self, frame: Frame) -> None:
        """Its unacknowledged messages can still be settled. With `durable:true`, a topic's queue is deleted."""
        if (consumer := self._by_id.pop(subscription_id := _subscription_id(frame), None)) is None:
            raise FrameError(f"there is no subscription {quoted(subscription_id)}: give the id that SUBSCRIBE had")
        consumer.cancel()
        if consumer.is_topic_subscription and is_durable(frame):
            self._session.delete_queue(consumer.queue.name)

    def settlement(self, frame: Frame) -> Callable[[], None]:
        """Check an ACK or a NACK, and return the function that carries it out."""
        message_id = frame.required("id" if self._version == "1.2" else "message-id")
        match = _MESSAGE_ID.fullmatch(message_id)
        consumer, tag = (self._by_id_prefix.get(match["prefix"]), int(match["tag"])) if match else (None, 0)
        if consumer is None or not consumer.is_unacked(tag):
            raise FrameError(
                f"the message {quoted(message_id)} awaits no {frame.command}: settle each message once, on the "
                "connection that it came by, and not with ack:auto"
            )
        is_ack, should_requeue = frame.command == "ACK", frame.boolean("requeue", True)

        def settle() -> None:
            if not consumer.is_unacked(tag):  # in a transaction, an earlier settlement may have covered it
                return
            if is_ack:
                consumer.ack(tag, consumer.is_cumulative)
            else:
                consumer.nack(tag, consumer.is_cumulative, should_requeue)

        return settle

    def reply_queue(self, temp_queue: str) -> str:
        """The name of the queue behind a `/temp-queue/`. Its first use declares it, and subscribes to it."""
        if temp_queue not in self._by_id:
            consumer = self._new_consumer(checked_name(temp_queue))
            queue = self._session.declare_queue(durable=False, exclusive=True, auto_delete=True)
            self._session.consume(queue.name, consumer)
            self._by_id[temp_queue] = consumer
        return self._by_id[temp_queue].queue.name

    def _new_consumer(self, subscription_id: str, ack_mode: str = "auto", prefetch: int = 0) -> StompConsumer:
        prefix = f"{self.session_id}.{next(self._numbers)}."
        consumer = StompConsumer(self._link, self._version, subscription_id, prefix, self._on_stop, ack_mode, prefetch)
        self._by_id_prefix[prefix] = consumer
        return consumer

    def _bind_and_consume(self, source: Destination, frame: Frame, consumer: StompConsumer, priority: int) -> None:
        session, declaration = self._session, subscription_queue(source, frame)
        is_new = declaration.name not in session.host.queues
        declaration.declare(session)
        try:
            session.bind(source.exchange, declaration.name, source.key)
            session.consume(declaration.name, consumer, priority=priority, **_stream_options(frame))
        except BrokerError:
            if is_new:  # nothing else would ever delete it
                session.delete_queue(declaration.name)
            raise
        consumer.is_topic_subscription = source.kind is Kind.TOPIC


def _stream_options(frame: Frame) -> dict[str, Any]:
    options = {"stream_offset": _stream_offset(frame)}
    if (values := frame.headers.get("x-stream-filter")) is not None:
        options["stream_filter"] = values.split(",")
        options["match_unfiltered"] = frame.boolean("x-stream-match-unfiltered", False)
    return options


def _stream_offset(frame: Frame) -> object:
    """RabbitMQ's forms are `first`, `last`, `next`, `offset=N` and `timestamp=SECONDS`."""
    value = frame.headers.get("x-stream-offset")
    if match := re.fullmatch("offset=([0-9]{1,19})", value or ""):
        return int(match[1])
    if match := re.fullmatch("timestamp=([0-9]{1,11})", value or ""):
        return datetime.fromtimestamp(int(match[1]), UTC)
    return value


def _subscription_id(frame: Frame) -> str:
    """STOMP 1.0 lets the destination stand for the id."""
    has_only_destination = "destination" in frame.headers and "id" not in frame.headers
    subscription_id = checked_name(frame.required("destination" if has_only_destination else "id"))
    if subscription_id.startswith(TEMP_QUEUE):
        raise FrameError(f"the ids that begin with {TEMP_QUEUE} are the broker's: choose another")
    return subscription_id
