"""Bytes to commands, a whole read at a time.

Ordinary transfers and acceptances are nearly all that a broker receives, so neighbours come out as one run, with no
performative for each. That is a shortcut: whatever it leaves becomes a `Frame`, and means the same.
"""

import functools
import re

from msgspec import Struct

from qmesh.protocols.amqp10.wire.composites import Composite, compose
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition, malformed
from qmesh.protocols.amqp10.wire.frames import FRAME_BYTES_MAX, FRAME_START, frame_type
from qmesh.protocols.amqp10.wire.values import Reader


class Frame(Struct):
    channel: int
    performative: Composite
    payload: bytes = b""


class ProtocolHeader(Struct):
    """The second one, which follows SASL."""

    header: bytes


Transferred = tuple[int, bool, bytes]
"""A delivery's id, whether its sender has settled it, and the payload."""


class Transfers(Struct):
    """Frames of one link that each end a delivery, in the standard message format and with no state."""

    channel: int
    handle: int
    transfers: list[Transferred]


class Acceptances(Struct):
    """A receiver's dispositions that settle as accepted, each as its first and last id."""

    channel: int
    ranges: list[tuple[int, int]]


Command = Frame | ProtocolHeader | Transfers | Acceptances

# These match from the end of a frame's size, whichever widths the peer chose for its lists and numbers.
_UINT = rb"\x43|\x52.|\x70.{4}"
_transfer_start = re.compile(
    rb"\x02\0(..)\0\x53\x14(?:\xc0(..)|\xd0\0\0\0(.\0\0\0.))(%b)(%b)\xa0" % (_UINT, _UINT), re.DOTALL
).match
_acceptance = re.compile(
    rb"\x02\0(..)\0\x53\x15(?:\xc0.|\xd0\0\0\0.\0\0\0)[\x05\x06]\x41(%b)(\x40|%b)\x41"
    rb"\0\x53\x24(?:\x45|\xc0\x01\0|\xd0\0\0\0\x04\0\0\0\0)[\x40-\x42]?" % (_UINT, _UINT),
    re.DOTALL,
).fullmatch
# A transfer's fields after its tag: message-format, settled, more, rcv-settle-mode, state, resume, aborted, batchable.
_ordinary_rest = re.compile(
    rb"(?:\x43|\x52\0|\x70\0{4})(?:([\x40-\x42])(?:[\x40\x42](?:(?:\x40|\x50.)(?:\x40"
    rb"(?:[\x40\x42]{2}[\x40-\x42]|[\x40\x42]{0,2}))?)?)?)?",
    re.DOTALL,
).fullmatch
_frame_start = FRAME_START.unpack_from
_number = int.from_bytes


def decode(data: bytes, at: int, commands: list[Command]) -> tuple[int, int]:
    """Append what the whole frames from `at` on come to. Returns where the rest begins, and its size if that is known.

    After an `AmqpError`, `commands` has all that came before the fault.
    """
    end = len(data)
    run_key: object = None
    transfers: list[Transferred] = []
    ranges: list[tuple[int, int]] = []
    while at + 8 <= end:
        size = _frame_start(data, at)[0]
        stop = at + size
        if not 8 <= size <= FRAME_BYTES_MAX:
            commands.append(_protocol_header(data[at : at + 8]))
            at, run_key = at + 8, None
            continue
        if stop > end:
            return at, size
        if match := _transfer_start(data, at + 4, stop - 1):
            channel, short_list, long_list, handle, delivery_id = match.groups()
            payload_at = at + 13 + short_list[0] if short_list else at + 16 + long_list[0]
            tag_at = match.end()
            settled = _settled(data[tag_at + 1 + data[tag_at] : payload_at]) if payload_at <= stop else None
            if settled is not None:
                if run_key != (channel, handle):
                    run_key, transfers = (channel, handle), []
                    commands.append(Transfers(_number(channel), _number(handle[1:]), transfers))
                transfers.append((_number(delivery_id[1:]), settled, data[payload_at:stop]))
                at = stop
                continue
        elif match := _acceptance(data, at + 4, stop):
            channel, first, last = match.groups()
            if run_key != channel:
                run_key, ranges = channel, []
                commands.append(Acceptances(_number(channel), ranges))
            first_id = _number(first[1:])
            ranges.append((first_id, first_id if last == b"\x40" else _number(last[1:])))
            at = stop
            continue
        if frame := _frame(data, at, stop):
            commands.append(frame)
        at, run_key = stop, None
    return at, 0


@functools.lru_cache(maxsize=64)
def _settled(fields_after_tag: bytes) -> bool | None:
    """None if the transfer is out of the ordinary."""
    match = _ordinary_rest(fields_after_tag)
    return match[1] == b"\x41" if match else None


def _protocol_header(start: bytes) -> ProtocolHeader:
    if not start.startswith(b"AMQP"):
        raise AmqpError(
            Condition.FRAMING_ERROR, f"a frame must have 8 to {FRAME_BYTES_MAX} bytes, not {_number(start[:4])}"
        )
    return ProtocolHeader(start)


def _frame(data: bytes, at: int, stop: int) -> Frame | None:
    """None for a heartbeat."""
    _, words, kind, channel = _frame_start(data, at)
    body_at = at + 4 * words
    if words < 2 or body_at > stop:
        raise AmqpError(Condition.FRAMING_ERROR, "a frame's data offset lies outside it")
    if body_at == stop:
        return None
    reader = Reader(data, body_at, stop)
    performative = compose(reader.value())
    if not isinstance(performative, Composite):
        raise malformed("a frame must begin with a performative")
    if kind != frame_type(performative):
        raise AmqpError(Condition.FRAMING_ERROR, f"a frame of type {kind} can't hold {type(performative).__name__}")
    return Frame(channel, performative, data[reader.at : stop])
