"""What a session receives: its consumers, and the transfers that it has yet to acquire, accept or complete."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice
from typing import TYPE_CHECKING

import attrs
from msgspec.structs import replace

from qmesh.broker import Delivery, LimitError, NotFoundError, reject, requeue, settle
from qmesh.protocols.amqp.flow import rotate_consumers
from qmesh.protocols.amqp010.server.consumer import WINDOW_MAX, Consumer, Credit
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.errors import ErrorCode, SessionError
from qmesh.protocols.amqp010.wire.ranges import RANGES_MAX, Ranges, ids_in, ranges_of, unwrap

if TYPE_CHECKING:
    from qmesh.protocols.amqp010.server.session import Session

BROWSED_MAX = 100_000

Sent = tuple[Delivery, Consumer]


@attrs.define
class ConnectionCounters:
    """Counts transfers across all the sessions of a connection, because the limits apply to the connection."""

    incomplete: int = 0
    browsed: int = 0


class Deliveries:
    """A session's transfers, in order of id. Unknown ids are ignored, since a range may span other commands."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._counters = session.connection.counters
        self.consumers: dict[str, Consumer] = {}
        self.unaccepted: dict[int, Sent] = {}
        self.incomplete: dict[int, tuple[Consumer, Credit, int]] = {}
        self._browsed: dict[int, Sent] = {}
        self._accepted: dict[int, Sent] = {}  # since the last commit or, outside a transaction, in this read

    @property
    def unacked(self) -> list[Collection[Sent]]:
        return [self.unaccepted.values(), self._accepted.values()]

    # Consumers

    def subscribe(self, method: m.MessageSubscribe) -> None:
        if method.destination in self.consumers:
            raise SessionError(ErrorCode.NOT_ALLOWED, f"destination {method.destination!r} is in use: choose another")
        self._session.definitions.check_no_selector(method.arguments)
        self.consumers[method.destination] = Consumer(self._session, method)

    def consumer(self, destination: str) -> Consumer:
        if destination not in self.consumers:
            raise NotFoundError(f"no destination {destination!r} in this session: subscribe first")
        return self.consumers[destination]

    def cancel(self, method: m.MessageCancel) -> None:
        self.consumer(method.destination).cancel()
        del self.consumers[method.destination]

    def resume(self) -> None:
        """Let every consumer try again."""
        for consumer in list(self.consumers.values()):
            consumer.resume()
        rotate_consumers(self.consumers)

    def end(self, broker_is_stopping: bool) -> None:
        self.settle_accepted()
        self.roll_back()
        for consumer in self.consumers.values():
            consumer.cancel(broker_is_stopping)
        self._counters.browsed -= len(self._browsed)
        self.consumers.clear()
        self._browsed.clear()
        self._reopen_windows(list(self.incomplete))
        unaccepted, self.unaccepted = self.unaccepted, {}
        requeue(_untrack(unaccepted), counted=not broker_is_stopping)

    # Windows

    def complete(self, commands: Ranges) -> None:
        self._reopen_windows(ids_in(commands, self.incomplete, self._session.next_id))

    def _reopen_windows(self, ids: list[int]) -> None:
        consumers: dict[Consumer, None] = {}
        for consumer, credit, size in map(self.incomplete.pop, ids):
            credit.replenish(size)
            consumers[consumer] = None
        was_full = self._counters.incomplete >= WINDOW_MAX
        self._counters.incomplete -= len(ids)
        for consumer in consumers:
            consumer.resume()
        if was_full and ids:
            self._session.connection.resume_deliveries()

    # Settling

    def accept(self, method: m.MessageAccept) -> None:
        ranges = method.transfers
        if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
            transfer_id = unwrap(ranges[0][0], self._session.next_id)
            if transfer_id in self.unaccepted:
                self._accepted[transfer_id] = self.unaccepted.pop(transfer_id)
                return
        self._accepted |= self._take(ranges)

    def settle_accepted(self) -> None:
        if self._accepted and not self._session.is_transactional:
            self.commit()

    def reject(self, method: m.MessageReject) -> None:
        reject(_untrack(self._take(method.transfers)))

    def release(self, method: m.MessageRelease) -> None:
        requeue(_untrack(self._take(method.transfers)), counted=method.set_redelivered, seen=method.set_redelivered)

    def commit(self) -> None:
        accepted, self._accepted = self._accepted, {}
        settle(_untrack(accepted))

    def roll_back(self) -> None:
        """What was accepted stays acquired, until the client releases it."""
        accepted, self._accepted = self._accepted, {}
        self._hold(accepted)

    def _hold(self, deliveries: dict[int, Sent]) -> None:
        is_in_order = not self.unaccepted or all(each > next(reversed(self.unaccepted)) for each in deliveries)
        if is_in_order:
            self.unaccepted.update(sorted(deliveries.items()))
        else:
            self.unaccepted = dict(sorted((self.unaccepted | deliveries).items()))

    def _take(self, ranges: Ranges) -> dict[int, Sent]:
        if self._browsed:
            self._take_browsed(ranges)
        return {each: self.unaccepted.pop(each) for each in ids_in(ranges, self.unaccepted, self._session.next_id)}

    # Browsing

    def note_browsed(self, transfer_id: int, delivery: Delivery, consumer: Consumer) -> None:
        """Remember enough to acquire it. At the limit, the oldest are forgotten."""
        delivery.message = replace(delivery.message, payload=b"")
        self._browsed[transfer_id] = delivery, consumer
        self._counters.browsed += 1
        if self._counters.browsed > BROWSED_MAX:
            sessions = self._session.connection.sessions.values()
            fullest = max((each.deliveries._browsed for each in sessions if each.is_open), key=len)
            for oldest in list(islice(fullest, len(fullest) // 8 + 1)):
                del fullest[oldest]
                self._counters.browsed -= 1

    def acquire(self, method: m.MessageAcquire) -> m.Acquired:
        ids = ids_in(method.transfers, self.unaccepted, self._session.next_id)
        browsed = ids_in(method.transfers, self._browsed, self._session.next_id)
        if len(ids) + len(browsed) > RANGES_MAX:
            raise LimitError(f"one message.acquire may name {RANGES_MAX} transfers: send several")
        for each in browsed:  # its browser may have been cancelled, and the right taken away
            self._session.core.access.check_consume(self._browsed[each][0].queue.name)
        acquired = {}
        for transfer_id, (delivery, consumer) in self._take_browsed(method.transfers).items():
            if delivery.queue.acquire(delivery):
                ids.append(transfer_id)
                if consumer.auto_ack:
                    settle([delivery])
                else:
                    acquired[transfer_id] = delivery, consumer
                    consumer.unacked_count += 1
        self._hold(acquired)
        return m.Acquired(ranges_of(ids))

    def _take_browsed(self, ranges: Ranges) -> dict[int, Sent]:
        ids = ids_in(ranges, self._browsed, self._session.next_id)
        self._counters.browsed -= len(ids)
        return {each: self._browsed.pop(each) for each in ids}


def _untrack(sent: dict[int, Sent]) -> list[Delivery]:
    """Take deliveries off their consumers' unacknowledged counts, and return them."""
    for _, consumer in sent.values():
        consumer.unacked_count -= 1
    return [delivery for delivery, _ in sent.values()]
