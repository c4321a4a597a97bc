"""Typed tables. Each is declared once, beside the code that owns it:

    class QueueRow(TableRow):
        auto_delete: bool
        stream_ids: list[int]

    QUEUES = Table("queues", tuple[str, str], QueueRow)

A later release may add fields, with defaults, at the end of a row. That needs no new store format.
"""

from typing import Any, Generic, TypeVar

import attrs
import msgspec

from qmesh.broker.store.errors import FormatError

K = TypeVar("K", bound=tuple[str | int | bytes, ...])
V = TypeVar("V")


class TableRow(msgspec.Struct, array_like=True, gc=False):
    """Stored as an array of its fields, so their order is part of the format and their names are not."""


@attrs.frozen(eq=False)
class Table(Generic[K, V]):
    name: str
    """The table's name on disk."""
    key_type: type[K]
    row_type: type[V]
    """Any type that msgspec can convert to."""


class Tables:
    """The store's tables. Each is converted from plain MessagePack values to its declared types on first use.

    A table that nobody uses, such as that of a plugin which is no longer installed, is kept as it is.
    """

    def __init__(self, by_name: dict[str, dict[Any, Any]]) -> None:
        self._by_name = by_name
        self._typed: dict[object, dict[Any, Any]] = {}

    def __getitem__(self, table: Table[K, V]) -> dict[K, V]:
        rows = self._typed.get(table)
        if rows is None:
            rows = self._typed[table] = self._by_name[table.name] = _convert(table, self._by_name.get(table.name, {}))
        return rows


def _convert(table: Table[Any, Any], rows: dict[Any, Any]) -> dict[Any, Any]:
    if not rows:
        return {}
    try:
        return msgspec.convert(rows, dict[table.key_type, table.row_type], strict=False)  # type: ignore[name-defined]
    except msgspec.ValidationError as error:
        raise FormatError(
            f"the table {table.name!r} has a row that this qmesh can't read ({error}): use the release that wrote it"
        ) from None
