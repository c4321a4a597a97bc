"""Keeps a connection to one of the brokers, with the client's declarations and consumers on it. Used on the loop."""

from __future__ import annotations

import contextlib
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from twisted.internet.defer import Deferred, DeferredLock

from qmesh.client.amqp.definitions import Binding, Definition, Definitions, Exchange
from qmesh.client.amqp.dialer import dial
from qmesh.client.amqp.link import NOT_FOUND, RESOURCE_LOCKED, Link, Terms
from qmesh.client.errors import BrokerError, ClientError, ClientStateError, RequestTimeoutError, UnreachableError
from qmesh.client.tasks import Backoff, Complaints, Tasks, log, sleep
from qmesh.net import EventLoop

if TYPE_CHECKING:
    from qmesh.client.amqp.consumer import AmqpConsumer

T = TypeVar("T")

Listener = Callable[[ClientError], object]

PAUSE_SECONDS_MAX = 5.0


class Failover:
    def __init__(self, loop: EventLoop, terms: Terms, listener: Listener | None) -> None:
        self.loop = loop
        self.terms = terms
        self.tasks = Tasks(loop)
        self.definitions = Definitions()
        self.consumers: dict[AmqpConsumer, None] = {}
        self._listener = listener or partial(Complaints(loop).warn, "AMQP")
        self._addresses = deque(terms.target.addresses)
        self._link: Link | None = None
        self._outage: ClientError = UnreachableError("the first attempt has not finished")
        self._lost_at = -math.inf
        self._waiters: list[Deferred[None]] = []
        self._turn = DeferredLock()
        self._is_stopped = False

    @property
    def link(self) -> Link | None:
        """The connection, if it is ready for use."""
        link = self._link
        return link if link is not None and link.failure is None else None

    async def start(self, wait: bool) -> None:
        if wait:
            await self._connect()
        self.tasks.spawn(self._stay_connected())

    async def stop(self) -> None:
        link, self._is_stopped = self.link, True
        for consumer in list(self.consumers):
            consumer.end()
        self.tasks.cancel()
        if link is not None:
            await link.hang_up()

    async def next_link(self, deadline: float | None = None) -> Link:
        while (link := self.link) is None:
            if deadline is not None and deadline <= self.loop.clock.seconds():
                raise self.explain_delay()
            waiter: Deferred[None] = Deferred()
            self._waiters.append(waiter)
            timer = None if deadline is None else self.loop.schedule(deadline - self.loop.clock.seconds(), self._wake)
            try:
                await waiter
            finally:
                if timer is not None:
                    timer.cancel()
        return link

    async def perform(self, request: Callable[[Link], Awaitable[T]]) -> T:
        """Requests take turns. One that loses its connection is made again on the next, while its time lasts."""
        deadline = self.loop.clock.seconds() + self.terms.timeout
        async with self._turn:
            while not self._is_stopped:
                await sleep(self.loop, 0)  # A turn that passed on at once would deepen the stack with each request.
                link = await self.next_link(deadline)
                try:
                    return await request(link)
                except ClientError as error:
                    if is_final(error, link) or deadline <= self.loop.clock.seconds():
                        raise
            raise ClientStateError("the connection was shut down before the operation finished")

    def explain_delay(self) -> ClientError:
        """Why something has run out of time."""
        waited = f"{self.terms.timeout:g} s"
        if (link := self.link) is None:
            return UnreachableError(f"no broker was reached in {waited}: {self._outage}")
        if link.blocked_reason is not None:
            return RequestTimeoutError(f"{link.address} has held back publishers for {waited}: {link.blocked_reason!r}")
        return RequestTimeoutError(f"{link.address} gave no answer in {waited}: check it, or allow a longer timeout")

    def report(self, error: ClientError) -> None:
        try:
            self._listener(error)
        except Exception:
            log.exception("The listener %r failed", self._listener)

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.callback(None)

    async def _stay_connected(self) -> None:
        backoff = Backoff(longest=PAUSE_SECONDS_MAX)
        while True:
            try:
                link = self._link or await self._connect()
            except ClientError as error:
                self._outage = error
            else:
                connected_at = self.loop.clock.seconds()
                await link.ended
                self._link, self._lost_at, self._outage = None, self.loop.clock.seconds(), link.failure or self._outage
                if self._lost_at - connected_at > PAUSE_SECONDS_MAX:
                    backoff.reset()
            self.report(self._outage)
            # Chance keeps the clients of a broker that has died from arriving at the next all at once.
            await sleep(self.loop, backoff.next() * random.uniform(0.5, 1))

    async def _connect(self) -> Link:
        """Try each broker once, beginning after the one that was used last."""
        errors: list[ClientError] = []
        for _ in range(len(self._addresses)):
            address = self._addresses[0]
            self._addresses.rotate(-1)
            try:
                link = await dial(self.loop, address, self.terms)
                await self._restore(link)
            except ClientError as error:
                errors.append(error)
            else:
                self._link = link
                self.loop.execute(self._wake)
                return link
        text = "; ".join(map(str, errors))
        refusal = next((error for error in errors if isinstance(error, BrokerError)), None)
        raise UnreachableError(text) if refusal is None else type(refusal)(text, refusal.code)

    async def _restore(self, link: Link) -> None:
        try:
            for definition in self.definitions:
                await self._restore_definition(link, definition)
            for consumer in list(self.consumers):
                try:
                    await consumer.attach(link)
                except ClientError as error:
                    if not is_final(error, link):
                        raise
                    consumer.cut_off(error)
        except BaseException:
            link.abort(UnreachableError(f"gave up the connection with {link.address}"))
            raise

    async def _restore_definition(self, link: Link, definition: Definition) -> None:
        try:
            await declare(link, definition)
        except ClientError as error:
            code = error.code if isinstance(error, BrokerError) else 0
            # The lost connection keeps its exclusive queues until the broker misses its heartbeats.
            may_be_ours = self.loop.clock.seconds() - self._lost_at < 3 * self.terms.heartbeat
            if not is_final(error, link) or (code == RESOURCE_LOCKED and may_be_ours):
                raise
            self.definitions.forget(definition)
            self.report(BrokerError(f"{definition} was not restored, and will not be tried again: {error}", code))


def is_final(error: ClientError, link: Link) -> bool:
    """Whether the request itself is at fault, so that another connection would not help."""
    return isinstance(error, BrokerError) or link.failure is None


async def declare(link: Link, definition: Definition) -> None:
    if isinstance(definition, Exchange):
        session = await link.session_for()
    else:
        session = await link.session_for(definition.queue if isinstance(definition, Binding) else definition.name)
    await session.declare(definition)


@contextlib.contextmanager
def unless_missing() -> Iterator[None]:
    """Brokers differ on whether it is an error to delete what isn't there. To this client it is not."""
    try:
        yield
    except BrokerError as error:
        if error.code != NOT_FOUND:
            raise
