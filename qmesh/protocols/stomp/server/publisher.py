"""What a connection sends: SEND, and the transactions of BEGIN, COMMIT and ABORT."""

from functools import lru_cache
from typing import NamedTuple

from qmesh.plugin import LimitError, Outcome, Session, Transaction
from qmesh.protocols.stomp.server.headers import message_of
from qmesh.protocols.stomp.server.queues import QueueDeclaration, SharedQueues, shared_queue
from qmesh.protocols.stomp.server.subscriptions import Subscriptions
from qmesh.protocols.stomp.wire.destinations import TEMP_QUEUE, Kind, checked_name, parse_destination
from qmesh.protocols.stomp.wire.frames import Frame, FrameError, quoted

TRANSACTIONS_MAX = 1000

_parse_destination = lru_cache(256)(parse_destination)


class OpenTransaction(NamedTuple):
    work: Transaction
    queues: dict[str, QueueDeclaration | None]
    """The `/queue` destinations of its messages, which the commit declares."""


class Publisher:
    def __init__(self, session: Session, queues: SharedQueues, subscriptions: Subscriptions) -> None:
        self._session = session
        self._queues = queues
        self._subscriptions = subscriptions
        self._transactions: dict[str, OpenTransaction] = {}

    def stores_messages(self, frame: Frame) -> bool:
        if frame.command == "COMMIT":
            transaction = self._transactions.get(frame.headers.get("transaction", ""))
            return transaction is not None and transaction.work.has_messages
        return frame.command == "SEND" and "transaction" not in frame.headers

    def send(self, frame: Frame) -> None:
        kind, exchange, key = destination = _parse_destination(frame.required("destination"))
        neutral = message_of(frame, destination)
        if neutral.reply_to and neutral.reply_to.startswith(TEMP_QUEUE):
            neutral.reply_to = self._subscriptions.reply_queue(neutral.reply_to)
        message = self._session.encode(neutral)
        if "transaction" in frame.headers:
            transaction = self.transaction_of(frame)
            transaction.work.publish(exchange, key, message)
            if kind is Kind.QUEUE and transaction.queues.get(key) is None:
                transaction.queues[key] = shared_queue(key, frame)
            return
        if kind is Kind.QUEUE:
            self._queues.ensure(key, shared_queue(key, frame))
        if self._session.publish(exchange, key, message) is Outcome.REJECTED:
            raise LimitError(f"a full queue refused the message to {frame.headers['destination']!r}: send it later")

    def begin(self, frame: Frame) -> None:
        if (name := checked_name(frame.required("transaction"))) in self._transactions:
            raise FrameError(f"the transaction {quoted(name)} has begun already: give each its own id")
        if len(self._transactions) >= TRANSACTIONS_MAX:
            raise LimitError(f"a connection may have {TRANSACTIONS_MAX} open transactions: commit or abort some")
        self._transactions[name] = OpenTransaction(self._session.transaction(), {})

    async def commit(self, frame: Frame) -> None:
        transaction = self._end(frame)
        for name, declaration in transaction.queues.items():
            self._queues.ensure(name, declaration)
        await transaction.work.commit()

    def abort(self, frame: Frame) -> None:
        self._end(frame).work.roll_back()

    def transaction_of(self, frame: Frame) -> OpenTransaction:
        if (name := frame.required("transaction")) not in self._transactions:
            raise FrameError(f"there is no open transaction {quoted(name)}: send BEGIN first")
        return self._transactions[name]

    def _end(self, frame: Frame) -> OpenTransaction:
        transaction = self.transaction_of(frame)
        del self._transactions[frame.headers["transaction"]]
        return transaction
