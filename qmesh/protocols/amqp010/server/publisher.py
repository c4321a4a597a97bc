"""What a session transfers to the broker: checks, routing, accepts and rejects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from qmesh.broker import LimitError, Message, Outcome
from qmesh.broker.session.session import Publish
from qmesh.protocols.amqp010.server.errors import check_not_qmf
from qmesh.protocols.amqp010.server.payloads import DISCARD_UNROUTABLE, FLAGS_AT, IMMEDIATE, Intake
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Transfer
from qmesh.protocols.amqp010.wire.errors import RejectCode

if TYPE_CHECKING:
    from qmesh.protocols.amqp010.server.session import Session

Checked = tuple[int, m.MessageTransfer, str, Message]
"""A transfer's id and command, its routing key, and a message that is fit to route."""

_ROUTED = Outcome.ROUTED  # looking up an enum's member is slow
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
        self.transaction = session.core.transaction()

    def publish(self, transfers: list[Transfer]) -> None:
        if self._session.is_transactional:
            for checked in self._check(transfers):
                _, command, key, message = checked
                self.transaction.publish(command.destination, key, message, context=checked)
        else:
            with self._connection.own_messages, self._core.batch as publish:
                for _ in self._store(self._check(transfers), publish):
                    raise LimitError("a full queue refused the message: consume from it, or raise its limit")

    def take_stored(self) -> list[int]:
        """The ids of the transfers to accept once all that has been done so far is on disk."""
        stored, self._stored = self._stored, []
        return stored

    def commit(self, along_with: Callable[[], None]) -> None:
        with self.transaction.committing() as (ready, orphaned):
            for checked in orphaned:
                self._turn_away(checked, RejectCode.UNROUTABLE)
            with self._connection.own_messages, self._core.batch as publish:
                refused = list(self._store(ready, publish))
            along_with()
        if refused:
            raise LimitError(f"the commit went through, except for {len(refused)} messages that a full queue refused")

    def _check(self, transfers: list[Transfer]) -> Iterator[Checked]:
        session, latest = self._session, None
        for transfer_id, (command, header, body) in enumerate(transfers, session.current_id):
            session.current_id = transfer_id
            if command is not latest:
                check_not_qmf(command.destination)
                latest, admit = command, Intake(command.destination, self._core.access).admit
            key, message = admit(header, body)
            yield transfer_id, command, key, message

    def _store(self, messages: Iterable[Checked], publish: Publish) -> Iterator[Checked]:
        """Route messages, and yield those that a full queue refused and that can't be rejected."""
        self._session.flow.is_publishing = True
        expect = self._connection.own_messages.expect
        for checked in messages:
            transfer_id, command, key, message = checked
            if message.payload[FLAGS_AT] & IMMEDIATE and not self._core.has_ready_consumer(
                command.destination, key, message
            ):
                self._turn_away(checked, RejectCode.IMMEDIATE)
                continue
            expect(message)
            outcome = publish(command.destination, key, message, ())
            if outcome is _ROUTED:
                if command.accept_mode == m.ACCEPT_EXPLICIT:
                    self._stored.append(transfer_id)
            elif outcome is Outcome.UNROUTABLE:
                self._turn_away(checked, RejectCode.UNROUTABLE)
            elif command.accept_mode == m.ACCEPT_EXPLICIT:
                self._turn_away(checked, RejectCode.UNSPECIFIED)
            else:
                yield checked

    def _turn_away(self, checked: Checked, code: RejectCode) -> None:
        """Only a publisher that asked to be answered can be told."""
        transfer_id, command, _, message = checked
        if command.accept_mode != m.ACCEPT_EXPLICIT:
            return
        if code is RejectCode.UNROUTABLE and message.payload[FLAGS_AT] & DISCARD_UNROUTABLE:
            self._stored.append(transfer_id)
        else:
            self._session.send(m.MessageReject(((transfer_id, transfer_id),), code, _REASONS[code]))
