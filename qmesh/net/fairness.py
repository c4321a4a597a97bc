"""Shares a loop's time among its channels, however many are busy and whatever their input costs.

This is start-time fair queueing. Work runs at once until the loop has spent `ROUND_SECONDS` on it. Further work waits
until the tasks that it caused have run, and then the channel that has had the least time lately goes first.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qmesh.net.channel import Channel
    from qmesh.net.loops.base import EventLoop

SLICE_SECONDS = 0.005
ROUND_SECONDS = 0.01

Work = Callable[[], object]


class Share:
    """One channel's place in a `FairQueue`."""

    virtual_time = 0.0


class FairQueue:
    def __init__(self, execute: Callable[[Work], object]) -> None:
        self.clock: Callable[[], float] = monotonic
        self.deadline = math.inf
        """When the work that is running should stop."""
        self.is_busy = False
        """Whether new work must wait for the next round."""
        self._execute = execute
        self._waiting: list[tuple[float, int, Share, Work]] = []
        self._order = itertools.count()
        self._virtual_time = self._spent = 0.0

    def run(self, share: Share, work: Callable[..., object], *args: Any) -> None:
        """Do `work` now, and charge its time to `share`. Work within other work is part of that."""
        if self.deadline != math.inf:
            work(*args)
            return
        if share.virtual_time > self._virtual_time:
            self._virtual_time = share.virtual_time
        started = self.clock()
        self.deadline = started + SLICE_SECONDS
        try:
            work(*args)
        finally:
            self.deadline = math.inf
            seconds = self.clock() - started
            share.virtual_time = self._virtual_time + seconds
            self._spent += seconds
            if self._spent > ROUND_SECONDS:
                self._end_round()

    def defer(self, share: Share, work: Work) -> None:
        """Do `work` in a later round."""
        seconds = max(self.clock() - self.deadline + SLICE_SECONDS, 0)
        share.virtual_time = max(share.virtual_time, self._virtual_time + seconds)
        heapq.heappush(self._waiting, (share.virtual_time, next(self._order), share, work))
        self._end_round()

    def _end_round(self) -> None:
        if not self.is_busy:
            self.is_busy = True
            self._execute(self._start_round)

    def _start_round(self) -> None:
        self.is_busy, self._spent = False, 0.0
        try:
            while self._waiting and not self.is_busy:
                self.run(*heapq.heappop(self._waiting)[2:])
        finally:
            if self._waiting:
                self._end_round()


class TimeSlice(Share):
    """Lets a handler on `loop` spread the commands of one read over several turns. Meanwhile nothing more is read.

    def channel_read(self, ctx, commands):
        self.commands += commands
        self.time_slice.run(self.work)

    def work(self):
        while self.commands:
            self.handle(self.commands.popleft())
            if self.commands and self.time_slice.is_over():
                return self.time_slice.defer(self.work)
    """

    def __init__(self, channel: Channel, loop: EventLoop) -> None:
        self._inbox = channel.inbox
        self._queue = loop.fair_queue
        self._deferred: set[Work] = set()

    def is_over(self) -> bool:
        return self._queue.clock() > self._queue.deadline

    def run(self, work: Work) -> None:
        """Do `work` now if the loop has time, and else later. Does nothing if `work` is waiting already."""
        queue = self._queue
        if queue.is_busy and queue.deadline == math.inf:
            self.defer(work)
        elif not self._deferred or work not in self._deferred:
            queue.run(self, work)

    def defer(self, work: Work) -> None:
        """Do `work` after other channels, and after the tasks that are queued now."""
        if work not in self._deferred:
            self._deferred.add(work)
            self._inbox.pause(self)
            self._queue.defer(self, lambda: self._resume(work))

    def _resume(self, work: Work) -> None:
        self._deferred.remove(work)
        try:
            work()
        except Exception as error:
            self._inbox.fail(error)
        if not self._deferred:
            self._inbox.resume(self)
