"""A channel's output: what waits to be sent, and when to tell handlers to stop writing."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from qmesh.net.errors import ClosedChannelError
from qmesh.net.future import ChannelFuture
from qmesh.net.handler import OutboundHandler
from qmesh.net.memory import MemoryCharge, MemoryUse

if TYPE_CHECKING:
    from qmesh.net.channel import Channel
    from qmesh.net.context import HandlerContext

MESSAGE_BYTES_MIN = 64
"""What a message on its way between loops counts for, beyond any bytes that can be seen in it."""
SEND_BYTES = 60 * 1024
SENDS_PER_TURN = 16


class ChunkedOutput:
    """A large write that is encoded only as fast as the peer takes it, so that no channel needs a copy of its own.

    `chunks` come to about `size` bytes, and are cut from `message`, which counts once in the channel's memory budget
    however many channels are sending it. Writing one also flushes. A handler that changes bytes must wrap `chunks`.
    """

    def __init__(self, channel: Channel, chunks: Iterator[bytes], message: bytes, size: int | None = None) -> None:
        self.message = message
        self.size = len(message) if size is None else size
        self.chunks = chunks
        channel.memory.hold(message)

    def take(self) -> list[bytes]:
        """The next chunks, or none at the end."""
        taken, size = [], 0
        while size < SEND_BYTES and (chunk := next(self.chunks, None)) is not None:
            taken.append(chunk)
            size += len(chunk)
        return taken


def weigh(message: Any) -> int:
    if isinstance(message, bytes | bytearray | memoryview | str):
        return MESSAGE_BYTES_MIN + len(message)
    if isinstance(message, list):
        return MESSAGE_BYTES_MIN + sum(map(weigh, message))
    return message.size if isinstance(message, ChunkedOutput) else MESSAGE_BYTES_MIN


class Outbox(OutboundHandler):
    """The head of the pipeline. Gathers writes until a flush, and keeps `is_writable` true to the watermarks."""

    def __init__(self, channel: Channel) -> None:
        self.is_open = False
        self.channel = channel
        self._connection = channel.connection
        self._sender = channel.connection.sender
        self._high = channel.options.write_high_watermark
        self._chunks: list[bytes] = []
        self._unflushed_bytes = 0
        self._flushed_bytes = 0
        self._queue: deque[ChunkedOutput | bytes | ChannelFuture[None]] = deque()  # from the first chunked output on
        self._queued_bytes = self._shared_bytes = 0
        self._charge = MemoryCharge(channel.memory, MemoryUse.OUTPUT)
        self._is_sending_due = False
        self._waiters: deque[tuple[float, ChannelFuture[None]]] = deque()
        self._lock = threading.Lock()
        self._lent_bytes = 0
        self._changed = False
        self._announcing = False

    @property
    def buffered_bytes(self) -> int:
        return self._unflushed_bytes + self._queued_bytes + self._sender.pending_bytes + self._lent_bytes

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
        elif isinstance(message, ChunkedOutput):
            self.flush()
            self._enqueue(message, message.size)
        else:
            raise TypeError(f"a {type(message).__name__} reached the head of the pipeline: add an encoder for it")
        if self._unflushed_bytes + self._sender.pending_bytes > self._high and self.channel.is_writable:
            self.review()

    def flush(self, ctx: HandlerContext | None = None) -> None:
        chunks = self._chunks
        if not chunks:
            return
        channel, sender = self.channel, self._sender
        size, self._chunks, self._unflushed_bytes = self._unflushed_bytes, [], 0
        if self._queue:
            self._enqueue(b"".join(chunks), size)
            return
        self._flushed_bytes += size
        if not sender.pending_bytes:
            channel.last_write_at = channel.now()
        sender.send(chunks)
        if sender.pending_bytes or self._waiters or not channel.is_writable:
            self.progress()

    def drain(self, ctx: HandlerContext, future: ChannelFuture[None]) -> None:
        if not self.is_open:
            future.set_exception(self._closed_error())
        elif self._queue:
            self.flush()
            self._enqueue(future, 0)
        else:
            self._waiters.append((self._flushed_bytes + self._unflushed_bytes, future))
            self.progress()

    def close(self, ctx: HandlerContext) -> None:
        self.channel.close_connection()

    def close_when_sent(self) -> None:
        """Close the connection once all output is sent. Call it after `shut`."""
        if self._queue:
            self._connection.pause_reading()
        else:
            self._connection.close()

    def progress(self) -> None:
        if self._queue and not self._is_sending_due:
            self._send_queued()
        self._charge.set(self._sender.pending_bytes + self._queued_bytes - self._shared_bytes)
        waiters = self._waiters
        while waiters and waiters[0][0] <= self._flushed_bytes - self._sender.pending_bytes:
            waiters.popleft()[1].set_result(None)
        self.review()

    def shut(self) -> None:
        """Take no more writes."""
        with self._lock:
            self.is_open = self.channel.is_writable = False
        self._chunks = []
        self._unflushed_bytes = 0

    def fail_waiters(self) -> None:
        self._waiters += [(math.inf, item) for item in self._queue if isinstance(item, ChannelFuture)]
        self._queue.clear()
        self.progress()
        while self._waiters:
            self._waiters.popleft()[1].set_exception(self._closed_error())

    def lend(self, message: Any) -> int:
        """Count a write that is on its way from another thread, so that its writer sees the watermark at once."""
        weight = weigh(message)
        with self._lock:
            self._lent_bytes += weight
            if self.channel.is_writable and self.buffered_bytes > self._high:
                self.channel.is_writable = False
                self._changed = True
        return weight

    def repay(self, weight: int) -> None:
        with self._lock:
            self._lent_bytes -= weight
            settled = self.channel.is_writable and not self._changed
        if not settled:
            self.channel.loop.run(self.review)

    def review(self) -> None:
        channel = self.channel
        with self._lock:
            if not self.is_open:
                return
            limit = self._high if channel.is_writable else channel.options.write_low_watermark
            if self._charge.counted_bytes and channel.memory.is_short:
                limit = 0
            if (self.buffered_bytes <= limit) != channel.is_writable:
                channel.is_writable = not channel.is_writable
                self._changed = True
            announce = self._changed and not self._announcing
            self._announcing |= announce
        if announce:
            channel.loop.execute(self._announce)

    def _enqueue(self, item: ChunkedOutput | bytes | ChannelFuture[None], size: int) -> None:
        self._queue.append(item)
        self._queued_bytes += size
        self._shared_bytes += size if isinstance(item, ChunkedOutput) else 0
        self.progress()

    def _send_queued(self) -> None:
        """Give the transport a little at a time, and only when it has sent the rest."""
        channel, queue, sender = self.channel, self._queue, self._sender
        for _ in range(SENDS_PER_TURN):
            if sender.pending_bytes:
                return
            item, chunks = queue[0], []
            if isinstance(item, ChannelFuture):
                self._waiters.append((self._flushed_bytes, item))
                queue.popleft()
            elif isinstance(item, bytes):
                chunks = [item]
                self._queued_bytes -= len(item)
                queue.popleft()
            elif not (chunks := item.take()):
                self._queued_bytes -= item.size
                self._shared_bytes -= item.size
                queue.popleft()
                channel.memory.release(item.message)
            if chunks:
                self._flushed_bytes += sum(map(len, chunks))
                channel.last_write_at = channel.now()
                sender.send(chunks)
            if not queue:
                if not self.is_open:
                    self.close_when_sent()
                return
        self._is_sending_due = channel.loop.try_execute(self._send_more)

    def _send_more(self) -> None:
        self._is_sending_due = False
        self.progress()

    def _announce(self) -> None:
        with self._lock:
            self._changed = self._announcing = False
        if self.is_open:
            self.channel.pipeline.head.fire_channel_writability_changed()

    def _closed_error(self) -> ClosedChannelError:
        return ClosedChannelError(
            f"the channel to {self._connection.remote_address} closed before the message was sent"
        )
