"""Turns a client's bytes into frames, at a cost that doesn't depend on how they were cut into reads."""

import io
import re

from qmesh.protocols.stomp.wire.frames import CONNECT_COMMANDS, Frame, FrameError, negotiate_version, quoted

HEAD_BYTES_MAX = 64 * 1024
"""For a frame's command and headers together."""
HEADERS_MAX = 1000

COMMANDS = (
    *CONNECT_COMMANDS,
    "SEND",
    "SUBSCRIBE",
    "UNSUBSCRIBE",
    "ACK",
    "NACK",
    "BEGIN",
    "COMMIT",
    "ABORT",
    "DISCONNECT",
)
_COMMAND_BYTES_MAX = max(map(len, COMMANDS)) + len(b"\r\n")
_FIRST_LINES = [f"{command}{eol}".encode() for command in COMMANDS for eol in ("\n", "\r\n")]
_ESCAPED = {"n": "\n", "r": "\r", "c": ":", "\\": "\\"}

_find_frame = re.compile(rb"[^\r\n\0]").search  # heartbeats and padding lie between frames
_find_blank_line = re.compile(rb"\n\r?\n").search
_replace_escapes = re.compile(r"\\(.?)", re.DOTALL).sub


class FrameParser:
    """Reads one client's frames. It learns their version from the first, which is the client's CONNECT."""

    def __init__(self, body_bytes_max: int) -> None:
        self.version: str | None = None
        self._body_bytes_max = body_bytes_max
        self._head = bytearray()  # the start of a head whose end hasn't come
        self._frame: Frame | None = None  # the frame whose body is being read
        self._content_length: int | None = None
        self._body: io.BytesIO | None = None  # the start of that body

    @property
    def unfinished_bytes(self) -> int:
        head_bytes = len(self._head) if self._frame is None else self._frame.head_bytes
        return head_bytes + (0 if self._body is None else self._body.tell())

    def feed(self, data: bytes, frames: list[Frame]) -> None:
        """Add to `frames` those that `data` completes. After a `FrameError` the parser can't be used again."""
        at = 0
        try:
            while at < len(data):
                at = self._read_head(data, at) if self._frame is None else self._read_body(data, at, frames)
        except FrameError as error:
            if self._frame is not None and "receipt" in self._frame.headers:
                error.headers = {**error.headers, "receipt-id": self._frame.headers["receipt"]}
            raise

    def _read_head(self, data: bytes, at: int) -> int:
        if not self._head:
            if (first := _find_frame(data, at)) is None:
                return len(data)
            at = first.start()
            if blank_line := _find_blank_line(data, at, at + HEAD_BYTES_MAX):
                self._start_frame(data[at : blank_line.end()])
                return blank_line.end()
        head, known_bytes = self._head, len(self._head)
        head += data[at : at + HEAD_BYTES_MAX - known_bytes]
        if blank_line := _find_blank_line(head, max(known_bytes - 2, 0)):
            self._head = bytearray()
            self._start_frame(bytes(head[: blank_line.end()]))
            return at + blank_line.end() - known_bytes
        start = bytes(head[:_COMMAND_BYTES_MAX])
        if not any(line.startswith(start[: len(line)]) for line in _FIRST_LINES):
            raise _unknown_command(start.partition(b"\n")[0].decode(errors="replace"))
        if head.find(0, known_bytes) >= 0:
            raise _early_nul()
        if len(head) == HEAD_BYTES_MAX:
            raise FrameError(f"a frame's headers may take {HEAD_BYTES_MAX} bytes: put more of the message in its body")
        return len(data)

    def _start_frame(self, head: bytes) -> None:
        try:
            text = head.decode()
        except UnicodeDecodeError:
            raise FrameError("a frame's command and headers must be UTF-8") from None
        command, *lines, _, _ = text.replace("\r\n", "\n").split("\n")
        if command not in COMMANDS:
            raise _unknown_command(command)
        if "\0" in text:
            raise _early_nul()
        if len(lines) > HEADERS_MAX:
            raise FrameError(f"a frame may have {HEADERS_MAX} headers: put more of the message in its body")
        headers: dict[str, str] = {}
        for line in lines:
            name, colon, value = line.partition(":")
            if not (name and colon):  # the line isn't quoted, since it may be a password
                raise FrameError(f"header {lines.index(line) + 1} of {command} is not NAME:VALUE")
            if name not in headers:  # of repeated headers the first counts
                headers[name] = value
        self._frame = frame = Frame(command, headers, b"", len(head))
        if self.version is None and command in CONNECT_COMMANDS:
            self.version = negotiate_version(headers)
        if self.version == "1.0":
            frame.headers = {name: value.lstrip(" ") for name, value in headers.items()}
        elif "\\" in text and command != "CONNECT":
            frame.headers = {_unescaped(name): _unescaped(value) for name, value in headers.items()}
        self._content_length = frame.integer("content-length")
        self._check_body_size(self._content_length or 0)

    def _read_body(self, data: bytes, at: int, frames: list[Frame]) -> int:
        known_bytes = 0 if self._body is None else self._body.tell()
        if self._content_length is not None:
            end = min(at + self._content_length - known_bytes, len(data))
        else:
            end = len(data) if (nul := data.find(0, at)) < 0 else nul
            self._check_body_size(known_bytes + end - at)
        if end == len(data) or self._body is not None:
            self._body = self._body or io.BytesIO()
            self._body.write(memoryview(data)[at:end])
            if end == len(data):
                return end
        if data[end]:
            raise FrameError(f"no NUL follows the {self._content_length} bytes of content-length: count them in UTF-8")
        assert self._frame is not None
        self._frame.body = data[at:end] if self._body is None else self._body.getvalue()
        frames.append(self._frame)
        self._frame = self._body = None
        return end + 1

    def _check_body_size(self, size: int) -> None:
        if size > self._body_bytes_max:
            raise FrameError(f"a message may take {self._body_bytes_max} bytes: split it, or raise message_bytes_max")


def _unescaped(text: str) -> str:
    try:
        return _replace_escapes(lambda escape: _ESCAPED[escape[1]], text)
    except KeyError:
        raise FrameError(r"a header has a backslash that isn't part of \n, \r, \c or \\: write it twice") from None


def _unknown_command(line: str) -> FrameError:
    return FrameError(f"{quoted(line[:_COMMAND_BYTES_MAX])} is not a STOMP command: use one of {', '.join(COMMANDS)}")


def _early_nul() -> FrameError:
    return FrameError("a frame has a NUL among its headers: end them with an empty line")
