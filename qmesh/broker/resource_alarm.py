"""Tells publishers when to stop."""

from collections.abc import Callable

from qmesh.broker.errors import BlockedError


class ResourceAlarm:
    """It changes only between tasks of the core's loop, never in the middle of a call."""

    def __init__(self) -> None:
        self.blocked_reason: str | None = None
        """Why publishing raises `BlockedError` now: the disk is nearly full, or has failed."""
        self.congested = False
        """Publishing works but outruns the disk, so stop reading from connections that publish."""
        self._watchers: dict[Callable[[], object], None] = {}

    def check(self) -> None:
        if self.blocked_reason is not None:
            raise BlockedError(self.blocked_reason)

    def watch(self, changed: Callable[[], object]) -> None:
        self._watchers[changed] = None

    def unwatch(self, changed: Callable[[], object]) -> None:
        self._watchers.pop(changed, None)

    def update(self, blocked_reason: str | None, congested: bool) -> None:
        changed = (blocked_reason is None, congested) != (self.blocked_reason is None, self.congested)
        self.blocked_reason, self.congested = blocked_reason, congested
        if changed:
            for watcher in list(self._watchers):
                watcher()
