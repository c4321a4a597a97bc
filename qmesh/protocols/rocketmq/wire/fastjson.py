"""JSON bodies in the dialect of Java's fastjson, where a key may be a bare integer or an object.

Output has sorted members and no whitespace, as fastjson's has: the Go client cuts it up by hand.
"""

import re
from typing import Final, TypeVar

import msgspec

from qmesh.protocols.rocketmq.wire.errors import Malformed

T = TypeVar("T")

DIALECT_BYTES_MAX: Final = 1024 * 1024
"""For a body that isn't standard JSON, whose keys must first be rewritten, which is slow."""

_STRING = rb'"(?:[^"\\]|\\.)*+"?'
# Strings are matched only to be skipped.
_STRING_OR_ODD_KEY = re.compile(rb"%s|(\{(?:%s|[^{}\"])*+\}|(?<=[{,])-?\d++)\s*+:" % (_STRING, _STRING), re.DOTALL)


def encode_body(value: object, standard: bool = False) -> bytes:
    """Encode structs, dicts, lists and scalars. Integer keys are bare, unless `standard` asks for quotes."""
    if isinstance(value, msgspec.Struct):
        members = sorted(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
        value = {name: member for name, member in members if member is not None}
    if isinstance(value, dict):
        return b"{%s}" % b",".join(
            encode_body(str(key) if standard and isinstance(key, int) else key) + b":" + encode_body(member, standard)
            for key, member in value.items()
        )
    if isinstance(value, list | tuple):
        return b"[%s]" % b",".join(encode_body(item, standard) for item in value)
    return msgspec.json.encode(value)


def decode_body(body: bytes, shape: type[T]) -> T:
    """Decode either dialect into `shape`. An object used as a key becomes its JSON text."""
    try:
        try:
            return msgspec.json.decode(body, type=shape, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError as error:
            if len(body) > DIALECT_BYTES_MAX:
                raise Malformed(f"a body of over {DIALECT_BYTES_MAX} bytes must be standard JSON: {error}") from None
            return msgspec.json.decode(_STRING_OR_ODD_KEY.sub(_quote_key, body), type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Malformed(f"the JSON body can't be read: {error}") from None


def _quote_key(match: re.Match[bytes]) -> bytes:
    return match[0] if match[1] is None else msgspec.json.encode(match[1].decode()) + b":"
