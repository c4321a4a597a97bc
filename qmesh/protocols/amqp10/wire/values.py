"""The type system (part 1). A value is a format code and a body, whose size follows from the code's high four bits.

    4: empty    5 to 9: 1, 2, 4, 8 or 16 bytes    A, C, E: size (1) | content    B, D, F: size (4) | content

A zero in place of the code is followed by two values: a descriptor, and what it describes.

Reading keeps a value but not its width, and gives an array as a list. Whoever must keep types keeps the bytes.
"""

import struct
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from msgspec import Struct

from qmesh.protocols.amqp10.wire.decimals import decode_decimal, encode_decimal128
from qmesh.protocols.amqp10.wire.errors import malformed

NESTING_MAX = 64
SPARE_VALUES = 256
"""An array's items may take no bytes, so input may hold one value for each of its bytes, and this many more."""
ODD_KEYS_MAX = 256
"""In one map, of keys that aren't strings. A peer can choose numbers and UUIDs whose hashes are all alike."""
ARRAY_DESCRIPTOR_LENGTH_MAX = 128
"""An array's items share one descriptor, which whoever shows or writes them repeats for each."""

NULL = b"\x40"
LISTS, MAPS, BINARIES, STRINGS = b"\x45\xc0\xd0", b"\xc1\xd1", b"\xa0\xb0", b"\xa1\xb1"
EPOCH = datetime.fromtimestamp(0, UTC)

_ARRAYS = b"\xe0\xf0"
_MILLISECOND = timedelta(milliseconds=1)
_FIXED_SIZES = {4: 0, 5: 1, 6: 2, 7: 4, 8: 8, 9: 16}


class Symbol(str):
    __slots__ = ()


class Described(Struct, frozen=True):
    descriptor: Any
    value: Any


def _timestamp(data: bytes) -> datetime | int:
    """One that no datetime can hold stays a number of milliseconds."""
    milliseconds = int.from_bytes(data, signed=True)
    with suppress(OverflowError):
        return EPOCH + milliseconds * _MILLISECOND
    return milliseconds


_SCALARS: dict[int, Callable[[bytes], Any]] = {
    0x40: lambda _: None,
    0x41: lambda _: True,
    0x42: lambda _: False,
    0x45: lambda _: [],
    0x56: any,
    0x72: lambda data: struct.unpack(">f", data)[0],
    0x82: lambda data: struct.unpack(">d", data)[0],
    0x73: lambda data: data.decode("utf-32-be"),
    0x83: _timestamp,
    0x98: lambda data: UUID(bytes=data),
    **dict.fromkeys(b"\x43\x44\x50\x52\x53\x60\x70\x80", int.from_bytes),
    **dict.fromkeys(b"\x51\x54\x55\x61\x71\x81", partial(int.from_bytes, signed=True)),
    **dict.fromkeys(b"\x74\x84\x94", decode_decimal),
    **dict.fromkeys(BINARIES, bytes),
    **dict.fromkeys(STRINGS, bytes.decode),
    **dict.fromkeys(b"\xa3\xb3", lambda data: Symbol(data, "ascii")),
}


def body_span(data: bytes, code: int, at: int) -> tuple[int, int]:
    """Where the content of a body that begins at `at` starts and ends. The end may lie beyond `data`."""
    if code < 0x40:
        raise malformed(f"there is no format code {code:#04x}")
    if code < 0xA0:
        return at, at + _FIXED_SIZES[code >> 4]
    start = at + (4 if code & 0x10 else 1)
    return start, start + int.from_bytes(data[at:start])


class Reader:
    """Reads the values in `data[at:end]`. Anything amiss is an `AmqpError`."""

    def __init__(self, data: bytes, at: int = 0, end: int | None = None) -> None:
        self._data = data
        self.at = at
        self._end = len(data) if end is None else end
        self._values_left = self._end - at + SPARE_VALUES

    def value(self, depth: int = 0) -> Any:
        code = self._code(depth)
        return self._body(code, depth) if code else Described(self.value(depth + 1), self.value(depth + 1))

    def _code(self, depth: int) -> int:
        if depth > NESTING_MAX:
            raise malformed(f"values may nest {NESTING_MAX} deep at most")
        if self.at >= self._end:
            raise malformed("a value is cut short")
        self.at += 1
        return self._data[self.at - 1]

    def _body(self, code: int, depth: int) -> Any:
        start, end = body_span(self._data, code, self.at)
        if end > self._end:
            raise malformed("a value is cut short")
        if (convert := _SCALARS.get(code)) is None:
            return self._compound(code, start, end, depth + 1)
        self.at = end
        try:
            return convert(self._data[start:end])
        except UnicodeError:
            raise malformed("a string or a char is not Unicode, or a symbol is not ASCII") from None

    def _compound(self, code: int, start: int, end: int, depth: int) -> Any:
        if code not in LISTS + MAPS + _ARRAYS:
            raise malformed(f"there is no format code {code:#04x}")
        self.at = start + (4 if code & 0x10 else 1)
        count = int.from_bytes(self._data[start : self.at])
        self._values_left -= count
        if self._values_left < 0:
            raise malformed(f"a list, map or array claims {count} items, which is out of proportion to its size")
        outer_end, self._end = self._end, end
        items = self._array(count, depth) if code in _ARRAYS else [self.value(depth) for _ in range(count)]
        if self.at != end:
            raise malformed("the size of a list, map or array does not match its items")
        self._end = outer_end
        return _as_map(items) if code in MAPS else items

    def _array(self, count: int, depth: int) -> list[Any]:
        if not count and self.at == self._end:  # some encoders give an empty array no constructor
            return []
        if code := self._code(depth):
            return [self._body(code, depth) for _ in range(count)]
        descriptor, code = self.value(depth + 1), self._code(depth)
        is_name = isinstance(descriptor, str) and len(descriptor) <= ARRAY_DESCRIPTOR_LENGTH_MAX
        if not (is_name or isinstance(descriptor, int)):
            raise malformed(
                f"an array's descriptor must be a number, or a name of {ARRAY_DESCRIPTOR_LENGTH_MAX} characters at most"
            )
        return [Described(descriptor, self._body(code, depth)) for _ in range(count)]


