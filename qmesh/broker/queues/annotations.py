"""Headers that consumers add to the messages that they give back, as AMQP 1.0's modified outcome does.

A message in the log never changes, so these are rows beside it. They join it when it is redelivered or dead-lettered.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from qmesh.broker.errors import LimitError
from qmesh.broker.messages.values import pack_table, unpack_table
from qmesh.broker.store import Store, Table

ANNOTATIONS = Table("annotations", tuple[int, int], bytes)  # stream id, offset -> a packed table

MESSAGE_BYTES_MAX = 32 * 1024
QUEUE_BYTES_MAX = 8 * 2**20
"""Rows stay in memory, and one disposition can annotate thousands of messages."""

_ROW_BYTES = 256  # about what a row costs besides its content

Key = tuple[int, int]


class Annotations:
    """The annotations of one queue's messages."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._bytes = 0

    def recover(self, keys: Sequence[Key]) -> None:
        rows = self._store.table(ANNOTATIONS)
        self._bytes += sum(_cost(rows.get(key)) for key in keys)

    def get(self, key: Key) -> dict[str, Any]:
        row = self._store.table(ANNOTATIONS).get(key)
        return {} if row is None else unpack_table(row)

    def add(self, keys: Sequence[Key], annotations: Mapping[str, Any]) -> None:
        """Add to or replace the annotations of all these messages, or of none if that raises `LimitError`."""
        rows, total = self._store.table(ANNOTATIONS), self._bytes
        merged: dict[bytes | None, bytes] = {}  # by the old row, which most of the messages share
        for key in keys:
            if (old := rows.get(key)) not in merged:
                merged[old] = pack_table({**self.get(key), **annotations})
            total += _cost(merged[old]) - _cost(old)
            if len(merged[old]) > MESSAGE_BYTES_MAX or total > QUEUE_BYTES_MAX:
                raise LimitError(
                    f"annotations may take {MESSAGE_BYTES_MAX} bytes for a message, and {QUEUE_BYTES_MAX} for a queue: "
                    "send smaller ones"
                )
        self._bytes = total
        for key in keys:
            self._store.put(ANNOTATIONS, key, merged[rows.get(key)])

    def forget(self, key: Key) -> None:
        self._bytes -= _cost(self._store.table(ANNOTATIONS).get(key))
        self._store.delete(ANNOTATIONS, key)


def _cost(row: bytes | None) -> int:
    return 0 if row is None else _ROW_BYTES + len(row)
