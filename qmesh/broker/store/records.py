"""The log's records, to bytes and back. Integers are little-endian.

every record   u32 CRC-32 of the rest | u32 length of the whole | u64 position | u8 kind | body
MESSAGE body   u8 format | u8 priority | i64 time | i64 TTL | u32 body size | u32 n
               | n times (u64 stream id, u64 offset) | if the top bit of n is set: u32 length, extras | payload
extras         the MessagePack array [extra keys, origin]
other bodies   one MessagePack value
"""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any
from zlib import crc32

from msgspec import msgpack

from qmesh.broker.messages.message import Message


class Kind(IntEnum):
    MESSAGE = 1
    SETTLE = 2  # [stream id, [start, end, start, end, ...], and any number of `state.Sizes`]
    CREATE_STREAM = 3  # [stream id, durable]
    DROP_STREAM = 4  # [stream id]
    PUT = 5  # [table, key, value]
    DELETE = 6  # [table, key]
    BEGIN = 7  # the records from here to END count all together or not at all
    END = 8
    CHECKPOINT = 9  # the StoreState, first in each segment
    SYNCED = 10  # the segment's salt: everything before this record was on disk when it was written
    CLOSE = 11  # a clean stop, with a note for the next start
    SKIP = 12  # [stream id, start, end]: these offsets are left unused


HEADER = struct.Struct("<IIQB")
_CRC = struct.Struct("<I")
_CHECKED_HEADER = struct.Struct("<IQB")
_METADATA = struct.Struct("<BBqqII")
_TARGET = struct.Struct("<QQ")
_TARGETS_PLACE = HEADER.size + _METADATA.size
_MESSAGE = int(Kind.MESSAGE)
_HAS_EXTRAS = 1 << 31

_decode_extras = msgpack.Decoder(tuple[tuple[str, ...], int]).decode
_pack_crc = _CRC.pack
_pack_target = _TARGET.pack
_pack_message_head = struct.Struct("<IQBBBqqIIQQ").pack  # from the length to the end of the first target

Placement = tuple[int, int, int, int]
"""A message's position, the length of its record, the size of its body, and each stream's share of that length."""


def encode(kind: Kind, position: int, value: object = None) -> bytes:
    body = msgpack.encode(value)
    checked = _CHECKED_HEADER.pack(HEADER.size + len(body), position, kind) + body
    return _CRC.pack(crc32(checked)) + checked


def encode_pieces(kind: Kind, position: int, pieces: Sequence[bytes]) -> bytes:
    """A record whose body is MessagePack already, and may be large."""
    checked = b"".join([_CHECKED_HEADER.pack(HEADER.size + sum(map(len, pieces)), position, kind), *pieces])
    return b"".join([_CRC.pack(crc32(checked)), checked])  # unlike `+`, a large join lets other threads run


SYNCED_BYTES = len(encode(Kind.SYNCED, 0, bytes(8)))


def encode_messages(
    messages: Sequence[Message], position: int, time_ms: int, first_targets: Sequence[tuple[int, int]]
) -> tuple[list[bytes], list[Placement], int]:
    """The pieces of consecutive records, whose payloads are not worth copying before the batch is joined.

    Also returns where each lies, and where the last ends. Each message is given its time and its position.
    """
    count = len(first_targets)
    head_bytes = _TARGETS_PLACE + _TARGET.size * count
    (stream_id, offset), *further_targets = first_targets
    chunks: list[bytes] = []
    placements = []
    for step, message in enumerate(messages):
        payload, body_bytes, n = message.payload, message.body_bytes, count
        if message.extra_keys or message.origin:
            extras = msgpack.encode((message.extra_keys, message.origin))
            payload, n = b"".join([len(extras).to_bytes(4, "little"), extras, payload]), count | _HAS_EXTRAS
        length = head_bytes + len(payload)
        message.position, message.time_ms = position, time_ms
        message.stored_bytes = share = length // count
        checked = _pack_message_head(
            length, position, _MESSAGE, message.format, message.priority, time_ms, message.ttl_ms, body_bytes, n,
            stream_id, offset + step,
        )  # fmt: skip
        if further_targets:
            checked += _pack_targets(further_targets, step)
        chunks += (_pack_crc(crc32(payload, crc32(checked))), checked, payload)
        placements.append((position, length, body_bytes, share))
        position += length
    return chunks, placements, position


def _pack_targets(targets: Sequence[tuple[int, int]], step: int) -> bytes:
    return b"".join([_pack_target(stream_id, offset + step) for stream_id, offset in targets])


def check(data: memoryview, place: int) -> tuple[int, int, int] | None:
    """The (length, position, kind) of the record at `place`, or None if no whole and sound record starts there."""
    if place + HEADER.size > len(data):
        return None
    crc, length, position, kind = HEADER.unpack_from(data, place)
    if length <= HEADER.size or place + length > len(data) or crc32(data[place + 4 : place + length]) != crc:
        return None
    return length, position, kind


def walk(data: memoryview, place: int) -> Iterator[tuple[int, int, int, int]]:
    """The (place, length, position, kind) of each record, up to the first that is not sound."""
    while (found := check(data, place)) is not None:
        yield (place, *found)
        place += found[0]


def decode(data: memoryview, place: int, length: int) -> Any:
    return msgpack.decode(data[place + HEADER.size : place + length])


def decode_message(data: memoryview, place: int, length: int, position: int) -> Message:
    format, priority, time_ms, ttl_ms, body_bytes, count = _METADATA.unpack_from(data, place + HEADER.size)
    start = place + _TARGETS_PLACE + _TARGET.size * (count % _HAS_EXTRAS)
    extras_end = start if count < _HAS_EXTRAS else start + 4 + int.from_bytes(data[start : start + 4], "little")
    payload, share = bytes(data[extras_end : place + length]), length // (count % _HAS_EXTRAS)
    message = Message(format, payload, body_bytes, ttl_ms, priority, time_ms, position, share)
    if extras_end != start:
        message.extra_keys, message.origin = _decode_extras(data[start + 4 : extras_end])
    return message


def first_stream_id(data: memoryview, place: int) -> int:
    stream_id: int = _TARGET.unpack_from(data, place + _TARGETS_PLACE)[0]
    return stream_id


def decode_metadata(data: memoryview, place: int) -> tuple[int, int, int, Sequence[tuple[int, int]]]:
    """A message's time, TTL, body size and (stream id, offset) pairs, without copying its payload."""
    _, _, time_ms, ttl_ms, body_bytes, count = _METADATA.unpack_from(data, place + HEADER.size)
    start = place + _TARGETS_PLACE
    return (
        time_ms,
        ttl_ms,
        body_bytes,
        list(_TARGET.iter_unpack(data[start : start + _TARGET.size * (count % _HAS_EXTRAS)])),
    )