def _as_map(items: list[Any]) -> dict[Any, Any]:
    keys = items[::2]
    if len(keys) > ODD_KEYS_MAX and sum(not isinstance(key, str | bytes) for key in keys) > ODD_KEYS_MAX:
        raise malformed(f"a map may have {ODD_KEYS_MAX} keys at most that are not strings, symbols or binaries")
    try:
        return dict(zip(keys, items[1::2], strict=True))
    except (TypeError, ValueError):
        raise malformed("a map needs simple keys, and a value for each") from None


def encode(value: Any, depth: int = 0) -> bytes:
    """An int is written as a long. Raises `ValueError` for what AMQP has no type for."""
    if depth > NESTING_MAX:
        raise ValueError(f"values may nest {NESTING_MAX} deep at most")
    match value:
        case None:
            return NULL
        case bool():
            return b"\x41" if value else b"\x42"
        case int() if -(2**63) <= value < 2**63:
            return b"\x81" + value.to_bytes(8, signed=True)
        case int() if 0 <= value < 2**64:
            return encode_ulong(value)
        case float():
            return b"\x82" + struct.pack(">d", value)
        case Symbol():
            return encode_symbol(value)
        case str():
            return _sized(0xA1, value.encode())
        case bytes():
            return _sized(0xA0, value)
        case datetime():
            return b"\x83" + epoch_ms(value).to_bytes(8, signed=True)
        case UUID():
            return b"\x98" + value.bytes
        case Decimal():
            return b"\x94" + encode_decimal128(value)
        case Described(int(code)):
            return b"\0" + encode_ulong(code) + encode(value.value, depth + 1)
        case Described():
            return b"\0" + encode(value.descriptor, depth + 1) + encode(value.value, depth + 1)
        case Mapping():
            return join_map([encode(each, depth + 1) for entry in value.items() for each in entry])
        case list():
            return join_list([encode(each, depth + 1) for each in value])
    raise ValueError(f"AMQP 1.0 has no type for {value!r}")


def epoch_ms(moment: datetime) -> int:
    return (moment - EPOCH) // _MILLISECOND


def encode_ulong(number: int) -> bytes:
    return b"\x53" + number.to_bytes() if number < 256 else b"\x80" + number.to_bytes(8)


def encode_symbol(text: str) -> bytes:
    if not text.isascii():
        raise ValueError(f"{text[:40]!r} must be ASCII")
    return _sized(0xA3, text.encode())


def encode_symbols(texts: Collection[str]) -> bytes:
    return _text_array(b"\xb3", texts)


def encode_strings(texts: Collection[str]) -> bytes:
    """As an array, where `encode` would write a list."""
    return _text_array(b"\xb1", texts)


def _text_array(code: bytes, texts: Collection[str]) -> bytes:
    return _counted(0xE0, len(texts), code + b"".join(len(each).to_bytes(4) + each for each in map(str.encode, texts)))


def join_list(items: Collection[bytes]) -> bytes:
    return _counted(0xC0, len(items), b"".join(items)) if items else b"\x45"


def join_map(keys_and_values: Collection[bytes]) -> bytes:
    return _counted(0xC1, len(keys_and_values), b"".join(keys_and_values))


def split_items(data: bytes) -> list[bytes]:
    """The items of an encoded list, or the keys and values of a map, each still encoded."""
    reader = Reader(data, 9 if data[0] & 0x10 else 3)
    items = []
    while (start := reader.at) < len(data):
        reader.value()
        items.append(data[start : reader.at])
    return items


def _sized(short_code: int, content: bytes) -> bytes:
    if len(content) < 256:
        return bytes((short_code, len(content))) + content
    return struct.pack(">BI", short_code | 0x10, len(content)) + content


def _counted(short_code: int, count: int, content: bytes) -> bytes:
    if len(content) < 255:
        return bytes((short_code, len(content) + 1, count)) + content
    return struct.pack(">BII", short_code | 0x10, len(content) + 4, count) + content
