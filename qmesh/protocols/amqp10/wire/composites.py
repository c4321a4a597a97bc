"""Composite types (1.4): described lists whose fields have names, types and defaults."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, ClassVar, NamedTuple, get_args, get_origin, get_type_hints
from uuid import UUID

import msgspec

from qmesh.protocols.amqp10.wire.errors import malformed
from qmesh.protocols.amqp10.wire.values import (
    NULL,
    Described,
    Symbol,
    encode,
    encode_symbol,
    encode_symbols,
    encode_ulong,
    join_list,
)

_BY_DESCRIPTOR: dict[int | str, type["Composite"]] = {}


class Composite(msgspec.Struct, repr_omit_defaults=True):
    CODE: ClassVar[int]

    def encode(self) -> bytes:
        items = [
            NULL if (value := getattr(self, name)) == default else field_type.write(value)
            for name, field_type, default in _layout(type(self))
        ]
        while items and items[-1] == NULL:
            items.pop()
        return b"\0" + encode_ulong(self.CODE) + join_list(items)


def described_as(name: str, code: int) -> Callable[[Any], Any]:
    def register(kind: type[Composite]) -> type[Composite]:
        kind.CODE = code
        _BY_DESCRIPTOR[code] = _BY_DESCRIPTOR[f"amqp:{name}:list"] = kind
        return kind

    return register


def compose(value: Any) -> Any:
    """The composite that a value describes, or the value itself if it is none that we know."""
    if not (isinstance(value, Described) and isinstance(value.descriptor, int | str)):
        return value
    kind = _BY_DESCRIPTOR.get(value.descriptor)
    if kind is None:
        return value
    if not isinstance(value.value, list):
        raise malformed(f"{kind.__name__} must be a list")
    items = iter(value.value)
    fields = {}
    for name, field_type, default in _layout(kind):
        item = next(items, None)
        field = default if item is None else field_type.read(item)
        if field is msgspec.NODEFAULT:
            raise malformed(f"the {name.replace('_', '-')} of {kind.__name__} is missing or has the wrong type")
        fields[name] = field
    return kind(**fields)


class FieldType(NamedTuple):
    read: Callable[[Any], Any]
    """Gives `NODEFAULT` for a value of another type."""
    write: Callable[[Any], bytes]


@functools.cache
def _layout(kind: type[Composite]) -> list[tuple[str, FieldType, Any]]:
    hints = get_type_hints(kind, include_extras=True)

    def field_type(hint: Any) -> Any:
        return get_args(hint)[1] if get_origin(hint) is Annotated else field_type(get_args(hint)[0])

    return [(each.name, field_type(hints[each.name]), each.default) for each in msgspec.structs.fields(kind)]


def _plain(*kinds: type, write: Callable[[Any], bytes] = encode) -> FieldType:
    def read(value: Any) -> Any:
        if not isinstance(value, kinds):
            return msgspec.NODEFAULT
        return str(value) if isinstance(value, Symbol) else value  # msgspec writes no subclass of str

    return FieldType(read, write)


def _unsigned(code: bytes, size: int) -> FieldType:
    limit = 256**size
    return FieldType(
        lambda value: value if type(value) is int and 0 <= value < limit else msgspec.NODEFAULT,
        lambda number: code + number.to_bytes(size),
    )


def _read_symbols(value: Any) -> Any:
    symbols = tuple(value) if isinstance(value, list) else (value,)
    return symbols if all(isinstance(each, str) for each in symbols) else msgspec.NODEFAULT


def _write_any(value: Any) -> bytes:
    return value.encode() if isinstance(value, Composite) else encode(value)


Boolean = Annotated[bool, _plain(bool)]
UByte = Annotated[int, _unsigned(b"\x50", 1)]
UShort = Annotated[int, _unsigned(b"\x60", 2)]
UInt = Annotated[int, _unsigned(b"\x70", 4)]
ULong = Annotated[int, _unsigned(b"\x80", 8)]
Timestamp = Annotated[datetime | int, _plain(datetime, int)]
Binary = Annotated[bytes, _plain(bytes)]
MessageId = Annotated[int | UUID | bytes | str, _plain(int, UUID, bytes, str)]
Text = Annotated[str, _plain(str)]
Name = Annotated[str, _plain(str, write=encode_symbol)]
Names = Annotated[tuple[str, ...], FieldType(_read_symbols, encode_symbols)]
Map = Annotated[dict[Any, Any], _plain(dict)]
Anything = Annotated[Any, FieldType(compose, _write_any)]
