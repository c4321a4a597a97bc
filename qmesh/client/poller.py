"""Waiting for a consumer's next messages, by blocking or by awaiting."""

import contextlib
import math
import time
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

import attrs

from qmesh.net import ChannelFuture, EventLoop, RejectedError

T = TypeVar("T")


class Waiters:
    """The futures of callers who wait for messages. Any thread may use it, since each step is one atomic removal."""

    def __init__(self, loop: EventLoop | None = None) -> None:
        self._loop = loop
        self._futures: dict[ChannelFuture[None], bool] = {}

    def add(self) -> ChannelFuture[None]:
        self._futures[future := ChannelFuture[None](self._loop)] = True
        return future

    def wake(self, count: float = math.inf) -> None:
        """Wake waiters, the latest first, so that a trickle of messages keeps few workers busy."""
        for _ in range(int(min(count, len(self._futures)))):
            try:
                future, _ = self._futures.popitem()
            except KeyError:
                return
            future.set_result(None)

    def remove(self, future: ChannelFuture[None]) -> None:
        if self._futures.pop(future, False):
            future.set_result(None)


@attrs.define
class Poller(Generic[T]):
    """Messages are removed from the buffer on the caller's own thread, so a cancelled poll loses none."""

    loop: EventLoop
    attempt: Callable[[bool], T | ChannelFuture[None]]
    """Returns the result or, if there is none and its argument allows waiting, a future from `waiters`."""
    waiters: Waiters

    def poll(self, timeout: float | None) -> T:
        with contextlib.closing(self._attempts(timeout)) as attempts:
            while isinstance(outcome := next(attempts), ChannelFuture):
                outcome.result()
            return outcome

    async def poll_async(self, timeout: float | None) -> T:
        with contextlib.closing(self._attempts(timeout)) as attempts:
            while isinstance(outcome := next(attempts), ChannelFuture):
                await outcome
            return outcome

    def _attempts(self, timeout: float | None) -> Generator[T | ChannelFuture[None], None, None]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while isinstance(outcome := self.attempt((left := deadline - time.monotonic()) > 0), ChannelFuture):
            timer = None
            try:
                with contextlib.suppress(RejectedError):  # The client has just been shut down.
                    timer = None if left == math.inf else self.loop.schedule(left, self.waiters.remove, outcome)
                yield outcome
            finally:
                self.waiters.remove(outcome)
                if timer is not None:
                    timer.cancel()
        yield outcome
