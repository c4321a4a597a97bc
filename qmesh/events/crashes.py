"""Finds poison events: those that crash the worker's process, and so raise no error that could be counted.

A back end marks as suspects the events that a crashed worker may have held. A suspect's crash count is raised before
its handler starts and cleared afterwards, so only a crash leaves it raised. Suspects with a count run one at a time,
which tells the cause from events that only ran beside it. Other events cost nothing.
"""

import contextlib
import threading

import attrs

from qmesh.events.errors import BackendError, EventBusError
from qmesh.events.interfaces import IBackend

CRASHES_MAX = 3


class WorkerCrashed(EventBusError):
    """The error in a poison event's dead letter."""


@attrs.frozen(eq=False)
class SuspectRun:
    key: str
    is_alone: bool


class CrashGuard:
    """Counts the crashes of suspect events for all of a worker's handlers, except while the back end is down."""

    def __init__(self, backend: IBackend) -> None:
        self._backend = backend
        self._changed = threading.Condition()
        self._runs: set[SuspectRun] = set()
        self._is_paused = False

    def begin(self, key: str) -> SuspectRun | None:
        """Block until the suspect may run, or raise `WorkerCrashed`. None means that the worker is stopping."""
        crashes = 0
        with contextlib.suppress(BackendError):
            crashes = self._backend.get_crash_count(key)
        if crashes >= CRASHES_MAX:
            raise WorkerCrashed(
                f"the worker's process died {crashes} times while it ran this event: "
                "look for os._exit, a fault in an extension module or too little memory"
            )
        run = SuspectRun(key, is_alone=crashes > 0)
        with self._changed:
            while run.is_alone and not self._is_paused and any(other.is_alone for other in self._runs):
                self._changed.wait()
            if self._is_paused:
                return None
            self._runs.add(run)
        self._set_crash_count(key, crashes + 1)
        return run

    def end(self, run: SuspectRun) -> None:
        self._set_crash_count(run.key, 0)
        with self._changed:
            self._runs.discard(run)
            self._changed.notify_all()

    def pause(self) -> None:
        with self._changed:
            self._is_paused = True
            self._changed.notify_all()

    def close(self) -> None:
        """Clear the counts of handlers that are still running, since overrunning the grace period is not a crash."""
        with self._changed:
            runs = list(self._runs)
        with contextlib.suppress(BackendError):
            for run in runs:
                self._backend.set_crash_count(run.key, 0)

    def _set_crash_count(self, key: str, count: int) -> None:
        with contextlib.suppress(BackendError):
            self._backend.set_crash_count(key, count)
