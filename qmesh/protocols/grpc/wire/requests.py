"""Decodes requests. Protobuf sets no limit on fields, and two million empty ones fit into 4 MiB but decode to 200."""

from typing import Any, Final

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from qmesh.protocols.grpc.wire.codes import Code, Refusal
from qmesh.protocols.grpc.wire.schema import Proto

FIELDS_MAX: Final = 32_768

_VARINT, _SIZED = 0, 2
_FIXED_BYTES: Final = {1: 8, 5: 4}  # by wire type


def decode_request(request_class: Any, data: bytes) -> Proto:
    """Raises `Refusal`."""
    try:
        if len(data) > 2 * FIELDS_MAX:  # A field takes at least two bytes.
            _count_fields(memoryview(data), request_class.DESCRIPTOR, 0)
        return request_class.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise Refusal(Code.BAD_REQUEST, f"the request is not valid protobuf: {error}") from None


def _count_fields(data: memoryview, message_type: Descriptor, count: int) -> int:
    """Adds a message's fields, and those nested in them, to `count`."""
    at = 0
    while at < len(data):
        if (count := count + 1) > FIELDS_MAX:
            raise Refusal(Code.PAYLOAD_TOO_LARGE, f"a request may have {FIELDS_MAX} protobuf fields: split it")
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _SIZED:
            size, at = _varint(data, at)
            if (field := message_type.fields_by_number.get(number)) and field.message_type:
                count = _count_fields(data[at : at + size], field.message_type, count)
            at += size
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError(f"field {number} has the wire type {wire_type}")
    return count


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number has no end")
