"""Limits the sends that have no answer yet, and passes new ones from any thread to the event loop."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import attrs

from qmesh.client.errors import BacklogFullError, ClientStateError
from qmesh.net import ChannelFuture, EventLoop, ScheduledTask, current_loop
from qmesh.net.nonblocking import is_on_event_loop

T = TypeVar("T")


@attrs.define
class _Waiting(Generic[T]):
    item: T
    size: int
    timeout: float
    since: float
    left_line: ChannelFuture[None] | None = None


class Backlog(Generic[T]):
    """`deliver` is called on the loop, once a turn, with everything that was `put` since its last call.

    When the backlog is full, a thread blocks, and is woken once half of the limit is free, so that it continues in
    bursts. An event loop must not block, so its items wait in a line instead. They are passed to `refuse`, on the loop,
    if no send succeeds for the length of their timeout.
    """

    def __init__(
        self,
        loop: EventLoop,
        deliver: Callable[[list[T]], None],
        refuse: Callable[[T, BacklogFullError], None],
        count_max: int,
        bytes_max: int,
    ) -> None:
        self._loop = loop
        self._deliver = deliver
        self._refuse = refuse
        self._count_max = count_max
        self._bytes_max = bytes_max
        self._lock = threading.RLock()
        self._new: list[T] = []
        self._count = 0
        self._bytes = 0
        self._room: ChannelFuture[None] | None = None
        self._line: deque[_Waiting[T]] = deque()
        self._timer: ScheduledTask | None = None
        self._succeeded_at = -math.inf
        self._is_closed = False

    def put(self, item: T, size: int, timeout: float) -> None:
        """Add an item that has a future. Only a thread that runs no event loop is blocked."""
        if self._offer(item, size):
            return
        if not is_on_event_loop():
            self.put_blocking(item, size, timeout)
            return
        with self._lock:
            if not self._offer(item, size):
                if not self._line:
                    self._loop.execute(self._expire)
                self._line.append(_Waiting(item, size, timeout, self._loop.clock.seconds()))

    def put_blocking(self, item: T, size: int, timeout: float) -> None:
        """Wait for room for up to `timeout`, except on a loop of ours, which may be the one that would make room."""
        deadline = self._loop.clock.seconds() + timeout
        while not self._offer(item, size):
            if current_loop() is not None or (left := deadline - self._loop.clock.seconds()) <= 0:
                raise self._full_error()
            with contextlib.suppress(TimeoutError):
                self.room().result(left)

    def room(self) -> ChannelFuture[None]:
        """Completes when `put` would not have to wait."""
        with self._lock:
            if self._is_closed or (not self._line and self._has_room()):
                return ChannelFuture.all_done([])
            if self._room is None:
                self._room = ChannelFuture(self._loop)
            return self._room

    async def wait_for_line(self) -> None:
        """Wait, on the loop, until the items that are in the line now have been delivered or refused."""
        with self._lock:
            if not self._line:
                return
            last = self._line[-1]
            left_line = last.left_line = last.left_line or ChannelFuture(self._loop)
        await left_line

    def release(self, count: int, size: int, *, succeeded: bool) -> None:
        """Called on the loop, when sends have ended."""
        with self._lock:
            self._count -= count
            self._bytes -= size
            if self._line:
                if succeeded:
                    self._succeeded_at = self._loop.clock.seconds()
                self._admit()
            if self._room is None or 2 * self._count > self._count_max or 2 * self._bytes > self._bytes_max:
                return
            room, self._room = self._room, None
        room.set_result(None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def _has_room(self) -> bool:
        return self._count < self._count_max and self._bytes < self._bytes_max

    def _offer(self, item: T, size: int) -> bool:
        with self._lock:
            if self._is_closed:
                raise ClientStateError("the producer has been shut down: make a new one")
            if self._line or not self._has_room():
                return False
            self._add(item, size)
            return True

    def _add(self, item: T, size: int) -> None:
        if not self._new:
            self._loop.execute(self._hand_over)
        self._new.append(item)
        self._count += 1
        self._bytes += size

    def _hand_over(self) -> None:
        with self._lock:
            items, self._new = self._new, []
        self._deliver(items)

    def _admit(self) -> None:
        while self._line and self._has_room():
            waiting = self._leave_line()
            self._add(waiting.item, waiting.size)
            self._announce(waiting)

    def _expire(self) -> None:
        expired, now = [], self._loop.clock.seconds()
        with self._lock:
            while self._line and self._deadline() <= now:
                expired.append(self._leave_line())
            if self._line:
                self._cancel_timer()
                self._timer = self._loop.schedule(self._deadline() - now, self._expire)
        for waiting in expired:
            self._refuse(waiting.item, self._full_error())
            self._announce(waiting)

    def _deadline(self) -> float:
        return max(self._line[0].since, self._succeeded_at) + self._line[0].timeout

    def _leave_line(self) -> _Waiting[T]:
        if len(self._line) == 1:
            self._cancel_timer()
        return self._line.popleft()

    def _announce(self, waiting: _Waiting[T]) -> None:
        if waiting.left_line is not None:
            self._loop.execute(waiting.left_line.set_result, None)  # This runs after `_hand_over`.

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _full_error(self) -> BacklogFullError:
        return BacklogFullError(
            f"{self._count} sends of {self._bytes} bytes in all are waiting for their answers: "
            "send more slowly, await room(), or raise pending_max and pending_bytes_max"
        )
