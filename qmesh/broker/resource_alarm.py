"""Tells publishers when to stop."""

from collections.abc import Callable

from qmesh.broker.errors import BlockedError, LimitError
from qmesh.broker.settings import MIB


class ResourceAlarm:
    """It changes only between tasks of the core's loop, never in the middle of a call."""

    def __init__(self, room_bytes: Callable[[], int], small_bytes: int) -> None:
        """`room_bytes` says how much the disk can take. Its reserve covers messages of up to `small_bytes`."""
        self._room_bytes = room_bytes
        self._small_bytes = small_bytes
        self.unchecked_bytes = small_bytes
        """`check` would pass any size up to this, so the hot path can skip it. It is -1 while blocked."""
        self.blocked_reason: str | None = None
        """Why publishing raises `BlockedError` now: the disk is nearly full, or has failed."""
        self.congested = False
        """Publishing works but outruns the disk, so stop reading from connections that publish."""
        self._watchers: dict[Callable[[], object], None] = {}

    def check(self, size_bytes: int = 0) -> None:
        """Call it before storing messages, since a write that doesn't fit would hold up all that follow."""
        if self.blocked_reason is not None:
            raise BlockedError(self.blocked_reason)
        if size_bytes > self._small_bytes and size_bytes > (room_bytes := self._room_bytes()):
            raise LimitError(
                f"the broker's disk has room for {max(room_bytes, 0) / MIB:.1f} MiB, not {size_bytes / MIB:.1f} MiB: "
                "send less at once, or consume messages or free other space first"
            )

    def watch(self, changed: Callable[[], object]) -> None:
        self._watchers[changed] = None

    def unwatch(self, changed: Callable[[], object]) -> None:
        self._watchers.pop(changed, None)

    def update(self, blocked_reason: str | None, congested: bool) -> None:
        changed = (blocked_reason is None, congested) != (self.blocked_reason is None, self.congested)
        self.blocked_reason, self.congested = blocked_reason, congested
        self.unchecked_bytes = self._small_bytes if blocked_reason is None else -1
        if changed:
            for watcher in list(self._watchers):
                watcher()
