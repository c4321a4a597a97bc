"""The handlers that run in this process, started and stopped together."""

import asyncio
import threading
import time
from collections.abc import Iterable

from qmesh.events.crashes import CrashGuard
from qmesh.events.handlers import Handler
from qmesh.events.interfaces import IBackend
from qmesh.events.runners import Runner, TaskRunner, ThreadRunner
from qmesh.events.threads import LoopThread


class Worker:
    """`async` handlers run on `loop` or, without one, on an asyncio loop that starts when the first needs it."""

    def __init__(self, backend: IBackend, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._backend = backend
        self._guard = CrashGuard(backend)
        self._runners: list[Runner] = []
        self.loop = loop
        self._own_loop: LoopThread | None = None
        self._loop_lock = threading.Lock()

    def run(self, handlers: Iterable[Handler]) -> None:
        # All subscribe before any starts, so that nothing is trimmed that a later one has yet to read.
        known = len(self._runners)
        for handler in handlers:
            runner = TaskRunner if handler.is_async else ThreadRunner
            self._runners.append(runner(handler, self._backend, self._guard, self._get_loop))
        for started in self._runners[known:]:
            started.start()

    def stop(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        for runner in self._runners:
            runner.pause()
        self._guard.pause()
        for runner in self._runners:
            runner.close(deadline)
        self._guard.close()
        if self._own_loop:
            self._own_loop.stop()

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        if self.loop:
            return self.loop
        with self._loop_lock:
            self._own_loop = self._own_loop or LoopThread()
            return self._own_loop.loop
