"""A session (a channel, before 0-10): the part that all AMQP versions share. Used on the loop.

A refusal ends a session along with its consumers and deliveries. So requests use idle sessions, and the publisher and
each consumer have their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from twisted.internet.defer import Deferred

from qmesh.client.amqp.definitions import Binding, Definition
from qmesh.client.amqp.message import Complete, Delivery, Publication, Settlement
from qmesh.client.errors import ClientError, InvalidMessageError, UnreachableError
from qmesh.net import ReadTimeout

if TYPE_CHECKING:
    from qmesh.client.amqp.broker_connection import BrokerConnection


class Receiver(Protocol):
    def deliver(self, delivery: Delivery) -> None: ...

    def cancel_with_error(self, error: ClientError) -> None:
        """The broker will send no more, though the connection may go on."""


class ReplyWaiter:
    """Waits for one reply at a time. The waiter resumes synchronously, so it is ready before the next frame is read."""

    connection: BrokerConnection
    failure: ClientError | None = None
    """Why the session or connection ended."""
    _waiting: Deferred[Any] | None = None

    async def next_answer(self, timeout: float | None) -> Any:
        """Wait for the next reply. If `timeout` passes first, the connection is aborted."""
        if self.failure is not None:
            raise self.failure
        waiting = self._waiting = Deferred()
        connection = self.connection
        timer = None if timeout is None else ReadTimeout(connection.ctx, timeout, connection.time_out, timeout)
        try:
            return await waiting
        finally:
            if timer is not None:
                timer.cancel()

    def answer(self, value: object = None) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting.callback(value)

    def _stop_waiting(self, error: ClientError) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting.errback(error)


class Session(ReplyWaiter):
    """A request returns once the broker has carried it out, or raises a `BrokerError`."""

    def __init__(self, connection: BrokerConnection, number: int) -> None:
        self.connection = connection
        self.number = number
        self.receivers: dict[str, Receiver] = {}
        self.unsettled: dict[int, str] = {}
        """For each delivery's tag, that of its consumer."""
        self.is_reserved = False
        self.fetches_from: str | None = None
        self.owned_queue: str | None = None
        """In 0-10 an exclusive queue belongs to the session that declared it, and ends with that."""

    @property
    def is_idle(self) -> bool:
        return not (self.failure or self.is_reserved or self.owned_queue or self.receivers or self.unsettled)

    def end(self, error: ClientError) -> None:
        if self.failure is not None:
            return
        self.failure = error
        if self.owned_queue is not None and self.connection.failure is None:
            # The queue is gone, and a new connection brings it back with its bindings and consumers.
            self.connection.abort(UnreachableError(f"the exclusive queue {self.owned_queue!r} was lost: {error}"))
        if self.connection.failure is None and self._waiting is None:
            for receiver in list(self.receivers.values()):
                receiver.cancel_with_error(error)
        self._stop_waiting(error)

    def settle_soon(self, tag: int, settlement: Settlement) -> None:
        """Have the loop settle a delivery. Any thread may call this."""
        self.connection.loop.try_execute(self._settle_if_open, tag, settlement)

    def refuse_oversized(self, body_bytes: int) -> None:
        self._send_close()
        self.end(InvalidMessageError(f"a message of {body_bytes} bytes is too large to receive, and stays queued"))

    async def open(self) -> None:
        raise NotImplementedError

    async def declare(self, definition: Definition) -> None:
        raise NotImplementedError

    async def unbind(self, binding: Binding) -> None:
        raise NotImplementedError

    async def delete_exchange(self, name: str) -> None:
        raise NotImplementedError

    async def delete_queue(self, name: str) -> None:
        raise NotImplementedError

    async def purge(self, queue: str) -> None:
        raise NotImplementedError

    async def count(self, queue: str) -> int:
        raise NotImplementedError

    async def get(self, queue: str) -> Delivery | None:
        raise NotImplementedError

    async def subscribe(self, queue: str, tag: str, prefetch: int) -> None:
        """Deliveries go to `receivers[tag]`."""
        raise NotImplementedError

    async def unsubscribe(self, tag: str) -> None:
        raise NotImplementedError

    async def publish(self, batch: Sequence[Publication], complete: Complete) -> None:
        """Return once each is completed, however long that takes."""
        raise NotImplementedError

    def receive(self, incoming: Any) -> None:
        """Take what the decoder made of this session's frames."""
        raise NotImplementedError

    def _settle(self, tag: int, consumer_tag: str, settlement: Settlement) -> None:
        raise NotImplementedError

    def _send_close(self) -> None:
        """Ask the broker to end the session."""
        raise NotImplementedError

    def _settle_if_open(self, tag: int, settlement: Settlement) -> None:
        if self.failure is None and tag in self.unsettled:
            self._settle(tag, self.unsettled.pop(tag), settlement)
