"""Waiting for a consumer's next messages, by blocking or by awaiting."""

import contextlib
import math
import time
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

import attrs

from qmesh.net import ChannelFuture, EventLoop, RejectedError

T = TypeVar("T")


@attrs.define
class Poller(Generic[T]):
    """The caller itself takes, once it is awake, so a wait that is cancelled leaves the messages where they are."""

    loop: EventLoop
    attempt: Callable[[bool], T | ChannelFuture[None]]
    """Gives the result or, if told that it may wait, a future that completes when it is worth another try."""
    stop_waiting: Callable[[ChannelFuture[None]], None]
    """Completes such a future, unless it is done. Any thread may call it."""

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
                    timer = None if left == math.inf else self.loop.schedule(left, self.stop_waiting, outcome)
                yield outcome
            finally:
                self.stop_waiting(outcome)
                if timer is not None:
                    timer.cancel()
        yield outcome
