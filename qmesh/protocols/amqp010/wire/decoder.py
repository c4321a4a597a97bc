"""Reads frames, and puts their segments together. The same for both ends, after the protocol header."""

import struct

from msgspec import Struct

from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.fields import unpack
from qmesh.protocols.amqp010.wire.frames import (
    BODY,
    COMMAND,
    CONTROL,
    FIRST_FRAME,
    FIRST_SEGMENT,
    FRAME_BYTES_MAX,
    FRAME_START,
    HEADER,
    LAST_FRAME,
    LAST_SEGMENT,
    WHOLE_SEGMENT,
)

SEGMENT_BYTES_MAX = 256 * 2**10

_ALONE = FIRST_SEGMENT | LAST_SEGMENT | WHOLE_SEGMENT
_OPENING = FIRST_SEGMENT | WHOLE_SEGMENT
_CLOSING = LAST_SEGMENT | WHOLE_SEGMENT
_ASSEMBLY_OVERHEAD_BYTES = 512
_KNOWN_TRANSFERS_MAX = 256
_KNOWN_TRANSFER_BYTES_MAX = 300
_ONE_ACCEPT = b"\x04\x02\x01\x00\x01\x00\x00\x08"  # and then the first and last id

_frame_start = FRAME_START.unpack_from
_one_range = struct.Struct(">II").unpack_from


class Limits(Struct, frozen=True):
    frame_bytes_max: int = FRAME_BYTES_MAX
    body_bytes_max: int = 128 * 2**20
    """All unfinished messages together may be twice this."""
    segment_bytes_max: int = SEGMENT_BYTES_MAX
    """For a method or a header."""


class Call(Struct, gc=False):
    """A control, or any command but a transfer."""

    channel: int
    method: m.Control | m.Command | m.Unsupported
    sync: bool = False


Transfer = tuple[m.MessageTransfer, bytes, bytes]
"""The command, which others may share, the undecoded header, and the body."""


class Transfers(Struct):
    """Transfers that follow each other on a channel. Each is a command, with an id of its own."""

    channel: int
    messages: list[Transfer]
    sync: bool = False
    """Whether any has the flag."""


class Oversized(Struct):
    """A transfer whose body was beyond the limit, and was not kept."""

    channel: int
    body_bytes: int


Incoming = Call | Transfers | Oversized


class _Assembly(Struct):
    segments: dict[int, bytearray]
    kind: int = -1
    is_mid_segment: bool = False
    body_bytes: int = 0


