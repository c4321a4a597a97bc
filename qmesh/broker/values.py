"""Clients' argument tables, to canonical bytes and back. Equal tables give equal bytes."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from msgspec import msgpack

_DECIMAL = 1


def pack_table(table: Mapping[str, Any]) -> bytes:
    return msgpack.encode(_plain(table), order="sorted")


def unpack_table(data: bytes) -> dict[str, Any]:
    table: dict[str, Any] = msgpack.Decoder(ext_hook=lambda _, digits: Decimal(bytes(digits).decode())).decode(data)
    return table


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, Decimal):
        return msgpack.Ext(_DECIMAL, str(value).encode())
    return value
