"""The threads that a store works on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec

T = TypeVar("T")


class Executor(Protocol):
    def execute(self, task: Callable[..., object], *args: Any) -> None: ...


class Loop(Executor, Protocol):
    def schedule(self, delay: float, task: Callable[[], object]) -> object: ...


class Workers(msgspec.Struct, frozen=True):
    """The store's executors. Each runs its tasks one at a time, in order, and they may all be the same one."""

    core: Loop
    """Owns the store, and runs every callback."""
    sync: Executor
    read: Executor
    background: Executor
    """Runs compaction, backups and searches, which may take long."""

    def run(
        self, worker: Executor, job: Callable[[], T], done: Callable[[T], None], failed: Callable[[Exception], None]
    ) -> None:
        """Run a job on a worker, and hand its result or its error back to the core."""

        def work() -> None:
            try:
                result = job()
            except Exception as error:
                self.core.execute(failed, error)
            else:
                self.core.execute(done, result)

        worker.execute(work)
