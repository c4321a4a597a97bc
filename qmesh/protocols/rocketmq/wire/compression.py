"""Compressed bodies. A producer compresses and says so in `sysFlag`; brokers pass the bytes through."""

import zlib
from enum import IntEnum
from typing import Final

from qmesh.protocols.rocketmq.wire.codes import SysFlag
from qmesh.protocols.rocketmq.wire.errors import IllegalMessage

DECOMPRESSED_BYTES_MAX: Final = 64 * 1024 * 1024


class Codec(IntEnum):
    """The `sysFlag` bits of a body compressed each way. Go clients know only zlib."""

    LZ4 = 0x100 | SysFlag.COMPRESSED
    ZSTD = 0x200 | SysFlag.COMPRESSED
    ZLIB = 0x300 | SysFlag.COMPRESSED


def compress(body: bytes, codec: Codec = Codec.ZLIB) -> bytes:
    if codec is Codec.LZ4:
        import lz4.frame

        return bytes(lz4.frame.compress(body))
    if codec is Codec.ZSTD:
        import zstandard

        return zstandard.compress(body)
    return zlib.compress(body, 5)


def decompress(body: bytes, sys_flag: int, bytes_max: int = DECOMPRESSED_BYTES_MAX) -> bytes:
    """The plain body, whether or not it was compressed. Raise `IllegalMessage` if it is damaged or too large."""
    if not sys_flag & SysFlag.COMPRESSED:
        return body
    inflate = _INFLATERS.get(sys_flag & (SysFlag.CODEC_MASK | SysFlag.COMPRESSED))
    if inflate is None:
        raise IllegalMessage(f"the body is compressed in an unknown way (sysFlag {sys_flag:#x})")
    plain = inflate(body, bytes_max)
    if plain is None:
        raise IllegalMessage(f"the compressed body is damaged, or holds more than {bytes_max} bytes")
    return plain


def _inflate_zlib(body: bytes, bytes_max: int) -> bytes | None:
    inflater = zlib.decompressobj()
    try:
        plain = inflater.decompress(body, bytes_max + 1)
    except zlib.error:
        return None
    return plain if inflater.eof and len(plain) <= bytes_max else None


def _inflate_lz4(body: bytes, bytes_max: int) -> bytes | None:
    import lz4.frame

    inflater = lz4.frame.LZ4FrameDecompressor()
    try:
        plain: bytes = inflater.decompress(body, bytes_max + 1)
    except RuntimeError:
        return None
    return plain if inflater.eof and len(plain) <= bytes_max else None


def _inflate_zstd(body: bytes, bytes_max: int) -> bytes | None:
    import zstandard

    try:
        # The output limit applies only to a frame that doesn't declare its size.
        if zstandard.frame_content_size(body) > bytes_max:
            return None
        return zstandard.decompress(body, bytes_max)
    except zstandard.ZstdError:
        return None


_INFLATERS: Final = {
    SysFlag.COMPRESSED: _inflate_zlib,  # Producers older than the choice of codec set no bits.
    Codec.ZLIB: _inflate_zlib,
    Codec.LZ4: _inflate_lz4,
    Codec.ZSTD: _inflate_zstd,
}
