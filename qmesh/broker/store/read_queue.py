"""Hands cold reads to the read thread in batches.

A change of thread and the opening of files cost more than a small read does, and thousands of queues make small reads.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from twisted.logger import Logger

from qmesh.broker.store.catalog import Entry
from qmesh.broker.store.reader import Extract, Reader
from qmesh.broker.store.workers import Workers

_log = Logger()
_BATCH_COUNT_MAX = 128
_BATCH_BYTES_MAX = 1 << 20


class Read(NamedTuple):
    extracts: Sequence[Extract]
    bytes_max: int
    done: Callable[[list[Entry]], None]
    failed: Callable[[Exception], None]


class ReadQueue:
    """One batch is out at a time, and reads that are asked for meanwhile make up the next."""

    def __init__(self, reader: Reader, workers: Workers) -> None:
        self._reader = reader
        self._workers = workers
        self._waiting: deque[Read] = deque()
        self._busy = self._stopped = False

    def add(self, read: Read) -> None:
        self._waiting.append(read)
        if not self._busy:
            self._busy = True
            self._workers.core.execute(self._send)

    def stop(self) -> None:
        """Call nobody back from now on."""
        self._stopped = True

    def _send(self) -> None:
        self._busy = bool(self._waiting) and not self._stopped
        if self._busy:
            batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH_COUNT_MAX))]
            finish = partial(self._finish, batch)
            self._workers.run(self._workers.read, partial(self._read, batch), finish, lambda error: finish([error]))

    def _read(self, batch: list[Read]) -> list[list[Entry] | Exception]:
        """On the read thread. It stops early once it has enough for one turn of the core's loop."""
        results: list[list[Entry] | Exception] = []
        size = 0
        with self._reader.files:
            for read in batch:
                try:
                    results.append(entries := self._reader.entries(read.extracts, read.bytes_max))
                    size += sum([len(message.payload) for _, message in entries])
                except Exception as error:
                    results.append(error)
                if size >= _BATCH_BYTES_MAX:
                    break
        return results

    def _finish(self, batch: list[Read], results: Sequence[Any]) -> None:
        self._waiting.extendleft(reversed(batch[len(results) :]))
        for read, result in zip(batch, results, strict=False):
            try:
                if not self._stopped:
                    (read.failed if isinstance(result, Exception) else read.done)(result)
            except Exception:
                _log.failure("A callback failed after a read")
        self._workers.core.execute(self._send)
