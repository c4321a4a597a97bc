"""Writes frames. A method is one segment; a transfer may be followed by a header segment and a body segment.

flags (1) | segment type (1) | size, with these 12 (2) | 0 | track (1) | channel (2) | 0 (4) | part of a segment

control: code (2) | packed fields        command: code (2) | 1 | sync (1) | packed fields
"""

import struct
from collections.abc import Iterator

from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.fields import pack, pack_coded

FRAME_START = struct.Struct(">BBHxBH4x")
FRAME_BYTES_MIN = 4096
FRAME_BYTES_MAX = 65535

CONTROL, COMMAND, HEADER, BODY = range(4)
LAST_FRAME, FIRST_FRAME, LAST_SEGMENT, FIRST_SEGMENT = 1, 2, 4, 8
WHOLE_SEGMENT = FIRST_FRAME | LAST_FRAME

_start = FRAME_START.pack


def frame(channel: int, method: m.Control | m.Command, sync: bool = False, limit: int = FRAME_BYTES_MAX) -> bytes:
    """One method, in as many frames of `limit` bytes as it takes. `sync` asks to be told when it is complete."""
    if isinstance(method, m.Control):
        return _segment(CONTROL, FIRST_SEGMENT | LAST_SEGMENT, channel, pack_coded(method), limit)
    return _segment(COMMAND, FIRST_SEGMENT | LAST_SEGMENT, channel, _command(method, sync), limit)


def _command(command: m.Command, sync: bool) -> bytes:
    return command.CODE.to_bytes(2) + bytes([1, sync]) + pack(command)


def _segment(kind: int, flags: int, channel: int, data: bytes, limit: int) -> bytes:
    return b"".join(_frames(kind, flags, channel, data, limit))


def _frames(kind: int, flags: int, channel: int, data: bytes | memoryview, limit: int) -> Iterator[bytes]:
    room = limit - FRAME_START.size
    for at in range(0, len(data) or 1, room):
        part = data[at : at + room]
        edges = FIRST_FRAME * (at == 0) | LAST_FRAME * (at + room >= len(data))
        yield _start(flags | edges, kind, FRAME_START.size + len(part), kind != CONTROL, channel) + part


class TransferEncoder:
    """Frames the messages that go to one destination."""

    def __init__(self, channel: int, command: m.MessageTransfer, sync: bool = False, limit: int = FRAME_BYTES_MAX):
        self._channel = channel
        self._limit = limit
        self._command = _segment(COMMAND, FIRST_SEGMENT, channel, _command(command, sync), limit)

    def encode(self, header: bytes, body: bytes) -> bytes:
        channel, limit = self._channel, self._limit
        header_size, body_size = len(header) + 12, len(body) + 12
        if header_size <= limit and body_size <= limit:
            header_start = _start(WHOLE_SEGMENT, HEADER, header_size, 1, channel)
            body_start = _start(WHOLE_SEGMENT | LAST_SEGMENT, BODY, body_size, 1, channel)
            return b"".join((self._command, header_start, header, body_start, body))
        return b"".join(self.frames(header, memoryview(body)))

    def frames(self, header: bytes, body: memoryview) -> Iterator[bytes]:
        yield self._command
        yield from _frames(HEADER, 0, self._channel, header, self._limit)
        yield from _frames(BODY, LAST_SEGMENT, self._channel, body, self._limit)


HEARTBEAT_FRAME = frame(0, m.ConnectionHeartbeat())
