"""Flow control for one channel: when to stop reading, and when to tell handlers to stop writing."""

from __future__ import annotations

import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from qmesh.net.errors import ClosedChannelError
from qmesh.net.handler import OutboundHandler
from qmesh.net.options import Framing
from qmesh.net.pace import Pace

if TYPE_CHECKING:
    from qmesh.net.channel import Channel
    from qmesh.net.context import HandlerContext
    from qmesh.net.future import ChannelFuture

MESSAGE_BYTES_MIN = 64
"""What a message on its way between loops counts for, beyond any bytes that can be seen in it."""
QUANTA_LENT_MAX = 4
"""So that one channel's reads do not fill another loop's queue."""

_NOTHING = memoryview(b"")


def _weigh(message: Any) -> int:
    if isinstance(message, bytes | bytearray | memoryview | str):
        return MESSAGE_BYTES_MIN + len(message)
    if isinstance(message, list):
        return MESSAGE_BYTES_MIN + sum(map(_weigh, message))
    return MESSAGE_BYTES_MIN


class Inbox:
    """Reads while the handlers want more and no pinned handler is too far behind.

    A read that would hold a loop up goes on in parts, one for each turn, so that other channels come in between.
    """

    def __init__(self, channel: Channel) -> None:
        self.auto_read = channel.options.auto_read
        self.read_once = False
        self.is_reading = True
        self.pinned_pace: Pace | None = None
        """Of the handlers on other loops, once there are any."""
        self._pace = Pace()
        self._may_split = channel.splits_reads and channel.options.framing is Framing.STREAM
        self._channel = channel
        self._rest = _NOTHING
        self._is_due = False
        self._lock = threading.Lock()
        self._lent_bytes = 0
        self._charged_bytes = 0
        self._behind = False
        self._paused_at = self._paused_seconds = 0.0

    @property
    def reading_seconds(self) -> float:
        """A clock that stands still while the channel isn't reading."""
        return (self._channel.now() if self.is_reading else self._paused_at) - self._paused_seconds

    @property
    def has_unhandled_input(self) -> bool:
        return bool(self._rest or self._lent_bytes)

    def receive(self, data: bytes) -> None:
        if not self._may_split:
            self._pass_on(data)
        elif self._rest or len(data) > self._quantum():
            self._rest = memoryview(b"".join((self._rest, data)) if self._rest else data)
            self._pass_on_part()
        else:
            self._pass_on_timed(data)

    def empty(self) -> None:
        """The peer has gone, but what it sent before that still counts."""
        rest, self._rest = self._rest, _NOTHING
        if rest and self._channel.is_active:
            self._pass_on(bytes(rest))

    def lend(self, message: Any) -> int:
        """Count a message that is leaving for another loop, as the bytes read since the last one left."""
        channel = self._channel
        with self._lock:
            self.pinned_pace = self.pinned_pace or Pace()
            bytes_read = channel.connection.bytes_read - len(self._rest)
            weight = max(bytes_read - self._charged_bytes, _weigh(message))
            self._charged_bytes = bytes_read
            self._lent_bytes += weight
            fell_behind = not self._behind and self._lent_bytes > self._lent_bytes_max()
            self._behind |= fell_behind
        if fell_behind:
            channel.loop.run(self.review)
        return weight

    def repay(self, weight: int) -> None:
        with self._lock:
            self._lent_bytes -= weight
            caught_up = self._behind and self._lent_bytes <= self._lent_bytes_max() // 2
            self._behind &= not caught_up
        if caught_up:
            self._channel.loop.run(self.review)

    def review(self) -> None:
        channel = self._channel
        if not channel.is_active:
            return
        if self._rest and self._wants_more() and not self._is_due:
            self._is_due = True
            channel.loop.try_execute(self._take_turn)
        wanted = self._wants_more() and not self._rest
        if wanted == self.is_reading:
            return
        self.is_reading = wanted
        if wanted:
            channel.last_read_at = channel.now()
            self._paused_seconds += channel.last_read_at - self._paused_at
            channel.connection.resume_reading()
        else:
            self._paused_at = channel.now()
            channel.connection.pause_reading()

    def _wants_more(self) -> bool:
        return (self.auto_read or self.read_once) and not self._behind

    def _quantum(self) -> int:
        return self._pace.quantum if self.pinned_pace is None else min(self._pace.quantum, self.pinned_pace.quantum)

    def _lent_bytes_max(self) -> int:
        most = self._channel.options.handover_bytes_max
        return min(most, QUANTA_LENT_MAX * self.pinned_pace.quantum) if self._may_split and self.pinned_pace else most

    def _take_turn(self) -> None:
        self._is_due = False
        if self._rest and self._wants_more() and self._channel.is_active:
            self._pass_on_part()

    def _pass_on_part(self) -> None:
        size = self._quantum()
        part, self._rest = self._rest[:size], self._rest[size:] or _NOTHING
        self._pass_on_timed(bytes(part))
        self.review()

    def _pass_on_timed(self, data: bytes) -> None:
        clock = self._pace.clock
        started = clock()
        self._pass_on(data)
        self._pace.note(len(data), clock() - started)

    def _pass_on(self, data: bytes) -> None:
        if self.read_once:
            self.read_once = False
            self.review()
        head = self._channel.pipeline.head
        head.fire_channel_read(data)
        head.fire_channel_read_complete()


