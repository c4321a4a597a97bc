"""Tells publishers when to stop."""

from collections.abc import Callable

from qmesh.broker.errors import BlockedError


class Gate:
    """It changes only between tasks of the core's loop, never in the middle of a call."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        """Why publishing raises `BlockedError` now: the disk is nearly full, or has failed."""
        self.congested = False
        """Publishing works but outruns the disk, so stop reading from connections that publish."""
        self._watchers: dict[Callable[[], object], None] = {}

    def check(self) -> None:
        if self.refusal is not None:
            raise BlockedError(self.refusal)

    def watch(self, changed: Callable[[], object]) -> None:
        self._watchers[changed] = None

    def unwatch(self, changed: Callable[[], object]) -> None:
        self._watchers.pop(changed, None)

    def update(self, refusal: str | None, congested: bool) -> None:
        changed = (refusal is None, congested) != (self.refusal is None, self.congested)
        self.refusal, self.congested = refusal, congested
        if changed:
            for watcher in list(self._watchers):
                watcher()
