"""One future for blocking, Twisted and asyncio callers."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorFromThreads

from qmesh.net.errors import BlockingCallError, RejectedError

if TYPE_CHECKING:
    from qmesh.net.loops.base import EventLoop

T = TypeVar("T")


class _ThisThread(threading.local):
    loop: EventLoop | None = None


this_thread = _ThisThread()


def current_loop() -> EventLoop | None:
    """The loop that owns the calling thread, if qmesh started that thread."""
    return this_thread.loop


def refuse_to_block(what: str) -> None:
    """Raise `BlockingCallError` on a loop's own thread."""
    if (loop := this_thread.loop) is not None:
        raise BlockingCallError(f"{what} would block the event loop {loop.name}: do it on another thread")


class ChannelFuture(concurrent.futures.Future[T]):
    """The outcome of an operation that is already under way, so neither `cancel` nor a caller's timeout stops it.

    `loop` is the loop that will complete it, if that is known. Done-callbacks run on the completing thread.
    """

    def __init__(self, loop: EventLoop | None = None) -> None:
        super().__init__()
        self.loop = loop
        self.set_running_or_notify_cancel()

    @staticmethod
    def all_done(futures: Iterable[concurrent.futures.Future[Any]]) -> ChannelFuture[None]:
        """A future that succeeds once all of `futures` have finished, however they did."""
        combined: ChannelFuture[None] = ChannelFuture()
        waiting = list(futures)

        def wait_for_next(_: object = None) -> None:
            while waiting:
                if not (future := waiting.pop()).done():
                    future.add_done_callback(wait_for_next)
                    return
            combined.set_result(None)

        wait_for_next()
        return combined

    @staticmethod
    def in_thread(name: str, task: Callable[..., T], *args: Any) -> ChannelFuture[T]:
        """Run something that blocks on a daemon thread of its own."""
        future: ChannelFuture[T] = ChannelFuture()
        threading.Thread(target=future.complete_with, args=(task, *args), name=name, daemon=True).start()
        return future

    def complete_with(self, task: Callable[..., T], *args: Any) -> None:
        """Call `task`, and take its result or its exception."""
        try:
            result = task(*args)
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)

    def result(self, timeout: float | None = None) -> T:
        self._check_wait()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait()
        return super().exception(timeout)

    def as_deferred(self, reactor: IReactorFromThreads | None = None) -> Deferred[T]:
        """A Deferred that fires on `reactor`: by default the calling loop, or else the global reactor."""
        deferred: Deferred[T] = Deferred()

        def fire() -> None:
            if (error := self.exception()) is not None:
                deferred.errback(error)
            else:
                deferred.callback(self.result())

        def fire_on(loop: EventLoop) -> None:
            if not loop.try_execute(fire):  # The loop has stopped, which may be the very thing that is awaited.
                fire()

        if self.done():
            fire()
        elif reactor is None and (calling := self._calling_loop()) is not None:
            self.add_done_callback(lambda _: fire_on(calling))
        else:
            call = (reactor or _global_reactor()).callFromThread
            self.add_done_callback(lambda _: call(fire))
        return deferred

    def as_asyncio(self) -> asyncio.Future[T]:
        """A future of the running asyncio loop."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[T] = loop.create_future()

        def fire() -> None:
            if waiter.cancelled():
                return
            if (error := self.exception()) is not None:
                waiter.set_exception(error)
            else:
                waiter.set_result(self.result())

        def done(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The asyncio loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(fire)

        self.add_done_callback(done)
        return waiter

    def __await__(self) -> Generator[Any, None, T]:
        if self.done():
            return self.result()
        return (yield from (self.as_asyncio() if _in_asyncio_task() else self.as_deferred()).__await__())

    def _calling_loop(self) -> EventLoop | None:
        if self.loop is not None and self.loop.in_event_loop():
            return self.loop
        return this_thread.loop

    def _check_wait(self) -> None:
        if self.loop is not None and self.loop.stayed_in_parent and not self.done():
            raise RejectedError("this future's event loop stayed in the parent process: make a new group after a fork")
        if (loop := self._calling_loop()) is not None and not self.done():
            raise BlockingCallError(
                f"waiting for a future would block the event loop {loop.name}: await it, or use add_done_callback"
            )


def _global_reactor() -> IReactorFromThreads:
    from twisted.internet import reactor

    return cast(IReactorFromThreads, reactor)


def _in_asyncio_task() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
