"""Maps, lists and arrays, and the typed values in them.

    map:   size (4) | count (4) | (name size (1) | name | type (1) | value)...
    list:  size (4) | count (4) | (type (1) | value)...
    array: size (4) | type (1) | count (4) | value...

Functions here take and return what follows the size, which may be nothing. The high bits of a type say how wide its
values are, so one that is unknown here is read as bytes. So is a string that isn't in its encoding.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from qmesh.protocols.amqp010.wire.errors import ProtocolError

Map = dict[str, Any]

NESTING_MAX = 32

_STR16, _MAP, _LIST, _ARRAY = 0x95, 0xA8, 0xA9, 0xAA
_WIDTHS = (1, 2, 4, 8, 16, 32, 64, 128, -1, -2, -4, None, 5, 9, None, 0)  # negative: the width of a size in front
_YEAR_10000 = 253_402_300_800


def sized(data: bytes, width: int) -> bytes:
    if len(data) >> 8 * width:
        raise ValueError(f"{data[:40]!r}... is {len(data)} bytes long, and AMQP 0-10 allows {256**width - 1} here")
    return len(data).to_bytes(width) + data


def encode_map(entries: Mapping[str, Any]) -> bytes:
    return len(entries).to_bytes(4) + b"".join(sized(name.encode(), 1) + _encode(entries[name]) for name in entries)


def encode_strings(texts: Sequence[str]) -> bytes:
    """An array of str16, the only kind that a method has."""
    return _STR16.to_bytes() + len(texts).to_bytes(4) + b"".join(sized(text.encode(), 2) for text in texts)


def _encode(value: Any) -> bytes:
    match value:
        case None:
            return b"\xf0"
        case bool():
            return b"\x08" + value.to_bytes()
        case int() if -(2**63) <= value < 2**63:
            return b"\x31" + value.to_bytes(8, signed=True)
        case int() if 0 <= value < 2**64:
            return b"\x32" + value.to_bytes(8)
        case float():
            return b"\x33" + struct.pack(">d", value)
        case str():
            return b"\x95" + sized(value.encode(), 2)
        case bytes() | bytearray():
            return b"\xa0" + sized(bytes(value), 4)
        case UUID():
            return b"\x48" + value.bytes
        case datetime():
            return b"\x38" + int(value.timestamp()).to_bytes(8, signed=True)
        case Decimal() if value.is_finite():
            scale = max(0, -int(value.as_tuple().exponent))
            if scale < 256 and -(2**63) <= value.scaleb(scale) < 2**63:
                return b"\xd8" + struct.pack(">Bq", scale, int(value.scaleb(scale)))
        case Mapping():
            return b"\xa8" + sized(encode_map(value), 4)
        case list() | tuple():
            return b"\xa9" + sized(len(value).to_bytes(4) + b"".join(map(_encode, value)), 4)
    raise ValueError(f"an AMQP 0-10 map cannot hold {value!r}")


def decode_map(data: bytes, depth: int = 1) -> Map:
    return {_name(entry): _decode(code, value, depth) for entry, code, value in _items(_MAP, data, depth)}


def decode_array(data: bytes) -> list[Any]:
    return [_decode(code, value, 1) for _, code, value in _items(_ARRAY, data, 1)]


def amend_map(data: bytes, changes: Mapping[str, Any]) -> bytes:
    """Set entries. The others keep their bytes, and so their exact types."""
    kept = [entry for entry, _, _ in _items(_MAP, data, 1) if _name(entry) not in changes]
    return (len(kept) + len(changes)).to_bytes(4) + b"".join(kept) + encode_map(changes)[4:]


def check_map(data: bytes, kind: int = _MAP, depth: int = 1) -> None:
    """Raise unless it would decode, without making its values."""
    for _, code, value in _items(kind, data, depth):
        if _MAP <= code <= _ARRAY:
            check_map(value, code, depth + 1)


def _name(entry: bytes) -> str:
    return entry[1 : 1 + entry[0]].decode(errors="replace")


def _items(kind: int, data: bytes, depth: int) -> Iterator[tuple[bytes, int, bytes]]:
    """For each item of a map, list or array: all its bytes, its type, and its value without any size."""
    if depth > NESTING_MAX:
        raise ProtocolError(f"maps, lists and arrays may nest {NESTING_MAX} deep at most")
    if not data:
        return
    at, code = (5, data[0]) if kind == _ARRAY else (4, 0)
    count = int.from_bytes(data[at - 4 : at])
    try:
        if count > len(data):  # else an array of voids would cost nothing to send, and much to read
            raise IndexError
        for _ in range(count):
            start = at
            if kind == _MAP:
                at += 1 + data[at]
            if kind != _ARRAY:
                code = data[at]
                at += 1
            width = _WIDTHS[code >> 4]
            if width is None:
                raise ProtocolError(f"a value has the reserved type {code:#x}")
            if width < 0:
                at -= width
                width = int.from_bytes(data[at + width : at])
            end = at + width
            if end > len(data):
                raise IndexError
            yield data[start:end], code, data[at:end]
            at = end
    except IndexError:
        raise ProtocolError("a value runs past the end of its map, list or array") from None
    if at != len(data):
        raise ProtocolError("the size of a map, list or array doesn't match its count")


def _decode(code: int, value: bytes, depth: int) -> Any:
    if code == _MAP:
        return decode_map(value, depth + 1)
    if code in (_LIST, _ARRAY):
        return [_decode(each, item, depth + 1) for _, each, item in _items(code, value, depth + 1)]
    try:
        return _READERS.get(code, bytes)(value)
    except UnicodeDecodeError:
        return value


def _signed(data: bytes) -> int:
    return int.from_bytes(data, signed=True)


def _moment(data: bytes) -> datetime | int:
    seconds = _signed(data)
    return datetime.fromtimestamp(seconds, UTC) if 0 <= seconds < _YEAR_10000 else seconds


_READERS: dict[int, Callable[[bytes], Any]] = {
    **dict.fromkeys([0x01, 0x11, 0x21, 0x31], _signed),
    **dict.fromkeys([0x02, 0x12, 0x22, 0x32], int.from_bytes),
    **dict.fromkeys([0x85, _STR16], bytes.decode),
    **dict.fromkeys([0x04, 0x84, 0x94], lambda data: data.decode("iso-8859-15")),
    **dict.fromkeys([0x86, 0x96], lambda data: data.decode("utf-16-be")),
    **dict.fromkeys([0xC8, 0xD8], lambda data: Decimal(_signed(data[1:])).scaleb(-data[0])),
    0x08: any,
    0x23: lambda data: struct.unpack(">f", data)[0],
    0x27: lambda data: data.decode("utf-32-be"),
    0x33: lambda data: struct.unpack(">d", data)[0],
    0x38: _moment,
    0x48: lambda data: UUID(bytes=data),
    0xF0: lambda _: None,
}
