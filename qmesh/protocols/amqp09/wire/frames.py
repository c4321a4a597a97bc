"""Frames.

    type (1) | channel (2) | size (4) | payload (size) | 0xCE

A message is a method frame, a header frame, and as many body frames as its body needs: none if it is empty.
"""

import struct
from collections.abc import Iterator

METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
FRAME_START = struct.Struct(">BHI")
FRAME_END = 0xCE
FRAME_OVERHEAD = FRAME_START.size + 1
FRAME_BYTES_MIN = 4096
FRAME_BYTES_MAX = 131072


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return FRAME_START.pack(kind, channel, len(payload)) + payload + b"\xce"


def content_frames(channel: int, header: bytes, body: bytes | memoryview, frame_bytes_max: int) -> bytes:
    """The frames that follow a message's method. A header cannot be split, so the caller checks that it fits."""
    return b"".join(iter_content_frames(channel, header, memoryview(body), frame_bytes_max))


def iter_content_frames(channel: int, header: bytes, body: memoryview, frame_bytes_max: int) -> Iterator[bytes]:
    step = frame_bytes_max - FRAME_OVERHEAD
    yield frame(HEADER, channel, header)
    for at in range(0, len(body), step):
        part = body[at : at + step]
        yield b"".join((FRAME_START.pack(BODY, channel, len(part)), part, b"\xce"))


HEARTBEAT_FRAME = frame(HEARTBEAT, 0, b"")
_ACK_FRAME = struct.Struct(">BHIHHQ?B")


def ack_frame(channel: int, delivery_tag: int, multiple: bool) -> bytes:
    """A basic.ack, which is the same in every dialect and too frequent to go through a method object."""
    return _ACK_FRAME.pack(METHOD, channel, 13, 60, 80, delivery_tag, multiple, FRAME_END)
