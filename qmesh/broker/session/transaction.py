"""A session's transactions. Nothing reaches the store before the commit, which is one atomic step on disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import attrs

from qmesh.broker.access.rules import Access
from qmesh.broker.broker import Broker
from qmesh.broker.errors import AccessRefusedError, BrokerError, LimitError, NotFoundError
from qmesh.broker.messages.message import Message
from qmesh.broker.routing.publisher import Outcome, PublishAddress
from qmesh.broker.virtual_host import VirtualHost
from qmesh.net import MemoryCharge

UNCOMMITTED_BYTES_MAX = 256 * 2**20
_ENTRY_OVERHEAD_BYTES = 512
_KEY_OVERHEAD_BYTES = 64
_PARTIAL_COMMIT = (
    "a full queue refused a message of this transaction, so its other messages were sent but nothing was acknowledged"
)


@attrs.define
class ByteBudget:
    """The bytes that one session's open transactions hold together."""

    used_bytes: int = 0
    charge: MemoryCharge | None = None
    """Counts them in the broker's memory budget too, once the session has a connection."""

    def add(self, size: int) -> None:
        self.used_bytes += size
        if self.charge is not None:
            self.charge.set(self.used_bytes)


class _Publish(NamedTuple):
    exchange: str
    key: str
    message: Message
    context: Any


class Transaction:
    """Made by `Session.transaction`. It can be used again after a commit or a rollback."""

    def __init__(self, broker: Broker, host: VirtualHost, access: Access, budget: ByteBudget) -> None:
        self._broker = broker
        self._host = host
        self._access = access
        self._budget = budget
        self._publishes: list[_Publish] = []
        self._settlements: list[Callable[[], object]] = []
        self._bytes = 0

    @property
    def has_messages(self) -> bool:
        return bool(self._publishes)

    def publish(self, exchange: str, key: str, message: Message, context: Any = None) -> None:
        """Keep a message for the commit. `context` is what `committing` gives back for it."""
        self._access.check_publish(exchange)
        self._host.publishable_exchange(exchange)
        size = len(message.payload)
        if message.extra_keys:  # those of a BCC header are no longer in the payload
            size += sum(_KEY_OVERHEAD_BYTES + len(key) for key in message.extra_keys)
        self._charge(size)
        self._publishes.append(_Publish(exchange, key, message, context))

    def on_commit(self, settle: Callable[[], object]) -> None:
        """Keep an ack or a nack for the commit. `settle` must not raise, since half a commit can't be undone."""
        self._charge(0)
        self._settlements.append(settle)

    def commit(self) -> None:
        """Answer the client once the session has synced. Nothing is done if a message's exchange has gone.

        If a full queue refuses a message, the others are stored and `LimitError` is raised. The acks and nacks are
        then dropped, so that the client doesn't lose both a job and its result.
        """
        ready, orphaned = self._prepare()
        for each in orphaned:
            self._host.publishable_exchange(each.exchange)
        refusals = []

        def not_routed(index: int, address: PublishAddress, message: Message, outcome: Outcome | BrokerError) -> None:
            if outcome is not Outcome.UNROUTABLE:
                refusals.append(outcome if isinstance(outcome, BrokerError) else LimitError(_PARTIAL_COMMIT))

        with self._atomic() as settlements:
            self._host.publish_many(((PublishAddress(*each[:2]), each.message) for each in ready), not_routed)
            if refusals:
                settlements.clear()
        if refusals:
            raise refusals[0]

    @contextmanager
    def committing(self) -> Iterator[tuple[list[Any], list[Any]]]:
        """A commit for a protocol that publishes the messages itself, inside the block.

        It gives the contexts of the messages to publish, and of those whose exchange has gone.
        """
        ready, orphaned = self._prepare()
        with self._atomic():
            yield [each.context for each in ready], [each.context for each in orphaned]

    def roll_back(self) -> None:
        self._budget.add(-self._bytes)
        self._publishes, self._settlements, self._bytes = [], [], 0

    def _charge(self, size: int) -> None:
        size, used = size + _ENTRY_OVERHEAD_BYTES, self._budget.used_bytes
        if used and used + size > UNCOMMITTED_BYTES_MAX:
            raise LimitError(
                f"a connection's open transactions may hold {UNCOMMITTED_BYTES_MAX} bytes: commit more often"
            )
        self._bytes += size
        self._budget.add(size)

    def _prepare(self) -> tuple[list[_Publish], list[_Publish]]:
        """Half a commit can't be undone, so this raises beforehand whatever publishing would."""
        if self._publishes:
            self._broker.alarm.check(sum(len(each.message.payload) for each in self._publishes))
        ready, orphaned = [], []
        for each in self._publishes:
            self._access.check_publish(each.exchange)  # the right may have gone since
            try:
                self._host.check_publish(each.exchange, each.key, each.message)
            except (AccessRefusedError, NotFoundError):
                orphaned.append(each)
            else:
                ready.append(each)
        self._host.check_fan_out([each[:3] for each in ready])
        return ready, orphaned

    @contextmanager
    def _atomic(self) -> Iterator[list[Callable[[], object]]]:
        settlements = self._settlements
        self.roll_back()
        with self._broker.atomic():
            yield settlements
            for settle in settlements:
                settle()
