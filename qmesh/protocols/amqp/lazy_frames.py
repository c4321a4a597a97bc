"""The frames of a large message, which are cut from its stored payload only as the peer takes them."""

from collections.abc import Iterator

LAZY_BYTES_MIN = 256 * 1024 + 1
"""Smaller messages are encoded at once, which is quicker."""


class LazyFrames:
    def __init__(self, chunks: Iterator[bytes], payload: bytes) -> None:
        self.chunks = chunks
        self.payload = payload

    def __len__(self) -> int:
        return len(self.payload)
