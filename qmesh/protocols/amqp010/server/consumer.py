"""A message.subscribe: its credit, and the core's deliveries as transfers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from qmesh.broker import (
    AccessRefusedError,
    BaseConsumer,
    BrokerError,
    Declined,
    Delivery,
    NotFoundError,
    PreconditionFailedError,
)
from qmesh.protocols.amqp.lazy_frames import LAZY_BYTES_MIN
from qmesh.protocols.amqp.streams import stream_options
from qmesh.protocols.amqp010.server.errors import check_choice
from qmesh.protocols.amqp010.server.payloads import FORMAT, as_redelivered, split, split_large
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.errors import ErrorCode, SessionError
from qmesh.protocols.amqp010.wire.frames import TransferEncoder

if TYPE_CHECKING:
    from qmesh.protocols.amqp010.server.session import Session

WINDOW_MAX = 250_000  # transfers that one connection has yet to complete
HEAD_POLL_SECONDS = 1

_ENDLESS = 2**62


@attrs.define(eq=False)
class Credit:
    """A subscription's message and byte credit. In window mode, a completed transfer replenishes it."""

    is_window: bool
    messages: int = 0
    bytes: int = 0
    used_messages: int = 0
    used_bytes: int = 0
    bytes_needed: int = 1
    """The size of the next message, once that has proved too large."""

    def replenish(self, size: int) -> None:
        self.used_messages -= 1
        self.used_bytes -= size


class Consumer(BaseConsumer):
    def __init__(self, session: Session, method: m.MessageSubscribe) -> None:
        check_choice("accept-mode", method.accept_mode)
        check_choice("acquire-mode", method.acquire_mode)
        priority = method.arguments.get("x-priority", 0)
        if type(priority) is not int:
            raise PreconditionFailedError(f"x-priority must be a whole number, not {priority!r}")
        auto_ack = method.accept_mode != m.ACCEPT_EXPLICIT
        super().__init__(session.flow.link, method.destination, auto_ack=auto_ack, channel_number=session.channel)
        self._session = session
        self._connection = connection = session.connection
        self._deliveries = session.deliveries
        self._counters = connection.counters
        self._flow = session.flow
        command = m.MessageTransfer(method.destination, method.accept_mode, method.acquire_mode)
        self._encoder = TransferEncoder(session.channel, command, limit=connection.frame_bytes_max)
        self._encode = self._encoder.encode
        self._browses = method.acquire_mode == m.NOT_ACQUIRED
        self._credit = Credit(is_window=True)
        self._is_metered = self._is_polling = False
        queue = session.definitions.readable_queue(method.queue)
        self._no_local = bool(method.arguments.get("x-qpid-no-local") or queue.definition.table.get("no-local"))
        self._is_sole_reader = not self._browses and (method.exclusive or queue in session.broker.connections.claims)
        try:
            if self._browses:
                session.core.browse(queue.name, self, sees_requeued=not auto_ack)
            else:
                options = stream_options(method.arguments)
                session.core.consume(queue.name, self, priority=priority, exclusive=method.exclusive, **options)
        except AccessRefusedError as error:  # the right is checked already, so another consumer is in the way
            raise SessionError(ErrorCode.RESOURCE_LOCKED, str(error)) from None

    # Credit

    @property
    def prefetch_count(self) -> int:
        """The size of its window. Credit that the client has to renew is no prefetch."""
        return self._credit.messages % _ENDLESS if self._credit.is_window else 0

    def set_mode(self, mode: int) -> None:
        check_choice("flow-mode", mode)
        self._credit = Credit(is_window=mode == m.WINDOW)

    def grant(self, unit: int, amount: int) -> None:
        check_choice("unit", unit)
        credit, amount = self._credit, _ENDLESS if amount == m.UNLIMITED else amount
        if unit == m.MESSAGES:
            credit.messages = min(credit.messages + amount, _ENDLESS)
        else:
            credit.bytes = min(credit.bytes + amount, _ENDLESS)
        self._is_metered = min(credit.messages, credit.bytes) < _ENDLESS
        self.resume()

    def clear_credit(self) -> None:
        credit = self._credit
        credit.messages, credit.bytes, credit.bytes_needed = 0, 0, 1
        if not credit.is_window:
            credit.used_messages = credit.used_bytes = 0

    def use_up_credit(self) -> bool:
        """Deliver what there is. False if there may be more, which has to be read from disk or by the client first."""
        self.resume()
        self.queue.dispatch()
        return not self._has_credit() or (self.link.is_writable and not self.subscription.is_owed_more)

    def _has_credit(self) -> bool:
        credit = self._credit
        return credit.used_messages < credit.messages and credit.used_bytes + credit.bytes_needed <= credit.bytes

    # For the core

    def can_take(self) -> bool:
        return self.link.is_writable and self._counters.incomplete < WINDOW_MAX and self._has_credit()

    def deliver(self, delivery: Delivery) -> None:
        message, credit, session = delivery.message, self._credit, self._session
        if self._no_local and message in self._connection.own_messages:
            if not self._is_sole_reader:
                raise Declined
            self.auto_acked.append(delivery)
            return
        is_as_stored = message.format == FORMAT and not delivery.redelivered
        payload = message.payload if is_as_stored else self.convert(delivery, FORMAT).payload
        size = len(payload) - 4
        if credit.used_bytes + size > credit.bytes:
            self._wait_for_bytes(delivery, size)
            return
        credit.bytes_needed = 1
        transfer_id = session.next_id
        session.next_id = transfer_id + 1
        if self._is_metered:
            credit.used_messages += 1
            credit.used_bytes += size
            if credit.is_window:
                self._deliveries.incomplete[transfer_id] = self, credit, size
                self._counters.incomplete += 1
        if self._browses:
            self._deliveries.note_browsed(transfer_id, delivery, self)
        elif self.auto_ack:
            self.auto_acked.append(delivery)
        else:
            self._deliveries.unaccepted[transfer_id] = delivery, self
            self.unacked_count += 1
        if size < LAZY_BYTES_MIN:
            self._flow.write(self._encode(*split(as_redelivered(payload) if delivery.redelivered else payload)))
        else:
            self._flow.stream(self._encoder.frames(*split_large(payload, delivery.redelivered)), payload, size)

    def flush(self) -> None:
        self._flow.flush()
        super().flush()

    def stopped(self, error: BrokerError) -> None:
        if not isinstance(error, NotFoundError):
            self._session.fail(error)
        elif self.queue not in self._connection.deleted_queues and self._deliveries.consumers.get(self.tag) is self:
            self._session.fail(SessionError(ErrorCode.RESOURCE_DELETED, str(error)))

    def _wait_for_bytes(self, delivery: Delivery, size: int) -> None:
        self._credit.bytes_needed = size
        if not self._is_polling:  # nothing says when that message leaves, and the next may be smaller
            self._is_polling = True
            self._session.broker.loop.schedule(HEAD_POLL_SECONDS, self._recheck)
        if self._browses:
            raise Declined
        delivery.queue.requeue([delivery], counted=False, seen=False)

    def _recheck(self) -> None:
        self._is_polling, self._credit.bytes_needed = False, 1
        self.resume()
