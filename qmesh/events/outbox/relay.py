"""Moves committed rows from an outbox's table to the back end, whichever library reaches the database.

Relays take turns, so that none sends a key's later event while another still holds an earlier one. On a database
server, each locks the oldest rows and waits for any that are locked. SQLite can lock only the whole database, which
would stop the application's writes while the back end is slow, so there the relays lock a file beside it.

A relay remembers no position, because a row can be committed after one with a higher id.
"""

import abc
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Final

from filelock import FileLock

from qmesh.events.envelopes import Envelope
from qmesh.events.errors import BackendError
from qmesh.events.outbox.rows import Row
from qmesh.events.threads import start_thread
from qmesh.logs import get_logger
from qmesh.net import ChannelFuture
from qmesh.net.fork import abandon_in_child

log = get_logger("qmesh.events")

BATCH_ROWS: Final = 200
BATCH_SECONDS: Final = 5.0
POLL_SECONDS: Final = 0.25
RETRY_SECONDS: Final = 1.0
LIMIT_IDLE_TRANSACTION: Final = "SET LOCAL idle_in_transaction_session_timeout = '60s'"
"""Has PostgreSQL free the locks of a relay whose machine has vanished, which TCP would take hours to notice."""

Store = Callable[[Envelope, float], ChannelFuture[None]]


class Batch:
    """Sends rows so that none overtakes an earlier one of its key, and notes which are stored."""

    def __init__(self, store: Store, stopping: threading.Event | None) -> None:
        self._store = store
        self._stopping = stopping
        self.stored: list[int] = []
        self.error: BaseException | None = None

    def send(self, rows: Sequence[Row]) -> list[int]:
        """Return the ids of the rows to delete. A row that fails holds back its own key, and no other."""
        deadline = time.monotonic() + BATCH_SECONDS
        # A send that came after the bus was closed would connect it again.
        while rows and time.monotonic() < deadline and not (self._stopping and self._stopping.is_set()):
            firsts, rest = _first_of_each_key(rows)
            failed_keys = self._send_together(firsts)
            rows = [row for row in rest if row.key not in failed_keys]
        return self.stored

    def _send_together(self, rows: Sequence[Row]) -> set[str | None]:
        failed_keys = set()
        for row, sent in [(row, self._store(row.envelope, row.delay)) for row in rows]:
            if error := sent.exception():
                self.error = error
                failed_keys.add(row.key)
            else:
                self.stored.append(row.id)
        return failed_keys


def _first_of_each_key(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    firsts, rest, keys = list[Row](), list[Row](), set[str | None]()
    for row in rows:
        (rest if row.key is not None and row.key in keys else firsts).append(row)
        keys.add(row.key)
    return firsts, rest


class Relay(abc.ABC):
    """Runs in the background while its bus is started. A subclass reads and deletes the rows."""

    def __init__(self, bus: str, store: Store) -> None:
        self.bus = bus
        self._store = store
        self.abandon()
        abandon_in_child(self)

    def abandon(self) -> None:
        self._turn = threading.Lock()
        self._woken = threading.Event()
        self._running: tuple[threading.Thread, threading.Event] | None = None

    @abc.abstractmethod
    def _move(self, batch: Batch) -> None:
        """Wait for other relays, give the oldest rows to `batch.send`, and delete those that it returns."""

    def _disconnect(self) -> None:  # noqa: B027
        """Called on the relay's own thread, after an error and before it ends."""

    def close(self) -> None:  # noqa: B027
        """Release what relaying has opened. The next batch opens it again."""

    def _lock_beside(self, sqlite_path: str) -> AbstractContextManager[object]:
        """A database in memory has no path, and no relay in another process."""
        return FileLock(f"{sqlite_path}-outbox-{self.bus}.lock") if sqlite_path else contextlib.nullcontext()

    def relay_batch(self, stopping: threading.Event | None = None) -> bool:
        """Move some events, and return whether there were any. Raises if there were, and none could be stored."""
        batch = Batch(self._store, stopping)
        with self._turn:
            self._move(batch)
        if batch.error and not batch.stored:
            raise BackendError(f"events stay in the outbox: {batch.error}") from batch.error
        return bool(batch.stored)

    def wake(self, *_: object) -> None:
        """Have a running relay look now, since this process has committed an event."""
        self._woken.set()

    def start(self) -> None:
        if self._running is None:
            stopping = threading.Event()
            self._running = start_thread("outbox", self._run, stopping), stopping

    def stop(self, grace: float) -> None:
        if self._running is not None:
            (thread, stopping), self._running = self._running, None
            stopping.set()
            self.wake()
            thread.join(grace)

    def _run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            self._woken.clear()
            try:
                if not self.relay_batch(stopping) and not stopping.is_set():
                    self._woken.wait(POLL_SECONDS)
            except Exception as error:  # The database's errors depend on its driver.
                log.warning("Cannot relay the outbox of bus %s, and will keep trying: %s", self.bus, error)
                self._disconnect()
                stopping.wait(RETRY_SECONDS)
        self._disconnect()
        self.close()
