"""The disk and memory alarms, which block publishers, and the flow control that slows them to the disk's speed."""

from collections.abc import Callable

from qmesh.broker.errors import BlockedError, LimitError
from qmesh.broker.settings import MIB
from qmesh.net import EventLoop, MemoryBudget, ThrottledLogger

_MEMORY_CURE = "raise memory_budget_bytes, or use smaller messages and transactions"


def memory_budget(limit_bytes: int, loop: EventLoop) -> MemoryBudget:
    """One that logs its shortages."""
    budget, warn = MemoryBudget(limit_bytes, loop, _MEMORY_CURE), ThrottledLogger(loop.clock.seconds)
    budget.on_shortage = lambda: warn(
        "Large messages wait, since {reason}" if budget.shortage else "Large messages go on", reason=budget.shortage
    )
    return budget


class ResourceAlarm:
    """Whether publishers must wait. It changes only between tasks of the core's loop, never during a call."""

    def __init__(self, memory: MemoryBudget, room_bytes: Callable[[], int], small_bytes: int) -> None:
        """`room_bytes` says how much the disk can take. Its reserve covers messages of up to `small_bytes`."""
        self._room_bytes = room_bytes
        self._small_bytes = small_bytes
        self.unchecked_bytes = small_bytes
        """`check` would pass any size up to this, so the hot path can skip it. It is -1 while blocked."""
        self.memory = memory
        """It pauses the senders of large messages by itself, and refuses nothing."""
        self.blocked_reason: str | None = None
        """Why publishing raises `BlockedError` now: the disk is nearly full, or has failed."""
        self.refusal: str | None = None
        """The same for any client, since `blocked_reason` may name another tenant's queue."""
        self.congested = False
        """Publishing works but outruns the disk, so stop reading from connections that publish."""
        self._watchers: dict[Callable[[], object], None] = {}

    @property
    def reason(self) -> str | None:
        """Why any publisher is held back, for health checks."""
        return self.refusal or self.memory.shortage

    def check(self, size_bytes: int = 0) -> None:
        """Call it before storing messages, since a write that doesn't fit would hold up all that follow."""
        if self.blocked_reason is not None:
            raise BlockedError(self.refusal)
        if size_bytes > self._small_bytes and size_bytes > (room_bytes := self._room_bytes()):
            raise LimitError(
                f"the broker's disk has room for {max(room_bytes, 0) / MIB:.1f} MiB, not {size_bytes / MIB:.1f} MiB: "
                "send less at once, or consume messages or free other space first"
            )

    def watch(self, changed: Callable[[], object]) -> None:
        self._watchers[changed] = None

    def unwatch(self, changed: Callable[[], object]) -> None:
        self._watchers.pop(changed, None)

    def update(self, blocked_reason: str | None, congested: bool, refusal: str | None = None) -> None:
        changed = (blocked_reason is None, congested) != (self.blocked_reason is None, self.congested)
        self.blocked_reason, self.congested = blocked_reason, congested
        self.refusal = refusal or blocked_reason
        self.unchecked_bytes = self._small_bytes if blocked_reason is None else -1
        if changed:
            self.memory.hold_back(congested)
            for watcher in list(self._watchers):
                watcher()
