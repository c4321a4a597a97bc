"""A loop on a reactor that someone else runs."""

import threading
from time import monotonic
from typing import Any

from qmesh.net.loops.base import TASK_SECONDS_MIN, EventLoop


class ReactorEventLoop(EventLoop):
    """Runs channels on the reactor that twistd or the application already has. Make it on that reactor's thread.

    Shutdown closes this loop's channels and leaves the reactor running.
    """

    def __init__(self, reactor: Any, name: str = "reactor") -> None:
        super().__init__(name)
        self._reactor = reactor
        self.thread_id = threading.get_ident()

    @property
    def reactor(self) -> Any:
        return self._reactor

    def _wake(self) -> None:
        if self.in_event_loop():
            self._reactor.callLater(0, self._turn)
        else:
            self._reactor.callFromThread(self._turn)

    def _turn(self) -> None:
        with self._lock:  # `execute` holds this until it has noted that the loop is awake.
            deadline = monotonic() + TASK_SECONDS_MIN
        self._run_tasks(deadline)
        with self._lock:
            if self._tasks:
                self._wake()
            else:
                self._asleep = True
