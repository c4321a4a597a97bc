"""The two links of the `/management` node. A client sends requests on one, and gets responses on its namesake."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from qmesh.protocols.amqp10.server.inbound import InboundLink
from qmesh.protocols.amqp10.server.management import respond
from qmesh.protocols.amqp10.server.nodes import Node, echoed
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.decoder import Transferred
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition
from qmesh.protocols.amqp10.wire.frames import TransferEncoder
from qmesh.protocols.amqp10.wire.values import Symbol

if TYPE_CHECKING:
    from qmesh.protocols.amqp10.server.session import Session

ADDRESS = "/management"
REQUEST_BYTES_MAX = 128 * 1024
UNANSWERED_MAX = 8
"""How many requests of one link may wait for the disk, or for credit for their responses."""

_PAIRED = {Symbol("paired"): True}


def is_for_management(attach: p.Attach) -> bool:
    terminus = attach.target if attach.role is p.SENDER else attach.source
    return isinstance(terminus, p.Terminus) and terminus.address == ADDRESS


class RequestLink(InboundLink):
    """Gets credit even while the disk is nearly full, so that a client can purge or delete a queue."""

    def __init__(self, session: Session, attach: p.Attach) -> None:
        super().__init__(session, attach, Node(ADDRESS))
        self._name = attach.name
        self._message_bytes_max = REQUEST_BYTES_MAX
        self._unanswered_count = 0

    def describe(self, attach: p.Attach, answer: p.Attach) -> None:
        super().describe(attach, answer)
        answer.properties = _PAIRED

    def _too_large(self) -> AmqpError:
        return AmqpError(Condition.MESSAGE_SIZE_EXCEEDED, f"a management request may take {REQUEST_BYTES_MAX} bytes")

    def _take_messages(self, transfers: list[Transferred]) -> None:
        if self._spend_credit(len(transfers)):
            self._unanswered_count += len(transfers)
            try:
                for transfer in transfers:
                    self._serve(*transfer)
            except AmqpError as error:
                self._session.detach(self, error)

    def _serve(self, delivery_id: int, is_settled: bool, request: bytes) -> None:
        if (responses := self._session.response_links.get(self._name)) is None:
            reason = f"a request needs a link for its response: attach a receiver of the same name to {ADDRESS}"
            raise AmqpError(Condition.PRECONDITION_FAILED, reason)
        if self._connection.assembling_bytes > 2 * self._broker.settings.message_bytes_max:
            raise AmqpError(Condition.RESOURCE_LIMIT_EXCEEDED, "too many responses are unread: give their links credit")
        responses.add(respond(self._connection.core, request), self._answered)
        if not is_settled:
            self._broker.when_synced(partial(self._accept_request, delivery_id))

    def _accept_request(self, delivery_id: int) -> None:
        if self._is_attached:
            self._settle(delivery_id, delivery_id, p.Accepted())
            self._connection.flow.flush()

    def _answered(self) -> None:
        self._unanswered_count -= 1
        if self._is_attached and self._top_up():
            self._connection.flow.flush()

    def _top_up(self) -> bool:
        credit = UNANSWERED_MAX - self._unanswered_count
        if credit - self._credit < UNANSWERED_MAX // 2:
            return False
        self._credit = credit
        self._session.send_flow(self.handle, self._delivery_count, credit)
        return True


class ResponseLink:
    """Sends responses in order and presettled, each once what its request changed is on disk."""

    def __init__(self, session: Session, attach: p.Attach) -> None:
        if attach.name in session.response_links:
            raise AmqpError(Condition.PRECONDITION_FAILED, f"a receiver of that name is attached to {ADDRESS} already")
        session.response_links[attach.name] = self
        self._session = session
        self._connection = session.connection
        self._name = attach.name
        self.handle = attach.handle
        self._encoder = TransferEncoder(session.channel, self.handle, True, self._connection.frame_bytes_max)
        self._message_bytes_max = attach.max_message_size or 2**64
        self._waiting: deque[tuple[bytes, Callable[[], None]]] = deque()
        self._delivery_count = self._credit = self._synced_count = 0
        self._is_draining = False

    def describe(self, attach: p.Attach, answer: p.Attach) -> None:
        answer.source, answer.target = p.Source(ADDRESS), echoed(attach.target)
        answer.snd_settle_mode, answer.properties = p.SETTLED, _PAIRED

    def add(self, response: bytes, done: Callable[[], None]) -> None:
        """`done` is called when the response is sent, or this link has ended."""
        self._waiting.append((response, done))
        self._connection.count_assembling(len(response))
        self._connection.broker.when_synced(self._note_synced)

    def take_flow(self, flow: p.Flow) -> None:
        if flow.link_credit is not None:
            self._credit = p.credit_left(flow.link_credit, flow.delivery_count, self._delivery_count)
        self._is_draining = flow.drain
        if flow.echo and not flow.drain:
            self._session.send_flow(self.handle, self._delivery_count, self._credit)
        self.resume()

    def resume(self) -> None:
        outgoing = self._session.outgoing
        while self._synced_count and self._credit and outgoing.window > 0 and self._connection.flow.link.is_writable:
            if (size := len(self._waiting[0][0])) > self._message_bytes_max:
                reason = f"a response takes {size} bytes: raise the link's max-message-size"
                self._session.detach(self, AmqpError(Condition.MESSAGE_SIZE_EXCEEDED, reason))
                return
            self._synced_count -= 1
            self._credit -= 1
            self._delivery_count += 1
            response, done = self._pop()
            outgoing.send(self._encoder, response)
            done()
        is_sending = (self._synced_count and self._credit) or outgoing.withheld_for is self._encoder
        if self._is_draining and not is_sending:
            self._delivery_count += self._credit
            self._credit, self._is_draining = 0, False
            self._session.send_flow(self.handle, self._delivery_count, 0, drain=True)

    def stop(self, broker_is_stopping: bool = False) -> None:
        del self._session.response_links[self._name]
        self._synced_count, self._is_draining = 0, False
        if self._session.outgoing.withheld_for is self._encoder:
            self._session.outgoing.drop_withheld()
        while self._waiting:
            self._connection.broker.loop.execute(self._pop()[1])  # later, since the whole session may be ending

    def _pop(self) -> tuple[bytes, Callable[[], None]]:
        self._connection.count_assembling(-len(self._waiting[0][0]))
        return self._waiting.popleft()

    def _note_synced(self) -> None:
        if self._waiting:  # or else the link has ended
            self._synced_count += 1
            self.resume()
            self._connection.flow.flush()
