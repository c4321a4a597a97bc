"""A backup of the running broker."""

from collections.abc import Iterator
from typing import Final, TypeVar

from twisted.internet.defer import Deferred

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of
from qmesh.broker.errors import BlockedError, PreconditionFailedError
from qmesh.broker.store.backup import Archive, Pin

T = TypeVar("T")
STALL_SECONDS: Final = 60


class Backup:
    """Everything that was confirmed before `open`, as pieces of a tar archive. Always `close` it.

    Compaction keeps off what is still to be read, so it ends by itself if its reader stalls or the disk runs low.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._store = broker.store
        self._was_low = broker.store.low_on_space
        self._pinned: Deferred[None] = Deferred()
        self._pin: Pin | None = None
        self._pieces: Iterator[bytes] = iter(())
        self._idle_seconds = 0
        self._is_working = False
        self._ended_because: str | None = None
        self._watch = broker.loop.schedule_periodic(1, self._check)

    async def open(self) -> int:
        """Returns the archive's size."""
        if self._store.is_pinned:
            raise PreconditionFailedError("another backup is being taken: try again when it has ended")
        self._store.pin(self._keep)
        await self._pinned
        self._raise_if_ended()
        time_seconds = self._broker.scheduler.now_ms() // 1000
        archive: Archive = await self._work(result_of(self._store.archive, self._pin, time_seconds))
        self._pieces = iter(archive)
        return archive.size

    async def read(self) -> bytes:
        """About a megabyte, or nothing after the last."""
        self._raise_if_ended()
        return await self._work(in_background(self._broker, lambda: next(self._pieces, b"")))

    def close(self) -> None:
        self._end("it was closed")

    async def _work(self, job: Deferred[T]) -> T:
        """A job may wait behind a long pass of compaction, which is no stall."""
        self._is_working = True
        try:
            return await job
        finally:
            self._is_working, self._idle_seconds = False, 0
            self._raise_if_ended()  # without its pin it may have read a file that was replaced

    def _keep(self, pin: Pin) -> None:
        if self._ended_because is None:
            self._pin = pin
            self._pinned.callback(None)
        else:
            self._store.unpin(pin)

    def _check(self) -> None:
        self._idle_seconds += not self._is_working
        if self._idle_seconds > STALL_SECONDS:
            self._end(f"it made no progress for {STALL_SECONDS} s: check the client and the broker's disk")
        elif self._store.failure is not None:
            self._end(str(self._store.failure))
        elif self._store.low_on_space and not self._was_low:
            self._end("the disk ran low, and compaction must go on: free some space")

    def _end(self, reason: str) -> None:
        if self._ended_because is None:
            self._ended_because = reason
            self._watch.cancel()
            if self._pin is None:
                self._pinned.callback(None)
            else:
                self._store.unpin(self._pin)

    def _raise_if_ended(self) -> None:
        if self._ended_because is not None:
            raise BlockedError(f"the backup has ended, since {self._ended_because}")
