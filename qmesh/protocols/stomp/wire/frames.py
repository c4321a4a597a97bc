"""A STOMP frame, and how each version writes one.

COMMAND LF | NAME:VALUE LF ... | LF | body | NUL
"""

import re
from collections.abc import Mapping

import attrs

VERSIONS = ("1.0", "1.1", "1.2")
HEARTBEAT = b"\n"
END = b"\0"
CONNECT_COMMANDS = ("CONNECT", "STOMP")

# No version can escape NUL, and 1.0 can escape nothing. A value must still never end its line or its frame.
_ESCAPES_1_0 = {"\0": "\N{REPLACEMENT CHARACTER}", "\n": "\\n"}
_ESCAPES_1_1 = _ESCAPES_1_0 | {"\\": "\\\\", ":": "\\c"}
_ESCAPES_1_2 = _ESCAPES_1_1 | {"\r": "\\r"}
_VALUE_ESCAPES = {"1.0": _ESCAPES_1_0, "1.1": _ESCAPES_1_1, "1.2": _ESCAPES_1_2}
_VALUE_TABLES = {version: str.maketrans(escapes) for version, escapes in _VALUE_ESCAPES.items()}
_NAME_TABLES = {version: table | {ord(":"): "\\c"} for version, table in _VALUE_TABLES.items()}
_find_special = re.compile(r"[\0\n\r:\\]").search

_QUOTED_CHARACTERS_MAX = 80
_BOOLEANS = {"true": True, "false": False}


class FrameError(Exception):
    """A client's frame is malformed, or asks for something that makes no sense. The text is for its ERROR frame."""

    def __init__(self, reason: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.headers = headers or {}
        """Further headers for the ERROR frame."""


@attrs.define
class Frame:
    """A frame from a client. The methods that read a header raise `FrameError` if its value is of the wrong kind."""

    command: str
    headers: dict[str, str] = attrs.field(factory=dict, repr=lambda headers: str(list(headers)))  # one is a password
    body: bytes = b""
    head_bytes: int = attrs.field(default=0, eq=False)
    """The size of the command and the headers as they were sent."""

    def required(self, name: str) -> str:
        if name not in self.headers:
            raise FrameError(f"{self.command} needs the header {name!r}")
        return self.headers[name]

    def integer(self, name: str, least: int = 0, most: int = 2**63 - 1) -> int | None:
        if (text := self.headers.get(name)) is None:
            return None
        digits = text.strip().removeprefix("-")
        if not (digits.isascii() and digits.isdigit() and len(digits) < 20 and least <= int(text.strip()) <= most):
            raise FrameError(f"the header {name!r} is {quoted(text)}: write a whole number from {least} to {most}")
        return int(text.strip())

    def boolean(self, name: str, default: bool = False) -> bool:
        if (text := self.headers.get(name)) is None:
            return default
        if (value := _BOOLEANS.get(text.strip().lower())) is None:
            raise FrameError(f"the header {name!r} is {quoted(text)}: write true or false")
        return value


def quoted(text: str) -> str:
    """A client's text, cut to a length that suits an error."""
    return repr(text[:_QUOTED_CHARACTERS_MAX])


def negotiate_version(connect_headers: Mapping[str, str]) -> str:
    """The highest version that both ends know."""
    accepted = [each.strip() for each in connect_headers.get("accept-version", "1.0").split(",")]
    for version in reversed(VERSIONS):
        if version in accepted:
            return version
    raise FrameError(f"accept-version names none of {', '.join(VERSIONS)}", {"version": ",".join(VERSIONS)})


def encode_head(command: str, headers: Mapping[str, str], version: str) -> bytes:
    """The part of a frame before its body."""
    if _find_special("".join((*headers, *headers.values()))):
        names, values = _NAME_TABLES[version], _VALUE_TABLES[version]
        lines = [f"{name.translate(names)}:{value.translate(values)}" for name, value in headers.items()]
    else:
        lines = list(map(":".join, headers.items()))
    return "\n".join((command, *lines, "\n")).encode(errors="replace")


def encode_frame(command: str, headers: Mapping[str, str], version: str, body: bytes = b"") -> bytes:
    return encode_head(command, headers, version) + body + END