class Decoder:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.needed = 0
        """How many bytes the next call needs in order to get further."""
        self._assemblies: dict[tuple[int, int], _Assembly] = {}  # by channel and track
        self.assembled_bytes = 0
        self._known_transfers: dict[bytes, tuple[m.MessageTransfer, bool]] = {}

    def decode(self, data: bytes, at: int, out: list[Incoming]) -> int:
        """Append what is complete in `data[at:]`, and return the position after the last whole frame."""
        limits, assemblies, length = self.limits, self._assemblies, len(data)
        frame_max = limits.frame_bytes_max
        plain_max = min(frame_max, limits.body_bytes_max, limits.segment_bytes_max)
        self.needed = 12
        while at + 12 <= length:
            flags, kind, size, track, channel = _frame_start(data, at)
            if not 12 <= size <= frame_max or flags > 15 or kind > BODY or track != (kind != CONTROL):
                raise _bad_frame(data[at : at + 12], size, frame_max)
            end = at + size
            if end > length:
                self.needed = size
                break
            if assemblies and (channel, track) in assemblies:
                pass
            elif flags == _OPENING and kind == COMMAND and end + 12 <= length:
                # Nearly every message is three frames in a row.
                flags_2, kind_2, size_2, track_2, channel_2 = _frame_start(data, end)
                body_at = end + size_2
                if (
                    flags_2 == WHOLE_SEGMENT
                    and kind_2 == HEADER
                    and 12 <= size_2 <= plain_max
                    and body_at + 12 <= length
                ):
                    flags_3, kind_3, size_3, track_3, channel_3 = _frame_start(data, body_at)
                    after = body_at + size_3
                    if (
                        flags_3 == _CLOSING
                        and kind_3 == BODY
                        and 12 <= size_3 <= plain_max
                        and after <= length
                        and channel == channel_2 == channel_3
                        and track_2 == track_3 == 1
                    ):
                        self._transfer(
                            channel, data[at + 12 : end], data[end + 12 : body_at], data[body_at + 12 : after], out
                        )
                        at = after
                        continue
            elif flags == _ALONE and kind <= COMMAND:
                if size == 28 and kind == COMMAND and data.startswith(_ONE_ACCEPT, at + 12):
                    out.append(Call(channel, m.MessageAccept((_one_range(data, at + 20),))))
                else:
                    self._method(channel, kind, data[at + 12 : end], out)
                at = end
                continue
            self._assemble(flags, kind, track, channel, data[at + 12 : end], out)
            at = end
        return at

    def _method(self, channel: int, kind: int, segment: bytes, out: list[Incoming]) -> None:
        code = int.from_bytes(segment[:2])
        if kind == CONTROL:
            if code not in m.CONTROLS:
                raise ProtocolError(f"there is no control {code:#06x}")
            out.append(Call(channel, unpack(m.CONTROLS[code], segment[2:])))
        elif code == m.MessageTransfer.CODE:
            self._transfer(channel, segment, b"", b"", out)
        else:
            out.append(Call(channel, *_command(segment)))

    def _transfer(self, channel: int, segment: bytes, header: bytes, body: bytes, out: list[Incoming]) -> None:
        command, sync = self._known_transfers.get(segment) or self._learn(segment)
        last = out[-1] if out else None
        if type(last) is Transfers and last.channel == channel:
            last.messages.append((command, header, body))
            if sync:
                last.sync = True
        else:
            out.append(Transfers(channel, [(command, header, body)], sync))

    def _learn(self, segment: bytes) -> tuple[m.MessageTransfer, bool]:
        command, sync = _command(segment)
        if not isinstance(command, m.MessageTransfer):
            raise ProtocolError("only message.transfer may have a header or a body")
        if len(self._known_transfers) >= _KNOWN_TRANSFERS_MAX:
            self._known_transfers.clear()
        if len(segment) <= _KNOWN_TRANSFER_BYTES_MAX:
            self._known_transfers[segment] = command, sync
        return command, sync

    def _assemble(self, flags: int, kind: int, track: int, channel: int, part: bytes, out: list[Incoming]) -> None:
        limits = self.limits
        assembly = self._assemblies.get((channel, track))
        if assembly is None:
            is_in_order = bool(flags & FIRST_SEGMENT and flags & FIRST_FRAME and kind <= COMMAND)
            assembly = self._assemblies[channel, track] = _Assembly({})
            self.assembled_bytes += _ASSEMBLY_OVERHEAD_BYTES
        elif flags & FIRST_FRAME:
            is_in_order = not assembly.is_mid_segment and kind > assembly.kind
        else:
            is_in_order = assembly.is_mid_segment and kind == assembly.kind
        if not is_in_order:
            raise ProtocolError(f"a frame on channel {channel} doesn't follow from the one before it")
        assembly.kind, assembly.is_mid_segment = kind, not flags & LAST_FRAME
        segment = assembly.segments.setdefault(kind, bytearray())
        if kind == BODY:
            assembly.body_bytes += len(part)
        elif len(segment) + len(part) > limits.segment_bytes_max:
            raise ProtocolError(f"a method or a message's header may be {limits.segment_bytes_max} bytes at most")
        if assembly.body_bytes <= limits.body_bytes_max:
            segment += part
            self.assembled_bytes += len(part)
        if self.assembled_bytes > 2 * (limits.body_bytes_max + 2 * limits.segment_bytes_max):
            raise ProtocolError(f"{self.assembled_bytes} bytes of messages are unfinished: send fewer at a time")
        if flags & LAST_SEGMENT and flags & LAST_FRAME:
            del self._assemblies[channel, track]
            self.assembled_bytes -= _ASSEMBLY_OVERHEAD_BYTES + sum(map(len, assembly.segments.values()))
            self._finish(channel, assembly, out)

    def _finish(self, channel: int, assembly: _Assembly, out: list[Incoming]) -> None:
        segments = {kind: bytes(segment) for kind, segment in assembly.segments.items()}
        if assembly.kind <= COMMAND:
            self._method(channel, assembly.kind, segments[assembly.kind], out)
        elif assembly.body_bytes > len(segments.get(BODY, b"")):
            out.append(Oversized(channel, assembly.body_bytes))
        else:
            self._transfer(channel, segments[COMMAND], segments.get(HEADER, b""), segments.get(BODY, b""), out)


def _command(segment: bytes) -> tuple[m.Command | m.Unsupported, bool]:
    if len(segment) < 3 or len(segment) < 3 + segment[2]:
        raise ProtocolError("a command ends within its header")
    code, sync = int.from_bytes(segment[:2]), bool(segment[2] and segment[3] & 1)
    return unpack(m.COMMANDS[code], segment[3 + segment[2] :]) if code in m.COMMANDS else m.Unsupported(code), sync


def _bad_frame(start: bytes, size: int, size_max: int) -> ProtocolError:
    if size > size_max:
        return ProtocolError(f"a frame of {size} bytes is beyond the limit, {size_max}")
    return ProtocolError(f"{start.hex(' ')} is not the start of an AMQP 0-10 frame")
