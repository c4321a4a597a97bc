"""The test kit's `BrokerInstance`, which moves the clock and causes faults on the broker's own loop."""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from twisted.internet.defer import Deferred

from qmesh import platforms
from qmesh.broker import Broker
from qmesh.broker.store import Workers
from qmesh.net import Address, ChannelFuture, EventLoop, ThreadEventLoop
from qmesh.service import BrokerInstance, BrokerOptions
from qmesh.testing.clock import MovableClock
from qmesh.testing.disk import SimulatedDisk
from qmesh.testing.refusals import Refusals

T = TypeVar("T")

REST_SECONDS_MAX = 30.0
ANSWER_SECONDS_MAX = 5.0
_STOPS_ON_A_FULL_DISK = 100


class _StallableWorker:
    """Runs the store's writes on the loop, or keeps them back."""

    def __init__(self, loop: EventLoop) -> None:
        self.is_stalled = False
        self._loop = loop
        self._kept: list[Callable[[], object]] = []

    def execute(self, task: Callable[..., object], *args: Any) -> None:
        if self.is_stalled:
            self._kept.append(partial(task, *args))
        else:
            self._loop.execute(task, *args)

    def stall(self) -> None:
        self.is_stalled = True

    def resume(self) -> None:
        self.is_stalled = False
        while self._kept:
            self._loop.execute(self._kept.pop(0))


class ControlledInstance(BrokerInstance):
    """Sockets, core and store share one loop, so the broker is at rest exactly when that loop has nothing to do."""

    writer: _StallableWorker

    def __init__(
        self, options: BrokerOptions, clock: MovableClock, disk: SimulatedDisk, vm: str, refusals: Refusals
    ) -> None:
        super().__init__(options, clock=clock.seconds, disk=disk, vm=vm)
        self._movable_clock = clock
        self._monotonic_clock = clock.monotonic_seconds
        self._simulated_disk = disk
        self._refusals = refusals

    def at_rest(self, task: Callable[[], T], seconds_max: float | None = None) -> T:
        """Call `task` on the loop, once all that clients have sent is read and all that follows from it is done.

        A broker that stays busy raises `TimeoutError`, or with `seconds_max` calls `task` after that time anyway.
        """
        loop = self._loop
        outcome: ChannelFuture[T] = ChannelFuture(loop)
        deadline = time.monotonic() + (seconds_max or REST_SECONDS_MAX)

        def has_input() -> bool:
            platforms.flush_loopback()
            return bool(loop.reactor.poll(0))

        def attempt() -> None:
            if not (loop.has_tasks or has_input()):
                outcome.complete_with(task)
            elif time.monotonic() < deadline:
                loop.execute(attempt)
            elif seconds_max:
                outcome.complete_with(task)
            else:
                cause = f"the broker had no idle moment in {REST_SECONDS_MAX:g} s"
                outcome.set_exception(TimeoutError(f"{cause}: pause the client that keeps it busy"))

        loop.execute(attempt)
        return outcome.result()

    def settle(self) -> None:
        self.at_rest(lambda: None)

    def sync(self) -> None:
        """Write what the store would keep for its next sync, as it does with acknowledgements."""
        self.at_rest(lambda: self.core.when_synced(lambda: None))
        self.settle()

    def stop_listening(self) -> list[Address]:
        """Take in the clients that are waiting, and no more. Returns where it listened."""
        addresses = [address for _, address in self._ports.all_addresses()]
        self.sync()
        self._ports.close()
        return addresses

    def read(self, reader: Callable[[Broker], Coroutine[Any, Any, T]], seconds_max: float | None = None) -> T:
        """`at_rest` for a coroutine."""
        found: ChannelFuture[T] = ChannelFuture()

        def begin() -> None:
            reading = Deferred.fromCoroutine(reader(self.core))
            reading.addCallbacks(found.set_result, lambda failure: found.set_exception(failure.value))

        self.at_rest(begin, seconds_max)
        return found.result()

    def ms_to_next_deadline(self, span_ms: int) -> int:
        """At least 1, so that a caller who advances by that much gets on, and at most `span_ms`."""
        if self.core.alarm.blocked_reason:  # Whatever waits for room tries again many times a second.
            return span_ms
        scheduler = self.core.scheduler
        wait_ms = self.at_rest(lambda: scheduler.next_deadline_ms(scheduler.now_ms() + span_ms) - scheduler.now_ms())
        return min(max(wait_ms, 1), span_ms)

    def advance(self, span_ms: int) -> None:
        """Stop the clock at each deadline on the way, until all that follows from that deadline is done."""
        clock, scheduler = self._movable_clock, self.core.scheduler

        def begin() -> int:
            clock.hold_at(scheduler.due_after(0))  # Delays count from the next whole millisecond.
            return scheduler.now_ms() + span_ms

        def step() -> bool:
            now_ms, stop_ms = scheduler.now_ms(), scheduler.next_deadline_ms(end_ms + 1)
            if now_ms >= end_ms and stop_ms > end_ms:
                return False
            if self.core.alarm.blocked_reason:  # Whatever waits for room tries again many times a second.
                stop_ms = max(stop_ms, now_ms + span_ms // _STOPS_ON_A_FULL_DISK)
            clock.hold_at(min(max(now_ms, stop_ms), end_ms))
            scheduler.run_due()
            return True

        end_ms = self.at_rest(begin)
        try:
            is_patient = True
            while self.at_rest(step):
                is_patient = is_patient and self._await_transaction_checks()
            self.at_rest(self.core.topics.enforce_retention)
            self.settle()
        finally:
            self._loop.submit(clock.release).result()

    def drop_connections(self) -> None:
        self.at_rest(self._abort_connections).result()
        self.settle()

    def cut_power(self) -> SimulatedDisk:
        """Drop every client without a word, and return the disk that the next broker finds. Then call `stop`."""

        def cut() -> SimulatedDisk:
            self._abort_connections()
            return self._simulated_disk.copy().cut_power()  # This broker shuts down on the original disk.

        return self.at_rest(cut)

    def discard(self) -> None:
        """Stop without waiting for connections to close cleanly."""
        self._ports.close()
        self._loop.submit(self._abort_connections).result()
        self.stop()

    def stop(self) -> None:
        if self.running:
            self._loop.try_execute(self.writer.resume)
        super().stop()

    def _open_core(self, hashing_thread: ThreadEventLoop) -> None:
        super()._open_core(hashing_thread)
        self._refusals.watch(self.core)
        self.core.scheduler.from_client = lambda time_ms: time_ms + self._movable_clock.lead_ms()

    def _store_workers(self) -> Workers:
        self.writer = _StallableWorker(self._loop)
        return Workers(core=self._loop, sync=self.writer, read=self._loop, background=self._loop)

    def _abort_connections(self) -> ChannelFuture[None]:
        return ChannelFuture.all_done([channel.abort() for channel in self._ports.connections()])

    def _await_transaction_checks(self) -> bool:
        """Wait for producers to answer the transaction checks just sent. Returns whether all of them did."""
        scheduler = self.core.scheduler
        deadline = time.monotonic() + ANSWER_SECONDS_MAX
        while self.at_rest(lambda: bool(scheduler.awaited)):
            if time.monotonic() > deadline:
                self.at_rest(scheduler.awaited.clear)
                return False
            time.sleep(0.001)
        return True
