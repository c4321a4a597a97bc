"""What runs a push consumer's handler: threads, or coroutines on an asyncio loop or a Twisted reactor.

Each worker takes a message from the inbox, handles it, and comes back for the next, until the inbox closes.
"""

import asyncio
import contextlib
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.task import deferLater

from qmesh.client.rocketmq.inbox import Inbox
from qmesh.client.rocketmq.message import ReceivedMessage
from qmesh.net import ChannelFuture

Handler = Callable[[ReceivedMessage], object]
OnFailure = Callable[[ReceivedMessage, BaseException], None]

_STOP_SECONDS = 1.0
_TURN_SECONDS = 0.005


class Job(NamedTuple):
    inbox: Inbox
    handler: Handler
    on_failure: OnFailure
    concurrency: int


class Workers(Protocol):
    def stop(self) -> None:
        """Called once the inbox is closed and the grace is over. A thread that is still busy is left behind."""

    def includes_this_thread(self) -> bool: ...


def is_async(handler: Handler) -> bool:
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)


class ThreadWorkers:
    def __init__(self, job: Job) -> None:
        names = (f"qmesh-handler-{number}" for number in range(job.concurrency))
        self._threads = [threading.Thread(target=self._work, args=(job,), name=name, daemon=True) for name in names]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def includes_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _work(self, job: Job) -> None:
        inbox, handler, on_failure, _ = job
        while not inbox.is_closed:
            if not (messages := inbox.take()):
                inbox.arrival().result()
                continue
            try:
                with messages[0].span():
                    result = handler(messages[0])
                if result is not None and inspect.isawaitable(result):
                    raise TypeError("the handler's result was never awaited: make it an async def, or pass loop=")
            except BaseException as error:
                on_failure(messages[0], error)
            else:
                inbox.finish(messages)


class _CoroutineWorkers:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._thread_id: int | None = None
        self._ended: ChannelFuture[None] = ChannelFuture()

    def includes_this_thread(self) -> bool:
        return threading.get_ident() == self._thread_id and not self._ended.done()

    def _wait_for(self, future: ChannelFuture[None]) -> Awaitable[None]:
        raise NotImplementedError

    def _yield_to_loop(self) -> Awaitable[None]:
        raise NotImplementedError

    def _is_cancelled(self) -> bool:
        raise NotImplementedError

    async def _work(self) -> None:
        inbox, handler, on_failure, concurrency = self._job
        self._thread_id, turn_ends = threading.get_ident(), 0.0
        while not inbox.is_closed:
            if time.monotonic() > turn_ends:  # A handler that never suspends would starve the rest of its loop.
                await self._yield_to_loop()
                turn_ends = time.monotonic() + _TURN_SECONDS / concurrency
            if not (messages := inbox.take()):
                await self._wait_for(inbox.arrival())
                continue
            try:
                with messages[0].span():
                    if inspect.isawaitable(result := handler(messages[0])):
                        await result
            except BaseException as error:
                if isinstance(error, GeneratorExit) or self._is_cancelled():
                    inbox.suspend(messages[0])
                    raise
                on_failure(messages[0], error)
            else:
                inbox.finish(messages)


class AsyncioWorkers(_CoroutineWorkers):
    """With no `loop`, they get one of their own, on a thread."""

    def __init__(self, job: Job, loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__(job)
        self._stopping: ChannelFuture[None] = ChannelFuture()
        self._thread: threading.Thread | None = None
        self._loop = loop
        if loop is None:
            self._thread = threading.Thread(target=asyncio.run, args=(self._run(),), name="qmesh-handlers", daemon=True)
            self._thread.start()
        else:
            self._running = asyncio.run_coroutine_threadsafe(self._run(), loop)

    def stop(self) -> None:
        self._stopping.set_result(None)
        if self._thread is not None:
            self._thread.join(_STOP_SECONDS)
        elif self._loop is not None and self._loop.is_running():
            with contextlib.suppress(TimeoutError):
                self._ended.result(_STOP_SECONDS)

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._work()) for _ in range(self._job.concurrency)]
                await self._stopping
                for task in tasks:
                    task.cancel()
        finally:
            self._ended.set_result(None)

    def _wait_for(self, future: ChannelFuture[None]) -> Awaitable[None]:
        return future

    def _yield_to_loop(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def _is_cancelled(self) -> bool:
        task = asyncio.current_task()
        return task is not None and task.cancelling() > 0


class ReactorWorkers(_CoroutineWorkers):
    def __init__(self, job: Job, reactor: Any) -> None:
        super().__init__(job)
        self._reactor = reactor
        self._is_stopping = False
        self._running: Deferred[Any] = Deferred()
        reactor.callFromThread(self._run)

    def stop(self) -> None:
        self._is_stopping = True
        self._reactor.callFromThread(lambda: self._running.cancel())
        with contextlib.suppress(TimeoutError):
            self._ended.result(_STOP_SECONDS)

    def _run(self) -> None:
        workers = [Deferred.fromCoroutine(self._work()) for _ in range(self._job.concurrency)]
        self._running = DeferredList(workers, consumeErrors=True).addCallback(lambda _: self._ended.set_result(None))

    def _wait_for(self, future: ChannelFuture[None]) -> Awaitable[None]:
        return future.as_deferred(self._reactor)

    def _yield_to_loop(self) -> Awaitable[None]:
        return deferLater(self._reactor, 0)

    def _is_cancelled(self) -> bool:
        return self._is_stopping
