"""The messages of open transactions. None reaches the store before its commit."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import attrs

from qmesh.broker.access.rules import Access
from qmesh.broker.errors import AccessRefusedError, LimitError, NotFoundError
from qmesh.broker.message import Message
from qmesh.broker.virtual_host import VirtualHost

UNCOMMITTED_BYTES_MAX = 256 * 2**20
_MESSAGE_OVERHEAD_BYTES = 512
_KEY_OVERHEAD_BYTES = 64

Entry = TypeVar("Entry")


@attrs.define
class ByteBudget:
    """Shared by the transactions of one connection."""

    used_bytes: int = 0


class Uncommitted(Generic[Entry]):
    """One transaction's messages, each with the entry by which its protocol will publish it."""

    def __init__(self, host: VirtualHost, access: Access, allowance: ByteBudget) -> None:
        self._host = host
        self._access = access
        self._allowance = allowance
        self._held: list[tuple[Entry, str, str, Message, Sequence[str]]] = []
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._held)

    def add(self, entry: Entry, exchange: str, key: str, message: Message, extra_keys: Sequence[str] = ()) -> None:
        self._host.publishable_exchange(exchange)
        size, used = _MESSAGE_OVERHEAD_BYTES + len(message.payload), self._allowance.used_bytes
        if extra_keys:  # those of a BCC header are no longer in the payload
            size += sum(_KEY_OVERHEAD_BYTES + len(key) for key in extra_keys)
        if used and used + size > UNCOMMITTED_BYTES_MAX:
            raise LimitError(
                f"a connection's open transactions may hold {UNCOMMITTED_BYTES_MAX} bytes: commit more often"
            )
        self._held.append((entry, exchange, key, message, extra_keys))
        self._bytes += size
        self._allowance.used_bytes += size

    def prepare(self) -> tuple[list[Entry], list[Entry]]:
        """The entries to publish, within `Broker.atomic`, and those whose exchange has gone.

        Half a commit can't be undone, so this raises whatever publishing would.
        """
        ready, orphaned = [], []
        for entry, exchange, key, message, extra_keys in self._held:
            self._access.check_publish(exchange)  # the right may have gone since
            try:
                self._host.queues_for(exchange, key, message, extra_keys)
            except (AccessRefusedError, NotFoundError):
                orphaned.append(entry)
            else:
                ready.append(entry)
        return ready, orphaned

    def clear(self) -> None:
        self._allowance.used_bytes -= self._bytes
        self._held, self._bytes = [], 0
