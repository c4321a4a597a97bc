"""What the parts of one node share."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import attrs
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from qmesh.broker.deferreds import result_of
from qmesh.broker.settings import ReloadReport
from qmesh.broker.store.workers import Executor, Workers
from qmesh.replication.mirror import Mirror
from qmesh.replication.settings import ReplicationSettings

T = TypeVar("T")


@attrs.define(eq=False)
class NodeContext:
    node: str
    settings: ReplicationSettings
    workers: Workers
    """`core` is the node's loop, which is also its broker's. `sync` runs the mirror."""
    now: Callable[[], float]
    """A monotonic clock, in seconds."""
    mirror: Mirror
    wake: Callable[[], None]
    """Has the node read etcd and act at once."""
    fail: Callable[[Exception], None]
    """Stops the node for good."""
    reload: Callable[[], Deferred[ReloadReport]] = Deferred
    """Has the member read its settings again."""
    damaged: set[int] = attrs.Factory(set)
    """The bases of this node's segments that fail their checksums."""

    def run(self, worker: Executor, job: Callable[[], T]) -> Deferred[T]:
        return result_of(self.workers.run, worker, job)

    def on_disk(self, job: Callable[[], T]) -> Deferred[T]:
        return self.run(self.workers.sync, job)

    def sleep(self, seconds: float) -> Deferred[None]:
        over: Deferred[None] = Deferred()
        self.workers.core.schedule(seconds, lambda: over.callback(None))
        return over

    def spawn(self, coroutine: Coroutine[Deferred[Any], Any, None]) -> Deferred[None]:
        """Run a coroutine whose failure would leave the node in an unknown state."""

        def failed(failure: Failure) -> None:
            if not isinstance(failure.value, Exception):
                failure.raiseException()
            self.fail(failure.value)

        return Deferred.fromCoroutine(coroutine).addErrback(failed)


class Signal:
    """Lets one coroutine wait until it is told to go on. Being told beforehand counts."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: Deferred[None] | None = None

    def set(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is None:
            self._is_set = True
        else:
            waiter.callback(None)

    async def wait(self) -> None:
        if not self._is_set:
            self._waiter = Deferred()
            await self._waiter
        self._is_set = False
