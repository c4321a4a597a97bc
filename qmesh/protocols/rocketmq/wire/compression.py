"""Compressed bodies. A producer compresses and says so in `sysFlag`; brokers pass the bytes through."""

import zlib
from enum import IntEnum
from typing import Any, Final

from qmesh.protocols.rocketmq.wire.codes import SysFlag
from qmesh.protocols.rocketmq.wire.errors import IllegalMessage

DECOMPRESSED_BYTES_MAX: Final = 64 * 1024 * 1024


class Codec(IntEnum):
    """The `sysFlag` bits of a body compressed each way. Go clients know only zlib."""

    LZ4 = 0x100 | SysFlag.COMPRESSED
    ZSTD = 0x200 | SysFlag.COMPRESSED
    ZLIB = 0x300 | SysFlag.COMPRESSED


_ENCODINGS: Final = {SysFlag.COMPRESSED: "deflate", Codec.ZLIB: "deflate", Codec.LZ4: "lz4", Codec.ZSTD: "zstd"}


def encoding_of(sys_flag: int) -> str:
    """The content encoding that names a body's compression."""
    return _ENCODINGS.get(sys_flag & (SysFlag.CODEC_MASK | SysFlag.COMPRESSED), "unknown")


def compress(body: bytes, codec: Codec = Codec.ZLIB) -> bytes:
    if codec is Codec.ZLIB:
        return zlib.compress(body, 5)
    if codec is Codec.ZSTD:
        return bytes(_library(codec).compress(body))
    compressor = _library(codec).Compressor(block_linked=False)  # Java can't read linked blocks.
    compressor.compress(body)
    return bytes(compressor.finish())


def decompress(body: bytes, sys_flag: int, bytes_max: int = DECOMPRESSED_BYTES_MAX) -> bytes:
    """The plain body, whether or not it was compressed. Raise `IllegalMessage` if it is damaged or too large."""
    if not sys_flag & SysFlag.COMPRESSED:
        return body
    codec = sys_flag & (SysFlag.CODEC_MASK | SysFlag.COMPRESSED)
    if codec in (Codec.ZLIB, SysFlag.COMPRESSED):  # Producers older than the choice of codec name none.
        plain = _inflate_zlib(body, bytes_max)
    elif codec in (Codec.LZ4, Codec.ZSTD):
        plain = _inflate(Codec(codec), body, bytes_max)
    else:
        raise IllegalMessage(f"the body is compressed in an unknown way (sysFlag {sys_flag:#x})")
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


def _inflate(codec: Codec, body: bytes, bytes_max: int) -> bytes | None:
    """cramjam's only bound is the buffer that it fills, so try ever larger ones."""
    import cramjam

    size = len(body) + 1024
    while True:
        size = min(8 * size, bytes_max)
        buffer = bytearray(size)
        try:
            return bytes(memoryview(buffer)[: _library(codec).decompress_into(body, buffer)])
        except cramjam.DecompressionError:
            if size == bytes_max:
                return None


def _library(codec: Codec) -> Any:
    import cramjam

    return cramjam.lz4 if codec is Codec.LZ4 else cramjam.zstd
