"""Publishes in order, and holds each message until a broker has answered for it. Used on the loop.

One batch is on its way at a time, while the next gathers. A broker refuses some messages by ending the session, without
saying which. So the first message for an exchange goes alone, as does what is left of a batch that was refused.
"""

from itertools import islice, takewhile

from qmesh.client.amqp.broker_connection import BrokerConnection
from qmesh.client.amqp.failover import Failover, is_final
from qmesh.client.amqp.message import Publication, UnroutableError
from qmesh.client.amqp.session import Session
from qmesh.client.backlog import Backlog
from qmesh.client.errors import ClientError
from qmesh.client.tasks import Wakeup
from qmesh.net import ChannelFuture, ScheduledTask

_EXCHANGES_MAX = 1024


class Publisher:
    def __init__(self, failover: Failover, timeout: float, pending_max: int, pending_bytes_max: int) -> None:
        self.backlog = Backlog(failover.loop, self._accept, _refuse, pending_max, pending_bytes_max)
        self._failover = failover
        self._timeout = timeout
        self._pending: dict[Publication, None] = {}
        self._wakeup = Wakeup(failover.loop)
        self._session: Session | None = None
        self._known_exchanges: set[str] = set()
        self._timer: ScheduledTask | None = None

    async def run(self) -> None:
        try:
            while True:
                await self._wakeup.wait()
                while self._pending:
                    await self._send_batch(await self._failover.next_connection())
        finally:
            if self._timer is not None:
                self._timer.cancel()

    async def flush(self) -> None:
        await self.backlog.wait_for_line()
        await ChannelFuture.all_done(publication.future for publication in self._pending)

    def _accept(self, publications: list[Publication]) -> None:
        deadline = self._failover.loop.clock.seconds() + self._timeout
        for publication in publications:
            publication.deadline = deadline
            self._pending[publication] = None
        if self._timer is None:
            self._expire(self._failover.loop.clock.seconds())
        self._wakeup.set()

    async def _send_batch(self, connection: BrokerConnection) -> None:
        batch: list[Publication] = []
        watchdog = self._watch(connection)
        try:
            if self._session is None or self._session.failure is not None:
                self._known_exchanges.clear()
                batch = self._next_batch()
                self._session = await connection.open_session(is_reserved=True)
            batch = self._next_batch()
            await self._session.publish(batch, self._complete)
        except ClientError as error:
            if not is_final(error, connection):
                return
            for publication in batch:
                publication.goes_alone = True
            if len(batch) == 1:
                self._complete(batch[0], error)
        finally:
            if watchdog is not None:
                watchdog.cancel()

    def _watch(self, connection: BrokerConnection) -> ScheduledTask | None:
        """Start a timer that fails over, if there is another host, from a broker that silently stops confirming."""

        def give_up() -> None:
            if connection.blocked_reason is None and not watchdog.cancelled:
                connection.time_out(timeout)

        if len(connection.parameters.target.addresses) == 1:
            return None
        loop, timeout = connection.loop, connection.parameters.timeout
        watchdog = loop.schedule_periodic(timeout, loop.schedule, 0, give_up)  # As in `_poll_once_more`.
        return watchdog

    def _next_batch(self) -> list[Publication]:
        safe = takewhile(lambda each: each.exchange in self._known_exchanges and not each.goes_alone, self._pending)
        return list(safe) or list(islice(self._pending, 1))

    def _complete(self, publication: Publication, error: ClientError | None) -> None:
        if publication not in self._pending:
            return
        del self._pending[publication]
        self.backlog.release(1, len(publication.message.body), succeeded=error is None)
        if error is None or isinstance(error, UnroutableError):
            if len(self._known_exchanges) > _EXCHANGES_MAX:
                self._known_exchanges.clear()
            self._known_exchanges.add(publication.exchange)
        if error is None:
            publication.future.set_result(None)
        else:
            publication.future.set_exception(error)

    def _poll_once_more(self) -> None:
        """After a long turn, confirms may lie unread in the socket. A timer set now runs after the next read."""
        loop = self._failover.loop
        self._timer = loop.schedule(0, self._expire, loop.clock.seconds())

    def _expire(self, now: float) -> None:
        for publication in list(takewhile(lambda each: each.deadline <= now, self._pending)):
            self._complete(publication, self._failover.timeout_error())
        self._timer, loop = None, self._failover.loop
        if oldest := next(iter(self._pending), None):
            self._timer = loop.schedule(oldest.deadline - loop.clock.seconds(), self._poll_once_more)


def _refuse(publication: Publication, error: ClientError) -> None:
    publication.future.set_exception(error)
