"""The one event loop on which every client of a process does its I/O."""

import contextlib
import threading
from collections.abc import Iterator

from qmesh.net import EventLoop, EventLoopGroup
from qmesh.net.fork import abandon_in_child


class _SharedLoop:
    """Starts with its first user and stops with its last. A forked child starts afresh."""

    def __init__(self) -> None:
        self.abandon()
        abandon_in_child(self)

    def abandon(self) -> None:
        self._lock = threading.RLock()  # Reentrant, since garbage collection can call `_release`.
        self._group: EventLoopGroup | None = None
        self._users = 0

    @contextlib.contextmanager
    def hold(self) -> Iterator[EventLoop]:
        with self._lock:
            group = self._group = self._group or EventLoopGroup(1, name="qmesh-client")
            self._users += 1
        try:
            yield group.next()
        finally:
            self._release(group)

    def _release(self, group: EventLoopGroup) -> None:
        with self._lock:
            if group is not self._group:
                return  # The hold was the parent process's.
            self._users -= 1
            if self._users:
                return
            self._group = None
        group.shutdown()


hold_shared_loop = _SharedLoop().hold
