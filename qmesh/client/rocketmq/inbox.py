"""A consumer's prefetched messages, from the pull that fetched them until they are finished.

The loop fills the `Inbox`, and handlers' threads take and finish messages directly, under one lock. So a message costs
the loop nothing after its pull.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from qmesh.client.poller import Waiters
from qmesh.client.rocketmq.message import ReceivedMessage
from qmesh.net import ChannelFuture
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue


class QueueBuffer:
    """One queue's prefetched messages (Java's ProcessQueue). Only the inbox changes it."""

    def __init__(self, queue: MessageQueue, offset: int, on_change: Callable[[], object]) -> None:
        self.queue = queue
        self.next_offset = offset
        self.waiting: deque[ReceivedMessage] = deque()
        self.unfinished: dict[int, ReceivedMessage] = {}
        self.unfinished_bytes = 0
        self.taken: set[ReceivedMessage] = set()
        self.suspended = 0
        self.lease_until = math.inf
        self.is_open = True
        self.is_ready = False
        self.wants_room = False
        self.on_change = on_change


class Inbox:
    """Queues take turns. In an `ordered` inbox, a queue gives out a message only when the one before is finished.

    A queue's `on_change` is called, on any thread, when it has room again, and when it is closed and has gone idle.
    """

    def __init__(
        self, count_max: int, bytes_max: int, ordered: bool = False, now: Callable[[], float] = time.monotonic
    ) -> None:
        self.now = now
        self.is_closed = False
        self._count_max = count_max
        self._bytes_max = bytes_max
        self._is_ordered = ordered
        self._lock = threading.RLock()
        self._buffers: set[QueueBuffer] = set()
        self._ready: deque[QueueBuffer] = deque()
        self.waiters = Waiters()

    def take(self, count: int = 1) -> list[ReceivedMessage]:
        """Up to `count` messages. Each must be passed to `finish` or to `suspend`."""
        messages: list[ReceivedMessage] = []
        with self._lock:
            while self._ready and len(messages) < count:
                buffer = self._ready.popleft()
                buffer.is_ready = False
                if self._can_deliver(buffer):
                    share = 1 if self._is_ordered else min(count - len(messages), len(buffer.waiting))
                    given = [buffer.waiting.popleft() for _ in range(share)]
                    buffer.taken.update(given)
                    messages += given
                    self._mark_ready(buffer)
        return messages

    def take_finished(self, count: int) -> list[ReceivedMessage]:
        with self._lock:
            self.finish(messages := self.take(count))
        return messages

    def finish(self, messages: Iterable[ReceivedMessage]) -> None:
        """Let the committed offset pass these messages. No worker is woken, since the caller takes the next itself."""
        with self._lock:
            for message in messages:
                buffer = message.buffer
                if buffer is None:
                    continue
                if buffer.unfinished.get(message.offset) is message:
                    del buffer.unfinished[message.offset]
                    buffer.unfinished_bytes -= len(message.record.body)
                    if buffer.wants_room and self._room(buffer):
                        buffer.wants_room = False
                        buffer.on_change()
                self._end_handling(buffer, message)
                message.buffer = None

    def suspend(self, message: ReceivedMessage) -> None:
        """Keep a taken message unfinished, until `resume` or until the queue's next owner fetches it again."""
        with self._lock:
            if (buffer := message.buffer) is not None:
                buffer.suspended += 1
                self._end_handling(buffer, message)

    def resume(self, message: ReceivedMessage) -> None:
        with self._lock:
            if (buffer := message.buffer) is not None:
                buffer.suspended -= 1
                if self.holds(message):
                    buffer.waiting.appendleft(message)
                self._mark_ready(buffer)
        self.wake(1)

    def take_again(self, message: ReceivedMessage) -> bool:
        """Take a suspended message, unless its queue is another's by now, or its lock has expired."""
        with self._lock:
            buffer = message.buffer
            if buffer is None or not self.holds(message) or self.now() >= buffer.lease_until:
                return False
            buffer.suspended -= 1
            buffer.taken.add(message)
            return True

    def holds(self, message: ReceivedMessage) -> bool:
        """Whether the message is unfinished, and its queue is still this consumer's."""
        buffer = message.buffer
        return buffer is not None and buffer.is_open and buffer.unfinished.get(message.offset) is message

    def arrival(self) -> ChannelFuture[None]:
        """Completes when `take` may have something, or when the inbox closes."""
        with self._lock:
            return ChannelFuture.all_done([]) if self._ready or self.is_closed else self.waiters.add()

    def wake(self, count: int) -> None:
        if self._ready:
            self.waiters.wake(count)

    def close(self) -> None:
        """Give out nothing more."""
        with self._lock:
            self.is_closed = True
            for buffer in list(self._buffers):
                self.remove(buffer)
        self.waiters.wake()

    def add(self, buffer: QueueBuffer) -> None:
        with self._lock:
            self._buffers.add(buffer)

    def remove(self, buffer: QueueBuffer) -> None:
        """Give out no more of a queue. What was taken can still be finished."""
        with self._lock:
            self._buffers.discard(buffer)
            buffer.is_open = False
            buffer.waiting.clear()

    def room(self, buffer: QueueBuffer) -> int:
        """How many messages to fetch. If it is none, `on_change` will say when to ask again."""
        with self._lock:
            room = self._room(buffer)
            buffer.wants_room = not room
            return room

    def fill(self, buffer: QueueBuffer, messages: list[ReceivedMessage], next_offset: int) -> None:
        with self._lock:
            for message in messages:
                message.buffer = buffer
                buffer.unfinished[message.offset] = message
                buffer.unfinished_bytes += len(message.record.body)
            buffer.waiting += messages
            buffer.next_offset = next_offset
            self._mark_ready(buffer)
        self.wake(1 if self._is_ordered else len(messages))

    def restart(self, buffer: QueueBuffer, offset: int) -> None:
        """Forget what was fetched, and go on from `offset`."""
        with self._lock:
            buffer.waiting.clear()
            buffer.unfinished.clear()
            buffer.unfinished_bytes = 0
            buffer.next_offset = offset

    def lease(self, buffer: QueueBuffer, until: float) -> None:
        """Deliver this queue's messages only until its lock expires, at `until`."""
        with self._lock:
            buffer.lease_until = until
            self._mark_ready(buffer)
        self.wake(1)

    def position(self, buffer: QueueBuffer) -> int:
        """The offset before which every message is finished."""
        with self._lock:
            return next(iter(buffer.unfinished), buffer.next_offset)

    def _room(self, buffer: QueueBuffer) -> int:
        """How many messages fit: none until half of the queue's share is free, so that pulls are few and large."""
        queues = len(self._buffers) or 1
        count_max = self._count_max // queues or 1
        if 2 * len(buffer.unfinished) > count_max or 2 * buffer.unfinished_bytes * queues > self._bytes_max:
            return 0
        return count_max - len(buffer.unfinished)

    def _can_deliver(self, buffer: QueueBuffer) -> bool:
        if not buffer.waiting or not buffer.is_open:
            return False
        return not self._is_ordered or (not buffer.taken and not buffer.suspended and self.now() < buffer.lease_until)

    def _mark_ready(self, buffer: QueueBuffer) -> None:
        if not buffer.is_ready and self._can_deliver(buffer):
            buffer.is_ready = True
            self._ready.append(buffer)

    def _end_handling(self, buffer: QueueBuffer, message: ReceivedMessage) -> None:
        buffer.taken.discard(message)
        if not buffer.is_open:
            if not buffer.taken:
                buffer.on_change()
        elif self._is_ordered:
            self._mark_ready(buffer)
