"""What a session transfers to the broker: checks, routing, accepts and rejects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from twisted.python.failure import Failure

from qmesh.broker import BrokerError, LimitError, Message, Outcome, PublishAddress
from qmesh.broker.commits import PublishMany
from qmesh.protocols.amqp010.server.errors import check_not_qmf
from qmesh.protocols.amqp010.server.payloads import DISCARD_UNROUTABLE, FLAGS_AT, IMMEDIATE, MessageValidator
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Transfer
from qmesh.protocols.amqp010.wire.errors import RejectCode

if TYPE_CHECKING:
    from qmesh.protocols.amqp010.server.session import Session


class Address(PublishAddress, frozen=True, gc=False):
    transfer_id: int = 0
    wants_accept: bool = False


Checked = tuple[Address, Message]
"""A message that is fit to route."""

_REJECT_CODES = {
    Outcome.REJECTED: RejectCode.UNSPECIFIED,
    Outcome.UNROUTABLE: RejectCode.UNROUTABLE,
    Outcome.NO_CONSUMERS: RejectCode.IMMEDIATE,
}
_REASONS = {
    RejectCode.UNSPECIFIED: "a queue is full",
    RejectCode.UNROUTABLE: "no queue is bound for it",
    RejectCode.IMMEDIATE: "no consumer can take it now",
}


class Publisher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._connection = session.connection
        self._core = session.core
        self._stored: list[int] = []
        self._publish_slice = partial(session.core.publish_many, may_stop=True)
        self._large_commit: list[Failure | None] | None = None  # it gets the result
        self.transaction = session.core.transaction()

    def publish(self, transfers: list[Transfer]) -> int:
        """Returns how many it took. The rest are too much work for this turn of the loop."""
        count = len(transfers)
        if self._session.is_transactional:
            for address, message in self._check(transfers):
                self.transaction.add(address, message)
        else:
            count = self._store(self._check(transfers), _fail_on_full_queue, self._publish_slice)
        self._session.message_stats.add("publish", count)
        return count

    def take_stored(self) -> list[int]:
        """The ids of the transfers to accept once all that has been done so far is on disk."""
        stored, self._stored = self._stored, []
        if stored:
            self._session.message_stats.add_up("confirm", len(stored))
            self._session.core.broker.message_stats.add("publish_for_confirm", len(stored))
        return stored

    def commit_must_wait(self, along_with: Callable[[], None]) -> bool:
        """A commit waits while the disk is full. A large one is started here, and waits until it has ended."""
        if self._large_commit is None:
            if self.transaction.has_messages and self._core.broker.alarm.blocked_reason is not None:
                return True
            if not self.transaction.is_large():
                return False
            committed = self.transaction.commit_in_slices(self._release, along_with)
            self._large_commit = []
            committed.addBoth(self._large_commit.append).addCallback(lambda _: self._session.retry())
        return not self._large_commit

    def commit(self, along_with: Callable[[], None]) -> None:
        if self._large_commit:
            [failure], self._large_commit = self._large_commit, None
            if failure is not None:
                failure.raiseException()
            return
        refused: list[Address] = []
        with self.transaction.committing() as (ready, orphaned):
            for address, _ in orphaned:
                self._reject(address, RejectCode.UNROUTABLE)
            self._store(ready, refused.append, self._core.publish_many)
            if not refused:  # or else a worker would lose both a job and its result
                along_with()
        if refused:
            raise LimitError(f"a full queue refused {len(refused)} messages of the commit, so no accept was applied")

    def _release(self, messages: Iterable[Checked], publish_many: PublishMany) -> None:
        self._store(messages, _fail_on_full_queue, publish_many)
        self._connection.catch_up()

    def _check(self, transfers: list[Transfer]) -> Iterator[Checked]:
        session, latest = self._session, None
        for transfer_id, (command, header, body) in enumerate(transfers, session.current_id):
            session.current_id = transfer_id
            if command is not latest:
                check_not_qmf(command.destination)
                latest, validate = command, MessageValidator(command.destination, self._core.access).validate
            key, message = validate(header, body)
            flags = message.payload[FLAGS_AT]
            mandatory, immediate = not flags & DISCARD_UNROUTABLE, bool(flags & IMMEDIATE)
            wants_accept = command.accept_mode == m.ACCEPT_EXPLICIT
            yield Address(command.destination, key, mandatory, immediate, transfer_id, wants_accept), message

    def _store(
        self, messages: Iterable[Checked], queue_is_full: Callable[[Address], None], publish_many: PublishMany
    ) -> int:
        """`queue_is_full` is called for a refused message whose publisher asked for no answer."""

        def accepting() -> Iterator[Checked]:
            for checked in messages:
                if checked[0].wants_accept:
                    self._stored.append(checked[0].transfer_id)
                yield checked

        def not_routed(index: int, address: Address, message: Message, outcome: Outcome | BrokerError) -> None:
            if address.wants_accept:
                self._stored.pop()
            if isinstance(outcome, BrokerError):
                raise outcome
            if outcome is Outcome.REJECTED and not address.wants_accept:
                queue_is_full(address)
            self._reject(address, _REJECT_CODES[outcome])

        self._session.flow.is_publishing = True
        with self._connection.own_messages:
            return publish_many(self._connection.own_messages.watch(accepting()), not_routed)

    def _reject(self, address: Address, code: RejectCode) -> None:
        """Send message.reject, unless the transfer asked for no accept and so can't be answered."""
        transfer_id = address.transfer_id
        if not address.wants_accept:
            return
        if code is RejectCode.UNROUTABLE and not address.mandatory:
            self._stored.append(transfer_id)
        else:
            self._session.send(m.MessageReject(((transfer_id, transfer_id),), code, _REASONS[code]))


def _fail_on_full_queue(address: Address) -> None:
    raise LimitError("a full queue refused the message: consume from it, or raise its limit")
