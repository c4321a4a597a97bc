"""Packed structs, which is what methods and properties are. A class's annotations are its wire layout.

    flags (2) | the fields whose flags are set

The flag of the first field is the lowest bit of the first byte. A bit field is nothing but its flag. A field that is
None is left out, and one that was left out reads as its default.
"""

import functools
import struct
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_type_hints
from uuid import UUID

from msgspec import Struct

from qmesh.protocols.amqp010.wire import ranges, values
from qmesh.protocols.amqp010.wire.errors import ProtocolError


class Packed(Struct):
    CODE: ClassVar[int]
    """Its class's code, then its own, a byte each."""


P = TypeVar("P", bound=Packed)


class FieldType(Struct, frozen=True):
    width: int
    """Of the value or, if `is_sized`, of the size in front of it."""
    is_sized: bool
    read: Callable[[bytes], Any]
    write: Callable[[Any], bytes]


def _unsigned(width: int) -> FieldType:
    return FieldType(width, False, int.from_bytes, lambda number: number.to_bytes(width))


def read_name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ProtocolError(f"names and routing keys must be UTF-8, and {data!r} is not") from None


def _text(width: int) -> FieldType:
    """A text field, which may hold any bytes. They are written back unchanged."""
    errors = "surrogateescape"
    return FieldType(width, True, lambda data: data.decode(errors=errors), lambda text: text.encode(errors=errors))


def _read_ranges(data: bytes) -> ranges.Ranges:
    if len(data) % 8:
        raise ProtocolError("a sequence set must be pairs of ids")
    return tuple(struct.iter_unpack(">II", data))


def _write_id(number: int) -> bytes:
    return (number & ranges.ID_MASK).to_bytes(4)


def _write_ranges(pairs: ranges.Ranges) -> bytes:
    return b"".join(_write_id(first) + _write_id(last) for first, last in pairs)


_BIT = FieldType(0, False, lambda _: True, lambda _: b"")

Bit = Annotated[bool, _BIT]
Uint8 = Annotated[int, _unsigned(1)]
Uint16 = Annotated[int, _unsigned(2)]
Uint32 = Annotated[int, _unsigned(4)]
Uint64 = Annotated[int, _unsigned(8)]
CommandId = Annotated[int, FieldType(4, False, int.from_bytes, _write_id)]
Uuid = Annotated[UUID, FieldType(16, False, lambda data: UUID(bytes=data), lambda uuid: uuid.bytes)]
Name = Annotated[str, FieldType(1, True, read_name, str.encode)]
Str8 = Annotated[str, _text(1)]
Str16 = Annotated[str, _text(2)]
Vbin16 = Annotated[bytes, FieldType(2, True, bytes, bytes)]
Vbin32 = Annotated[bytes, FieldType(4, True, bytes, bytes)]
Commands = Annotated[ranges.Ranges, FieldType(2, True, _read_ranges, _write_ranges)]
Map = Annotated[values.Map, FieldType(4, True, values.decode_map, values.encode_map)]
Strings = Annotated[list[str], FieldType(4, True, values.decode_array, values.encode_strings)]


@functools.cache
def layout(kind: type[Packed]) -> dict[str, FieldType]:
    hints = get_type_hints(kind, include_extras=True)
    required = {name: hints[name] for name in kind.__struct_fields__}
    required |= {name: get_args(hint)[0] for name, hint in required.items() if not hasattr(hint, "__metadata__")}
    return {name: hint.__metadata__[0] for name, hint in required.items()}


def pack(value: Packed) -> bytes:
    flags, parts = 0, []
    for index, (name, field) in enumerate(layout(type(value)).items()):
        item = getattr(value, name)
        if item is not None and (item or field is not _BIT):
            flags |= 1 << index
            data = field.write(item)
            parts.append(values.sized(data, field.width) if field.is_sized else data)
    return flags.to_bytes(2, "little") + b"".join(parts)


def unpack(kind: type[P], data: bytes) -> P:
    """Fields beyond those that we know are passed over."""
    flags, at, found = int.from_bytes(data[:2], "little"), min(2, len(data)), {}
    for name, field in layout(kind).items():
        if flags & 1:
            end = at + field.width
            if field.is_sized:
                at, end = end, end + int.from_bytes(data[at:end])
            if end > len(data):
                raise ProtocolError(f"the {name} of a {kind.__name__} runs past its end")
            found[name] = field.read(data[at:end])
            at = end
        flags >>= 1
    return kind(**found)


def pack_coded(value: Packed) -> bytes:
    """A struct32, without its size."""
    return value.CODE.to_bytes(2) + pack(value)
