"""Hands cold reads to the read thread in batches.

A change of thread and the opening of files cost more than a small read does, and thousands of queues make small reads.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from twisted.logger import Logger

from qmesh.broker.store.disk import IDisk
from qmesh.broker.store.errors import DamageError
from qmesh.broker.store.reader import Plan, Reader, slices_of
from qmesh.broker.store.segments import Segment
from qmesh.broker.store.state import Entry, Stream
from qmesh.broker.store.workers import Workers

T = TypeVar("T")

_log = Logger()
_BATCH_COUNT_MAX = 128
_BATCH_BYTES_MAX = 1 << 20


class Read:
    """A call of `Store.read` that has not been answered yet."""

    __slots__ = ("bytes_max", "done", "failed", "offsets", "slices", "stream")

    def __init__(
        self,
        stream: Stream,
        offsets: Sequence[int],
        bytes_max: int,
        done: Callable[[list[Entry]], None],
        failed: Callable[[Exception], None],
    ) -> None:
        if len(offsets) > 1 and (first := stream.extent_at(offsets[0])):  # looking up more than fit is wasted work
            offsets = offsets[: bytes_max * first.live_count // max(first.live_bytes, 1) + 1]
        self.stream = stream
        self.offsets = offsets
        self.slices = slices_of(stream, offsets)
        self.bytes_max = bytes_max
        self.done = done
        self.failed = failed


def _attempt(step: Callable[..., T], *arguments: object) -> T | Exception:
    """A read that fails leaves the others of its batch alone."""
    try:
        return step(*arguments)
    except Exception as error:
        return error


class ReadQueue:
    """The read thread works on one batch at a time. Reads that are asked for meanwhile make up the next batch."""

    def __init__(self, reader: Reader, workers: Workers, disk: IDisk) -> None:
        self.on_damage: Callable[[DamageError], None] = lambda error: None
        self._reader = reader
        self._workers = workers
        self._disk = disk
        self._waiting: deque[Read] = deque()
        self._busy = self._stopped = False

    def add(self, read: Read) -> None:
        if not read.slices:
            return self._workers.core.execute(read.done, [])
        self._waiting.append(read)
        if not self._busy:
            self._busy = True
            self._workers.core.execute(self._send)

    def stop(self) -> None:
        """Drop the results of all reads from now on."""
        self._stopped = True

    def _send(self) -> None:
        self._busy = bool(self._waiting) and not self._stopped
        if self._busy:
            batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH_COUNT_MAX))]
            finish = partial(self._finish, batch)
            self._workers.run(self._workers.read, partial(self._read, batch), finish, lambda error: finish([error]))

    def _read(self, batch: list[Read]) -> list[list[Entry] | Exception]:
        """Read a batch, on the read thread. It stops early once it has enough for one turn of the core's loop."""
        reader, size = self._reader, 0
        plans: list[Plan | Exception] = []
        with reader.files:
            for read in batch:
                plans.append(plan := _attempt(reader.plan, read.slices, read.bytes_max))
                size += plan.size if isinstance(plan, Plan) else 0
                if size >= _BATCH_BYTES_MAX:
                    break
            known = reader.read_together([each for each in plans if isinstance(each, Plan)]) if len(plans) > 1 else {}
            return [_attempt(reader.entries, each, known) if isinstance(each, Plan) else each for each in plans]

    def _finish(self, batch: list[Read], results: Sequence[Any]) -> None:
        self._waiting.extendleft(reversed(batch[len(results) :]))
        for read, result in zip(batch, results, strict=False):
            try:
                if not self._stopped:
                    self._answer(read, result)
            except Exception:
                _log.failure("A callback failed after a read")
        self._workers.core.execute(self._send)

    def _answer(self, read: Read, entries: list[Entry] | Exception) -> None:
        """Entries may have been settled meanwhile, and even compacted away. A live one that is missing is damage."""
        if isinstance(entries, Exception):
            return self._fail(read, entries)
        stream, offsets = read.stream, read.offsets
        if not entries or offsets[len(entries) - 1] != entries[-1][0]:
            found = {offset for offset, _ in entries}
            for offset in offsets[: bisect_left(offsets, entries[-1][0])] if entries else offsets:
                if offset not in found and (extent := stream.extent_at(offset)) and offset not in extent.settled:
                    path = self._disk.path(Segment(extent.segment).name)
                    return self._fail(read, DamageError(path, 0, f"entry {offset} of stream {stream.id} is missing"))
        if entries and not stream.is_all_live(entries[0][0], entries[-1][0] + 1):
            entries = [entry for entry in entries if stream.is_live(entry[0])]
        read.done(entries)

    def _fail(self, read: Read, error: Exception) -> None:
        if isinstance(error, DamageError):
            self.on_damage(error)
        read.failed(error)
