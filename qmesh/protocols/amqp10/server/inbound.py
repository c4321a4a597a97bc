"""A link on which a client sends: credit, the assembly of frames into messages, and outcomes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import attrs

from qmesh.broker import BrokerError, Message, Outcome, PublishAddress
from qmesh.protocols.amqp10.server.errors import Refusal, as_error, no_resuming, no_transactions, not_implemented
from qmesh.protocols.amqp10.server.nodes import Node, echoed
from qmesh.protocols.amqp10.server.publisher import Publisher
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.decoder import Transferred
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition

if TYPE_CHECKING:
    from qmesh.protocols.amqp10.server.session import Session

CREDIT = 2048
"""How many messages a link may have that aren't on disk yet."""

_ACCEPTED = p.Accepted()


@attrs.define
class _Assembly:
    delivery_id: int
    is_settled: bool = False
    message: bytearray = attrs.Factory(bytearray)


class InboundLink:
    def __init__(self, session: Session, attach: p.Attach, node: Node) -> None:
        self._session = session
        self._connection = connection = session.connection
        self._broker = connection.broker
        self.handle = attach.handle
        self._node = node
        self._check = Publisher(connection.core, self._node).check
        self._message_bytes_max = self._broker.settings.message_bytes_max
        self._delivery_count = attach.initial_delivery_count or 0
        self._credit = self._unsynced_count = 0
        self._assembly: _Assembly | None = None
        self._synced: list[list[int]] = []  # first and last ids, of what has yet to be accepted
        self._is_attached = True

    def describe(self, attach: p.Attach, answer: p.Attach) -> None:
        answer.source = echoed(attach.source)
        answer.target = p.Target(self._node.name, dynamic=attach.target.dynamic)
        answer.max_message_size = self._message_bytes_max

    def take_flow(self, flow: p.Flow) -> None:
        if flow.delivery_count is not None:  # a sender may give up credit
            given_up = p.serial_distance(self._delivery_count, flow.delivery_count) - (self._assembly is not None)
            given_up = min(max(given_up, 0), self._credit)
            self._delivery_count += given_up
            self._credit -= given_up
        if not self._top_up() and flow.echo:
            self._session.send_flow(self.handle, self._delivery_count, self._credit)

    def check_rights(self) -> None:
        if self._node.address is not None:
            self._connection.core.access.check_publish(self._node.address.exchange)

    def resume(self) -> None:
        self._top_up()

    def stop(self, broker_is_stopping: bool = False) -> None:
        self._is_attached = False
        self._end_assembly()
        self._node.release(self._connection.core)

    # Frames

    def take_frame(self, transfer: p.Transfer, payload: bytes) -> None:
        if self._assembly is None:
            if transfer.delivery_id is None:
                raise AmqpError(Condition.INVALID_FIELD, "the first transfer of a message needs a delivery-id")
            self._assembly = _Assembly(transfer.delivery_id)
        if transfer.resume:
            self._session.detach(self, no_resuming())
        elif not isinstance(transfer.state, p.Outcome | p.Received | None):
            self._session.detach(self, no_transactions())
        elif transfer.message_format:
            feature = f"message-format {transfer.message_format:#x}"
            self._session.detach(self, not_implemented(feature, "send messages one by one, in format 0"))
        elif transfer.aborted:
            self._end_assembly()
            self._spend_credit(1)
            self._top_up()
        else:
            self._assemble(transfer.settled, payload, transfer.more)

    def take_last_frames(self, transfers: list[Transferred]) -> None:
        if self._assembly is not None:
            _, is_settled, payload = transfers.pop(0)
            self._assemble(is_settled, payload, more=False)
        if transfers and self._is_attached:
            self._take_messages(transfers)

    def _assemble(self, is_settled: bool, payload: bytes, more: bool) -> None:
        assembly, connection, bytes_max = self._assembly, self._connection, self._message_bytes_max
        assert assembly is not None
        assembly.is_settled |= is_settled
        assembly.message += payload
        connection.count_assembling(len(payload))
        if len(assembly.message) > bytes_max:
            self._session.detach(self, self._too_large())
        elif connection.assembling_bytes > 2 * bytes_max:
            reason = f"unfinished messages take over {2 * bytes_max} bytes: send fewer at once"
            self._session.detach(self, AmqpError(Condition.RESOURCE_LIMIT_EXCEEDED, reason))
        elif not more:
            self._end_assembly()
            message, assembly.message = bytes(assembly.message), bytearray()
            self._take_messages([(assembly.delivery_id, assembly.is_settled, message)])

    def _end_assembly(self) -> None:
        if self._assembly is not None:
            self._connection.count_assembling(-len(self._assembly.message))
            self._assembly = None

    def _too_large(self) -> AmqpError:
        return AmqpError(
            Condition.MESSAGE_SIZE_EXCEEDED,
            f"a message may take {self._message_bytes_max} bytes: split it, or raise message_bytes_max",
        )

    # Messages

    def _take_messages(self, transfers: list[Transferred]) -> None:
        if self._spend_credit(len(transfers)):
            self._unsynced_count += len(transfers)
            self._publish(transfers)

    def _publish(self, transfers: list[Transferred]) -> None:
        self._connection.flow.is_publishing = True
        untaken = iter(transfers)
        stored = self._route(untaken)
        if self._is_attached:
            if rest := list(untaken):  # too much work for this turn of the loop
                self._connection.continue_later(partial(self._publish, rest))
            self._broker.when_synced(partial(self._note_synced, len(transfers) - len(rest), stored))

    def _route(self, transfers: Iterator[Transferred]) -> list[list[int]]:
        """Returns the first and last ids of those to accept once they are on disk."""
        routed: list[Transferred] = []

        def checked() -> Iterator[tuple[PublishAddress, Message]]:
            check, bytes_max = self._check, self._message_bytes_max
            for transfer in transfers:
                if not self._is_attached:
                    return
                try:
                    if len(transfer[2]) > bytes_max:
                        raise self._too_large()
                    publish = check(transfer[2])
                except (AmqpError, BrokerError) as refusal:
                    self._refuse(transfer[0], transfer[1], refusal)
                else:
                    routed.append(transfer)
                    yield publish

        def not_routed(index: int, address: PublishAddress, message: Message, outcome: Outcome | BrokerError) -> None:
            delivery_id, is_settled, _ = routed.pop()
            if isinstance(outcome, BrokerError):
                self._refuse(delivery_id, is_settled, outcome)
            elif outcome is Outcome.REJECTED:
                reason = "a queue is full: send again when it has been consumed"
                self._refuse(delivery_id, is_settled, AmqpError(Condition.RESOURCE_LIMIT_EXCEEDED, reason))
            elif not is_settled:
                self._settle(delivery_id, delivery_id, p.Released())

        count = self._connection.core.publish_many(checked(), not_routed, may_stop=True)
        self._session.message_stats.add("publish", count)
        stored: list[list[int]] = []
        latest = [-2, -2]
        for delivery_id, is_settled, _ in routed:
            if is_settled:
                continue
            if delivery_id == latest[1] + 1:
                latest[1] = delivery_id
            else:
                stored.append(latest := [delivery_id, delivery_id])
        self._broker.message_stats.add("publish_for_confirm", _count_of(stored))
        return stored

    def _spend_credit(self, count: int) -> bool:
        if count > self._credit:
            reason = "a message was sent without link credit: wait for a flow"
            self._session.detach(self, AmqpError(Condition.TRANSFER_LIMIT_EXCEEDED, reason))
            return False
        self._credit -= count
        self._delivery_count += count
        return True

    def _refuse(self, delivery_id: int, is_settled: bool, refusal: Refusal) -> None:
        """Reject a message. A pre-settled one can get no outcome, so its link is detached."""
        ends_link = isinstance(refusal, AmqpError) and refusal.condition in (
            Condition.RESOURCE_DELETED,
            Condition.MESSAGE_SIZE_EXCEEDED,
        )
        if is_settled or ends_link:
            self._session.detach(self, refusal)
        else:
            self._connection.note_refusal(refusal)
            self._settle(delivery_id, delivery_id, p.Rejected(as_error(refusal)))

    def _note_synced(self, count: int, stored: list[list[int]]) -> None:
        is_first = not self._synced
        if stored:
            self._session.message_stats.add_up("confirm", _count_of(stored))
        if stored and self._synced and stored[0][0] == self._synced[-1][1] + 1:
            stored[0][0] = self._synced.pop()[0]
        self._synced += stored
        self._unsynced_count -= count
        if not self._unsynced_count:
            self._accept()
        elif is_first:  # the same sync may have more for us
            self._broker.loop.execute(self._accept)

    def _accept(self) -> None:
        synced, self._synced = self._synced, []
        if self._is_attached:
            for first, last in synced:
                self._settle(first, last, _ACCEPTED)
            self._top_up()
            self._connection.flow.flush()

    def _settle(self, first: int, last: int, outcome: p.Outcome) -> None:
        self._session.send(p.Disposition(p.RECEIVER, first, last, True, outcome))

    def _top_up(self) -> bool:
        """Grant credit, if much is used up and the disk has room."""
        credit = CREDIT - self._unsynced_count
        if credit - self._credit < CREDIT // 4 or self._broker.alarm.blocked_reason is not None:
            return False
        self._credit = credit
        self._session.send_flow(self.handle, self._delivery_count, credit)
        return True


def _count_of(ranges: list[list[int]]) -> int:
    return sum([last - first + 1 for first, last in ranges])
