"""A channel's open transaction. Nothing reaches the core before the commit, which is one atomic step on disk."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from qmesh.broker import AccessRefusedError, NotFoundError
from qmesh.protocols.amqp09.server.consumer import Unsettled, Verdict
from qmesh.protocols.amqp09.server.errors import precondition_failed
from qmesh.protocols.amqp09.server.publisher import Checked
from qmesh.protocols.amqp09.wire import methods as m

if TYPE_CHECKING:
    from qmesh.protocols.amqp09.server.channel import AmqpChannel

UNCOMMITTED_BYTES_MAX = 256 * 2**20  # on all channels of one connection
MESSAGE_OVERHEAD_BYTES = 512


class Transaction:
    def __init__(self, channel: AmqpChannel) -> None:
        self._channel = channel
        self._host = channel.terms.host
        self._messages: list[Checked] = []
        self._settlements: list[tuple[Verdict, list[Unsettled]]] = []
        self._bytes = 0

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    def add_messages(self, messages: Iterable[Checked]) -> None:
        connection = self._channel.connection
        for checked in messages:
            route, message, _ = checked
            self._host.publishable_exchange(route.exchange)
            size = MESSAGE_OVERHEAD_BYTES + len(message.payload)
            if connection.uncommitted_bytes and connection.uncommitted_bytes + size > UNCOMMITTED_BYTES_MAX:
                raise precondition_failed(
                    f"a connection's open transactions may hold {UNCOMMITTED_BYTES_MAX} bytes: commit more often"
                )
            self._messages.append(checked)
            self._bytes += size
            connection.uncommitted_bytes += size

    def add_settlement(self, verdict: Verdict, entries: list[Unsettled]) -> None:
        self._settlements.append((verdict, entries))

    def commit(self) -> None:
        channel = self._channel
        messages = [each for each in self._messages if self._is_routable(each)]
        with channel.broker.atomic():
            rejected = channel.publisher.store(messages)
            for verdict, entries in self._settlements:
                channel.deliveries.conclude(verdict, entries)
        self._clear()
        if rejected:
            raise precondition_failed("partial tx completion: a full queue refused some of the messages")
        channel.answer(m.TxCommitOk(), once_synced=True)

    def roll_back(self) -> None:
        self.abandon()
        if self._channel.terms.follows_qpid:
            self._channel.deliveries.requeue_all()
        self._channel.send(m.TxRollbackOk())

    def abandon(self) -> None:
        self._channel.deliveries.restore([entry for _, entries in self._settlements for entry in entries])
        self._clear()

    def _clear(self) -> None:
        self._channel.connection.uncommitted_bytes -= self._bytes
        self._messages, self._settlements, self._bytes = [], [], 0

    def _is_routable(self, checked: Checked) -> bool:
        """The core can't undo half a commit, so whatever it would refuse must be found first."""
        route, message, extra_keys = checked
        try:
            self._host.queues_for(route.exchange, route.routing_key, message, extra_keys)
        except (AccessRefusedError, NotFoundError):  # its exchange has gone since it was published
            self._channel.publisher.handle_unroutable(route, message)
            return False
        return True
