"""Groups share channels out among loops."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from typing import TYPE_CHECKING, Any, Self

from zope.interface import implementer

from qmesh.net.errors import RejectedError
from qmesh.net.future import ChannelFuture, refuse_to_block
from qmesh.net.interfaces import IEventLoopGroup
from qmesh.net.loops.base import EventLoop, Member
from qmesh.net.loops.threaded import ThreadEventLoop

if TYPE_CHECKING:
    from qmesh.net.channel import Channel


@implementer(IEventLoopGroup)
class _Group:
    loops: list[ThreadEventLoop]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def next(self) -> EventLoop:
        raise NotImplementedError

    def register(self, channel: Channel) -> ChannelFuture[Channel]:
        return self.next().register(channel)

    def shutdown_gracefully(self, timeout: float = 10.0) -> ChannelFuture[None]:
        loops = list(self.loops)

        def stop(_: object) -> None:
            for loop in loops:
                loop.shutdown_gracefully()

        # No loop stops before all channels have closed, since their handlers may be pinned to any of them.
        ChannelFuture.all_done(loop.close_channels(timeout) for loop in loops).add_done_callback(stop)
        return ChannelFuture.all_done(loop.termination_future for loop in loops)

    def shutdown(self, timeout: float = 10.0) -> None:
        """`shutdown_gracefully`, and wait until the threads are gone."""
        refuse_to_block("shutdown()")
        self.shutdown_gracefully(timeout).result()
        for loop in list(self.loops):
            loop.shutdown()


class EventLoopGroup(_Group):
    """A fixed number of loops, taken in turn. `settings` are those of `ThreadEventLoop`.

    The default size is one with the GIL, where more loops only contend for it, and one for each core without.
    """

    def __init__(self, size: int | None = None, name: str = "qmesh", **settings: Any) -> None:
        if size is None:
            has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
            size = 1 if has_gil else getattr(os, "process_cpu_count", os.cpu_count)() or 1
        if size < 1:
            raise ValueError(f"a group needs at least one loop, not {size}")
        self.loops = [ThreadEventLoop(f"{name}-{number}", **settings) for number in range(size)]
        self._turns = itertools.count()

    def next(self) -> EventLoop:
        return self.loops[next(self._turns) % len(self.loops)]


class _SingleChannelLoop(ThreadEventLoop):
    def detach(self, member: Member) -> None:
        super().detach(member)
        if not self._members:
            self.shutdown_gracefully()


class ThreadPerChannelGroup(_Group):
    """Gives each channel a loop that ends with it, so that handlers may block. Refuses more than `channels_max`."""

    def __init__(self, channels_max: int = 256, name: str = "qmesh", **settings: Any) -> None:
        self.loops = []
        self._channels_max = channels_max
        self._name = name
        self._settings = {"blocked_warning": None, **settings}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._shut_down = False

    def next(self) -> EventLoop:
        with self._lock:
            if self._shut_down:
                raise RejectedError(f"the group {self._name} has shut down")
            self.loops = [loop for loop in self.loops if not loop.termination_future.done()]
            if len(self.loops) >= self._channels_max:
                raise RejectedError(f"the group {self._name} has {self._channels_max} channels: raise channels_max")
            self.loops.append(_SingleChannelLoop(f"{self._name}-{next(self._numbers)}", **self._settings))
            return self.loops[-1]

    def shutdown_gracefully(self, timeout: float = 10.0) -> ChannelFuture[None]:
        with self._lock:
            self._shut_down = True
        return super().shutdown_gracefully(timeout)
