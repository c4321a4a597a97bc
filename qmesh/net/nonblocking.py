"""Keeps calls that return a future from blocking the event loop that awaits them."""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from twisted.python.threadable import isInIOThread

from qmesh.net.fork import abandon_in_child
from qmesh.net.future import ChannelFuture, current_loop
from qmesh.net.lean_future import LeanFuture

T = TypeVar("T")


class _StartThread(threading.Thread):
    """Makes calls on behalf of an event loop."""


def is_on_event_loop() -> bool:
    """Whether the calling thread runs an asyncio loop, Twisted's reactor or one of qmesh's loops, or acts for one."""
    return (
        asyncio._get_running_loop() is not None
        or isInIOThread()
        or current_loop() is not None
        or isinstance(threading.current_thread(), _StartThread)
    )


class StartQueue:
    """Holds an event loop's first calls to an object that starts on first use, since starting may block.

    A thread makes those calls in order, and later calls wait behind them.
    """

    def __init__(self) -> None:
        self.abandon()
        abandon_in_child(self)

    def abandon(self) -> None:
        self._lock = threading.Lock()
        self._calls: deque[tuple[Callable[[], ChannelFuture[Any]], ChannelFuture[Any]]] = deque()
        self._thread: threading.Thread | None = None

    def call(self, is_started: bool, operation: Callable[[], ChannelFuture[T]]) -> ChannelFuture[T]:
        if not self._calls and (is_started or not is_on_event_loop()):
            return operation()
        future: ChannelFuture[T] = LeanFuture()
        with self._lock:
            self._calls.append((operation, future))
            if len(self._calls) == 1:
                # Not a daemon, so that the calls are made before the exit hooks that wait for them.
                self._thread = _StartThread(target=self._run, name="qmesh-start", daemon=False)
                self._thread.start()
        return future

    def wait(self) -> None:
        """Block until the calls have been made."""
        with self._lock:
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        while True:
            operation, future = self._calls[0]
            try:
                operation().add_done_callback(functools.partial(_copy_outcome, future))
            except Exception as error:
                future.set_exception(error)
            with self._lock:
                self._calls.popleft()
                if not self._calls:
                    return


def _copy_outcome(target: ChannelFuture[T], source: Future[T]) -> None:
    target.complete_with(source.result)
