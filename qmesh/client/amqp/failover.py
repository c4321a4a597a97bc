"""Automatic recovery: reconnects to one of the brokers, and restores declarations and consumers. Used on the loop."""

from __future__ import annotations

import contextlib
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from twisted.internet.defer import DeferredLock

from qmesh.client.amqp.broker_connection import NOT_FOUND, RESOURCE_LOCKED, BrokerConnection, ConnectionParameters
from qmesh.client.amqp.definitions import Binding, Definition, Definitions, Exchange
from qmesh.client.amqp.negotiation import open_connection
from qmesh.client.errors import BrokerError, ClientError, ClientStateError, RequestTimeoutError, UnreachableError
from qmesh.client.poller import Waiters
from qmesh.client.tasks import Backoff, Tasks, ThrottledLogger, log, sleep
from qmesh.net import EventLoop

if TYPE_CHECKING:
    from qmesh.client.amqp.consumer import AmqpConsumer

T = TypeVar("T")

Listener = Callable[[ClientError], object]

PAUSE_SECONDS_MAX = 5.0


class Failover:
    def __init__(self, loop: EventLoop, parameters: ConnectionParameters, listener: Listener | None) -> None:
        self.loop = loop
        self.parameters = parameters
        self.tasks = Tasks(loop)
        self.definitions = Definitions()
        self.consumers: dict[AmqpConsumer, None] = {}
        self._listener = listener or partial(ThrottledLogger(loop).warn, "AMQP")
        self._addresses = deque(parameters.target.addresses)
        self._connection: BrokerConnection | None = None
        self._last_error: ClientError = UnreachableError("the first attempt has not finished")
        self._lost_at = -math.inf
        self._waiters = Waiters(loop)
        self._request_lock = DeferredLock()
        self._is_stopped = False

    @property
    def connection(self) -> BrokerConnection | None:
        """The connection, if it is ready for use."""
        connection = self._connection
        return connection if connection is not None and connection.failure is None else None

    async def start(self, wait: bool) -> None:
        if wait:
            await self._connect()
        self.tasks.spawn(self._stay_connected())

    async def stop(self) -> None:
        connection, self._is_stopped = self.connection, True
        for consumer in list(self.consumers):
            consumer.end()
        self.tasks.cancel()
        if connection is not None:
            await connection.close_gracefully()

    async def next_connection(self, deadline: float | None = None) -> BrokerConnection:
        while (connection := self.connection) is None:
            if deadline is not None and deadline <= self.loop.clock.seconds():
                raise self.timeout_error()
            waiter, now = self._waiters.add(), self.loop.clock.seconds()
            timer = None if deadline is None else self.loop.schedule(deadline - now, self._waiters.remove, waiter)
            try:
                await waiter
            finally:
                if timer is not None:
                    timer.cancel()
        return connection

    async def perform(self, request: Callable[[BrokerConnection], Awaitable[T]]) -> T:
        """Run requests one at a time. One that loses its connection is repeated on the next, until its timeout."""
        deadline = self.loop.clock.seconds() + self.parameters.timeout
        async with self._request_lock:
            while not self._is_stopped:
                await sleep(self.loop, 0)  # Yield, or a run of queued requests would recurse.
                connection = await self.next_connection(deadline)
                try:
                    return await request(connection)
                except ClientError as error:
                    if is_final(error, connection) or deadline <= self.loop.clock.seconds():
                        raise
            raise ClientStateError("the connection was shut down before the operation finished")

    def timeout_error(self) -> ClientError:
        """The error for a request or publish that has timed out, with the likely cause."""
        waited = f"{self.parameters.timeout:g} s"
        if (connection := self.connection) is None:
            return UnreachableError(f"no broker was reached in {waited}: {self._last_error}")
        if connection.blocked_reason is not None:
            return RequestTimeoutError(
                f"{connection.address} has held back publishers for {waited}: {connection.blocked_reason!r}"
            )
        return RequestTimeoutError(
            f"{connection.address} gave no answer in {waited}: check it, or allow a longer timeout"
        )

    def report(self, error: ClientError) -> None:
        try:
            self._listener(error)
        except Exception:
            log.exception("The listener %r failed", self._listener)

    async def _stay_connected(self) -> None:
        backoff = Backoff(longest=PAUSE_SECONDS_MAX)
        while True:
            try:
                connection = self._connection or await self._connect()
            except ClientError as error:
                self._last_error = error
            else:
                connected_at = self.loop.clock.seconds()
                await connection.ended
                self._connection, self._lost_at = None, self.loop.clock.seconds()
                self._last_error = connection.failure or self._last_error
                if self._lost_at - connected_at > PAUSE_SECONDS_MAX:
                    backoff.reset()
            self.report(self._last_error)
            # Jitter keeps the clients of a broker that has died from arriving at the next all at once.
            await sleep(self.loop, backoff.next() * random.uniform(0.5, 1))

    async def _connect(self) -> BrokerConnection:
        """Try each broker once, beginning after the one that was used last."""
        errors: list[ClientError] = []
        for _ in range(len(self._addresses)):
            address = self._addresses[0]
            self._addresses.rotate(-1)
            try:
                connection = await open_connection(self.loop, address, self.parameters)
                await self._restore(connection)
            except ClientError as error:
                errors.append(error)
            else:
                self._connection = connection
                self.loop.execute(self._waiters.wake)
                return connection
        text = "; ".join(map(str, errors))
        refusal = next((error for error in errors if isinstance(error, BrokerError)), None)
        raise UnreachableError(text) if refusal is None else type(refusal)(text, refusal.code)

    async def _restore(self, connection: BrokerConnection) -> None:
        try:
            for definition in self.definitions:
                await self._restore_definition(connection, definition)
            for consumer in list(self.consumers):
                try:
                    await consumer.attach(connection)
                except ClientError as error:
                    if not is_final(error, connection):
                        raise
                    consumer.cancel_with_error(error)
        except BaseException:
            connection.abort(UnreachableError(f"gave up the connection with {connection.address}"))
            raise

    async def _restore_definition(self, connection: BrokerConnection, definition: Definition) -> None:
        try:
            await declare(connection, definition)
        except ClientError as error:
            code = error.code if isinstance(error, BrokerError) else 0
            # The lost connection keeps its exclusive queues until the broker misses its heartbeats.
            may_be_ours = self.loop.clock.seconds() - self._lost_at < 3 * self.parameters.heartbeat
            if not is_final(error, connection) or (code == RESOURCE_LOCKED and may_be_ours):
                raise
            self.definitions.forget(definition)
            self.report(BrokerError(f"{definition} was not restored, and will not be tried again: {error}", code))


def is_final(error: ClientError, connection: BrokerConnection) -> bool:
    """Whether the request itself is at fault, so that another connection would not help."""
    return isinstance(error, BrokerError) or connection.failure is None


async def declare(connection: BrokerConnection, definition: Definition) -> None:
    if isinstance(definition, Exchange):
        session = await connection.session_for()
    else:
        session = await connection.session_for(definition.queue if isinstance(definition, Binding) else definition.name)
    await session.declare(definition)


@contextlib.contextmanager
def ignore_not_found() -> Iterator[None]:
    """Brokers differ on whether it is an error to delete what isn't there. To this client it is not."""
    try:
        yield
    except BrokerError as error:
        if error.code != NOT_FOUND:
            raise
