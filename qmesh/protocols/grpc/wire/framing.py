"""gRPC's framing of the messages in one HTTP/2 stream.

| u8 compressed | u32 size | protobuf | ...
"""

import struct
from typing import Final

from qmesh.protocols.grpc.wire.codes import Code, Refusal

_PREFIX: Final = struct.Struct(">BI")


def frame(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message


class MessageReader:
    """Gathers a stream's bytes into messages, and judges each one's size before it waits for the rest."""

    __slots__ = ("_bytes_max", "_held", "needed_bytes")

    def __init__(self, bytes_max: int) -> None:
        self._bytes_max = bytes_max
        self._held = bytearray()
        self.needed_bytes = 0
        """The whole size of the unfinished message, once that is known."""

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    def feed(self, data: bytes) -> list[bytes]:
        """The messages that `data` completes. Raises `Refusal`."""
        if self._held:
            self._held += data
            if len(self._held) < self.needed_bytes:
                return []
            data = bytes(self._held)
            self._held.clear()
        messages, start, self.needed_bytes = [], 0, 0
        while len(data) - start >= _PREFIX.size:
            is_compressed, size = _PREFIX.unpack_from(data, start)
            if is_compressed:
                raise Refusal(Code.UNSUPPORTED, "the request is compressed: turn off gRPC's compression")
            if size > self._bytes_max:
                reason = f"a request of {size} bytes is over this call's limit of {self._bytes_max}: split it"
                raise Refusal(Code.PAYLOAD_TOO_LARGE, reason)
            if (end := start + _PREFIX.size + size) > len(data):
                self.needed_bytes = end - start
                break
            messages.append(data[start + _PREFIX.size : end])
            start = end
        self._held += data[start:]
        return messages
