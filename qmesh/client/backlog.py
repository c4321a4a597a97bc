"""Limits the sends that have no answer yet, and passes new ones from any thread to the event loop."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from qmesh.client.errors import BacklogFullError, ClientStateError
from qmesh.net import ChannelFuture, EventLoop, current_loop

T = TypeVar("T")


class Backlog(Generic[T]):
    """`deliver` is called on the loop, once a turn, with everything that was `put` since its last call.

    Blocked senders are woken only when half of the limit is free, so that they continue in bursts.
    """

    def __init__(self, loop: EventLoop, deliver: Callable[[list[T]], None], count_max: int, bytes_max: int) -> None:
        self._loop = loop
        self._deliver = deliver
        self._count_max = count_max
        self._bytes_max = bytes_max
        self._lock = threading.RLock()
        self._new: list[T] = []
        self._count = 0
        self._bytes = 0
        self._room: ChannelFuture[None] | None = None
        self._is_closed = False

    def put(self, item: T, size: int, timeout: float) -> None:
        """Wait for room for up to `timeout`, except on an event loop, which may be the one that would make room."""
        if self._offer(item, size):
            return
        deadline = self._loop.clock.seconds() + timeout
        while current_loop() is None and (left := deadline - self._loop.clock.seconds()) > 0:
            with contextlib.suppress(TimeoutError):
                self.room().result(left)
            if self._offer(item, size):
                return
        raise BacklogFullError(
            f"{self._count} sends of {self._bytes} bytes in all are waiting for their answers: "
            "send more slowly, await room(), or raise pending_max and pending_bytes_max"
        )

    def room(self) -> ChannelFuture[None]:
        """Completes when `put` would not have to wait."""
        with self._lock:
            if self._is_closed or (self._count < self._count_max and self._bytes < self._bytes_max):
                return ChannelFuture.all_done([])
            if self._room is None:
                self._room = ChannelFuture(self._loop)
            return self._room

    def release(self, count: int, size: int) -> None:
        with self._lock:
            self._count -= count
            self._bytes -= size
            if self._room is None or 2 * self._count > self._count_max or 2 * self._bytes > self._bytes_max:
                return
            room, self._room = self._room, None
        room.set_result(None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def _offer(self, item: T, size: int) -> bool:
        with self._lock:
            if self._is_closed:
                raise ClientStateError("the producer has been shut down: make a new one")
            if self._count >= self._count_max or self._bytes >= self._bytes_max:
                return False
            if not self._new:
                self._loop.execute(self._hand_over)
            self._new.append(item)
            self._count += 1
            self._bytes += size
            return True

    def _hand_over(self) -> None:
        with self._lock:
            items, self._new = self._new, []
        self._deliver(items)
