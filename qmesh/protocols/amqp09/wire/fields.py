"""The field types of methods and properties. A struct's annotations are its wire layout."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

from msgspec import Struct

from qmesh.protocols.amqp09.wire.errors import malformed
from qmesh.protocols.amqp09.wire.tables import Table, decode_table, encode_table, long_string, short_string


class Reader:
    """Takes fields off the front of a frame's payload."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data = data
        self._at = at

    @property
    def finished(self) -> bool:
        return self._at == len(self._data)

    def take(self, size: int) -> bytes:
        start = self._at
        self._at += size
        if self._at > len(self._data):
            raise malformed("a field runs past the end of its frame")
        return self._data[start : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def short_bytes(self) -> bytes:
        return self.take(self.number(1))

    def long_bytes(self) -> bytes:
        return self.take(self.number(4))

    def text(self) -> str:
        """A short string that may hold any bytes, which are written back unchanged."""
        return self.short_bytes().decode(errors="surrogateescape")

    def name(self) -> str:
        data = self.short_bytes()
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise malformed(f"names and routing keys must be UTF-8, and {data!r} is not") from None


class FieldType(Struct, frozen=True):
    read: Callable[[Reader], Any]
    write: Callable[[Any], bytes]


def _unsigned(size: int) -> FieldType:
    return FieldType(lambda reader: reader.number(size), lambda number: number.to_bytes(size))


def _read_table(reader: Reader) -> Table:
    return decode_table(reader.long_bytes())


def _write_table(table: Table) -> bytes:
    return long_string(encode_table(table))


BIT = _unsigned(1)  # neighbouring bits share this octet, lowest first

Bit = Annotated[bool, BIT]
Octet = Annotated[int, _unsigned(1)]
Short = Annotated[int, _unsigned(2)]
Long = Annotated[int, _unsigned(4)]
LongLong = Annotated[int, _unsigned(8)]
Name = Annotated[str, FieldType(Reader.name, short_string)]
Text = Annotated[str, FieldType(Reader.text, short_string)]
Blob = Annotated[bytes, FieldType(Reader.long_bytes, long_string)]
Fields = Annotated[Table, FieldType(_read_table, _write_table)]


@functools.cache
def layout(struct_type: type) -> dict[str, FieldType]:
    """The wire type of each field of a struct, in order. A field may be optional."""
    hints = get_type_hints(struct_type, include_extras=True)
    names: tuple[str, ...] = struct_type.__struct_fields__  # type: ignore[attr-defined]
    required = {
        name: hints[name] if hasattr(hints[name], "__metadata__") else hints[name].__args__[0] for name in names
    }
    return {name: hint.__metadata__[0] for name, hint in required.items()}
