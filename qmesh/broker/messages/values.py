"""Clients' argument tables, to canonical bytes and back. Equal tables give equal bytes."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from msgspec import msgpack

from qmesh.broker.errors import PreconditionFailedError

_DECIMAL = 1
_decode = msgpack.Decoder(ext_hook=lambda _, digits: Decimal(bytes(digits).decode())).decode


def pack_table(table: Mapping[str, Any]) -> bytes:
    try:
        return msgpack.encode(_plain(table), order="sorted")
    except (OverflowError, TypeError, ValueError) as error:
        raise PreconditionFailedError(f"a value can't be stored ({error}): use Unicode and 64-bit numbers") from None


def check_storable(**values: object) -> None:
    """Refuse before a change what the store would refuse in the middle of it."""
    pack_table(values)


def unpack_table(data: bytes) -> dict[str, Any]:
    table: dict[str, Any] = _decode(data)
    return table


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, Decimal):
        return msgpack.Ext(_DECIMAL, str(value).encode())
    return value
