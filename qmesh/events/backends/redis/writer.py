"""Writes to Redis from one thread, which sends all that arrived during the last round trip as one pipeline."""

import threading
from typing import Any

from qmesh.events.backends.redis.streams import Command, backend_errors
from qmesh.events.errors import BackendError
from qmesh.events.threads import start_thread
from qmesh.net import ChannelFuture
from qmesh.net.lean_future import LeanFuture
from qmesh.net.nonblocking import is_on_event_loop

WAITING_MAX = 1024


class Writer:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._waiting: list[tuple[Command, ChannelFuture[None]]] = []
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._thread = start_thread("redis", self._run)

    def write(self, command: Command) -> ChannelFuture[None]:
        """Blocks while `WAITING_MAX` commands wait, unless the caller is an event loop."""
        future: ChannelFuture[None] = LeanFuture()
        with self._changed:
            while len(self._waiting) >= WAITING_MAX and self._may_block():
                self._changed.wait()
            if self._closed:
                raise BackendError("the bus was closed meanwhile: try again")
            self._waiting.append((command, future))
            if len(self._waiting) == 1:
                self._changed.notify_all()
        return future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _may_block(self) -> bool:
        # A future's callback runs on our thread, which cannot wait for itself.
        return threading.current_thread() is not self._thread and not is_on_event_loop()

    def _run(self) -> None:
        while batch := self._take():
            pipeline = self._server.pipeline(transaction=False)
            for command, _ in batch:
                pipeline.execute_command(*command)
            try:
                replies = pipeline.execute(raise_on_error=False)
            except Exception as error:  # Whatever it is, the callers must hear of it.
                replies = [error] * len(batch)
            for (_, future), reply in zip(batch, replies, strict=True):
                if isinstance(reply, Exception):
                    future.set_exception(backend_errors.translate(reply))
                else:
                    future.set_result(None)

    def _take(self) -> list[tuple[Command, ChannelFuture[None]]]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            batch, self._waiting = self._waiting, []
            self._changed.notify_all()
        return batch