class Outbox(OutboundHandler):
    """The head of the pipeline. Gathers writes until a flush, and keeps `is_writable` true to the watermarks."""

    def __init__(self, channel: Channel) -> None:
        self.is_open = False
        self._channel = channel
        self._sender = channel.connection.sender
        self._high = channel.options.write_high_watermark
        self._chunks: list[bytes] = []
        self._unflushed_bytes = 0
        self._flushed_bytes = 0
        self._waiters: deque[tuple[int, ChannelFuture[None]]] = deque()
        self._lock = threading.Lock()
        self._lent_bytes = 0
        self._changed = False
        self._announcing = False

    @property
    def buffered_bytes(self) -> int:
        return self._unflushed_bytes + self._sender.pending_bytes + self._lent_bytes

    def write(self, ctx: HandlerContext, message: Any) -> None:
        if not self.is_open:
            return
        if type(message) is bytes:
            self._chunks.append(message)
            self._unflushed_bytes += len(message)
        elif type(message) is list:
            self.write(ctx, b"".join(message))
        elif isinstance(message, bytes | bytearray | memoryview):
            self.write(ctx, bytes(message))
        else:
            raise TypeError(f"a {type(message).__name__} reached the head of the pipeline: add an encoder for it")
        if self._unflushed_bytes + self._sender.pending_bytes > self._high and self._channel.is_writable:
            self.review()

    def flush(self, ctx: HandlerContext | None = None) -> None:
        chunks = self._chunks
        if not chunks:
            return
        channel, sender = self._channel, self._sender
        self._chunks = []
        self._flushed_bytes += self._unflushed_bytes
        self._unflushed_bytes = 0
        if not sender.pending_bytes:
            channel.last_write_at = channel.now()
        sender.send(chunks)
        if self._waiters or not channel.is_writable:
            self.progress()

    def drain(self, ctx: HandlerContext, future: ChannelFuture[None]) -> None:
        if self.is_open:
            self._waiters.append((self._flushed_bytes + self._unflushed_bytes, future))
            self.progress()
        else:
            future.set_exception(self._closed_error())

    def close(self, ctx: HandlerContext) -> None:
        self._channel.close_connection()

    def progress(self) -> None:
        waiters = self._waiters
        while waiters and waiters[0][0] <= self._flushed_bytes - self._sender.pending_bytes:
            waiters.popleft()[1].set_result(None)
        self.review()

    def shut(self) -> None:
        """Take no more writes."""
        with self._lock:
            self.is_open = self._channel.is_writable = False
        self._chunks = []
        self._unflushed_bytes = 0

    def fail_waiters(self) -> None:
        self.progress()
        while self._waiters:
            self._waiters.popleft()[1].set_exception(self._closed_error())

    def lend(self, message: Any) -> int:
        """Count a write that is on its way from another thread, so that its writer sees the watermark at once."""
        weight = _weigh(message)
        with self._lock:
            self._lent_bytes += weight
            if self._channel.is_writable and self.buffered_bytes > self._high:
                self._channel.is_writable = False
                self._changed = True
        return weight

    def repay(self, weight: int) -> None:
        with self._lock:
            self._lent_bytes -= weight
            settled = self._channel.is_writable and not self._changed
        if not settled:
            self._channel.loop.run(self.review)

    def review(self) -> None:
        channel = self._channel
        with self._lock:
            if not self.is_open:
                return
            limit = self._high if channel.is_writable else channel.options.write_low_watermark
            if (self.buffered_bytes <= limit) != channel.is_writable:
                channel.is_writable = not channel.is_writable
                self._changed = True
            announce = self._changed and not self._announcing
            self._announcing |= announce
        if announce:
            channel.loop.execute(self._announce)

    def _announce(self) -> None:
        with self._lock:
            self._changed = self._announcing = False
        if self.is_open:
            self._channel.pipeline.head.fire_channel_writability_changed()

    def _closed_error(self) -> ClosedChannelError:
        return ClosedChannelError(f"the channel to {self._channel.remote_address} closed before the message was sent")
