"""One handler's consumer: a thread that reads entries, renews their leases, acknowledges them and trims the streams.

An entry is leased to the consumer that has it pending, for as long as that consumer keeps resetting its idle time. So a
slow handler keeps its event, and the events of a dead worker pass to another after one lease.

Redis measures idle time by its wall clock. After a step forward, nothing is claimed until the live workers have renewed
their leases. After a step back, leases that are dated in the future start again.
"""

import collections
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import redis
from zope.interface import implementer

from qmesh.events.backends.redis.streams import Stream, is_nearly_full, release_due
from qmesh.events.envelopes import EventDelivery
from qmesh.events.interfaces import IBackendConsumer
from qmesh.events.threads import start_thread
from qmesh.logs import get_logger

log = get_logger("qmesh.events")

Receipt: TypeAlias = tuple[str, bytes]  # A stream's key and an entry's id.

PREFETCH_MAX = 4096  # Only a handler that gets through this many in `PREFETCH_SECONDS` holds as many.
PREFETCH_SECONDS = 0.25
BUSY_WAIT_MS = 20  # Acknowledgements wait for the read to return.
IDLE_WAIT_MS = 200
RECONNECT_SECONDS = 0.5
CLOCK_STEP_SECONDS = 1.0
GIVEN_BACK_MS = 10**12  # Only a lease that `close` dated 1970 is so old.


@implementer(IBackendConsumer)
class RedisConsumer:
    def __init__(
        self, server: Any, group: str, streams: Iterable[Stream], concurrency: int, *, lease: float, keep: float
    ) -> None:
        self._server = server
        self._group = group
        self._consumer = uuid.uuid4().hex
        self._streams = {stream.key: stream for stream in streams}
        self._concurrency = concurrency
        self._lease_ms = int(lease * 1000)
        self._keep_ms = int(keep * 1000)
        self._held: set[Receipt] = set()  # Only our own thread uses this. Others append to `_finished`.
        self._finished: collections.deque[Receipt] = collections.deque()
        self._unacknowledged: list[Receipt] = []
        self._throughput = _Throughput()
        self._wake_at = 0
        self._wake = threading.Event()
        self._closed = threading.Event()
        self._paused = False
        self._thread: threading.Thread | None = None
        self._renewing = Interval(lease / 3)
        self._claiming = Interval(min(lease / 3, 1.0))
        self._clock_offset = self._read_clock_offset()
        self._claims_held_until = 0.0
        self._join()

    def start(self, deliver: Callable[[list[EventDelivery]], None]) -> None:
        self._thread = start_thread(f"consumer-{self._group}", self._run, deliver)

    def holds(self, delivery: EventDelivery) -> bool:
        return True

    def finish(self, delivery: EventDelivery) -> None:
        self._finished.append(delivery.receipt)
        if len(self._finished) >= self._wake_at and not self._wake.is_set():
            self._wake.set()

    def pause(self) -> None:
        self._paused = True

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if self._thread:
            self._thread.join()
        try:
            self._acknowledge()
            self._set_leases(lent_at_ms=1)  # In 1970, so they have expired.
        except redis.RedisError as error:
            log.warning("%s could not report to Redis, so its last events will run again: %s", self._group, error)

    def _join(self) -> None:
        for stream in self._streams.values():
            stream.join(self._server, self._group)

    def _run(self, deliver: Callable[[list[EventDelivery]], None]) -> None:
        is_failing = False
        while not self._closed.is_set():
            try:
                if is_failing:
                    self._join()  # Redis may have come back empty.
                if deliveries := self._turn():
                    deliver(deliveries)
                is_failing = False
            except redis.RedisError as error:
                if not is_failing:
                    log.warning("%s cannot read from Redis, and will keep trying: %s", self._group, error)
                is_failing = True
                self._closed.wait(RECONNECT_SECONDS)

    def _turn(self) -> list[EventDelivery]:
        self._wake.clear()
        self._acknowledge()
        if self._renewing.is_due():
            self._set_leases()
            self._tidy()
        window = self._window()
        room = window - len(self._held)
        if self._paused or room <= 0:
            self._wake_at = max(1, len(self._held) - max(window // 2, self._concurrency - 1))
            self._wake.wait(BUSY_WAIT_MS / 1000)
            return []
        if self._claiming.is_due() and (claimed := self._claim(room)):
            self._claiming.make_due()
            return claimed
        return self._read(room)

    def _window(self) -> int:
        """How many entries to hold: what the handler will get through shortly, so that other workers get the rest."""
        return max(self._concurrency, min(self._throughput.recent, PREFETCH_MAX))

    def _acknowledge(self) -> None:
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        self._throughput.count(len(finished))
        self._unacknowledged += finished
        self._send_acks(self._unacknowledged)
        self._held.difference_update(self._unacknowledged)
        self._unacknowledged.clear()

    def _send_acks(self, receipts: list[Receipt]) -> None:
        for key, ids in _by_stream(receipts).items():
            self._server.xack(key, self._group, *ids)

    def _read(self, room: int) -> list[EventDelivery]:
        return self._read_from(self._streams, max(1, room // len(self._streams)), may_wait=True)

    def _read_from(self, keys: Iterable[str], count: int, may_wait: bool) -> list[EventDelivery]:
        wait_ms = release_due(self._server, list(self._streams.values()), BUSY_WAIT_MS if self._held else IDLE_WAIT_MS)
        unread, block = dict.fromkeys(keys, ">"), max(wait_ms, 1) if may_wait else None
        reply = self._server.xreadgroup(self._group, self._consumer, unread, count=count, block=block)
        return [self._hold(key.decode(), *entry) for key, entries in reply for entry in entries]

    def _claim(self, room: int) -> list[EventDelivery]:
        """Take over entries whose lease has run out."""
        earlier_offset, self._clock_offset = self._clock_offset, self._read_clock_offset()
        if self._clock_offset - earlier_offset > CLOCK_STEP_SECONDS:
            self._claims_held_until = time.monotonic() + self._lease_ms / 1000
        if time.monotonic() < self._claims_held_until:
            return []
        for key in self._streams:
            expired = self._server.xpending_range(key, self._group, "-", "+", room, idle=self._lease_ms)
            if ids := [entry["message_id"] for entry in expired if (key, entry["message_id"]) not in self._held]:
                entries = self._server.xclaim(key, self._group, self._consumer, self._lease_ms, ids)
                lost = {entry["message_id"] for entry in expired if entry["time_since_delivered"] < GIVEN_BACK_MS}
                return [self._hold(key, entry_id, fields, entry_id in lost) for entry_id, fields in entries]
        return []

    def _hold(self, key: str, entry_id: bytes, fields: dict[bytes, bytes], is_suspect: bool = False) -> EventDelivery:
        receipt = key, entry_id
        self._held.add(receipt)
        failures = fields.get(b"failures", b"")
        count = int(failures[:9]) if failures.isdigit() else 0
        suspect_key = f"{self._group} {key} {entry_id.decode()}" if is_suspect else None
        return EventDelivery(self._streams[key].type, fields.get(b"event", b""), count, receipt, suspect_key)

    def _set_leases(self, lent_at_ms: int | None = None) -> None:
        for key, ids in _by_stream(self._held).items():
            self._server.xclaim(key, self._group, self._consumer, 0, ids, time=lent_at_ms, justid=True)

    def _server_seconds(self) -> float:
        seconds, microseconds = self._server.time()
        return float(seconds + microseconds / 1e6)

    def _read_clock_offset(self) -> float:
        return self._server_seconds() - time.monotonic()

    def _tidy(self) -> None:
        now_ms = int(self._server_seconds() * 1000)
        has_room = not is_nearly_full(self._server)
        for stream in self._streams.values():
            # Finished events stay a while for handlers that a deploy is about to add.
            keep_ms = self._keep_ms if stream.is_shared and has_room else 0
            stream.trim(self._server, now_ms - keep_ms)
            stream.redate_leases(self._server, self._group)
            stream.forget_idle_consumers(self._server, self._group, self._lease_ms)


class Interval:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = 0.0

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self._seconds
        return True

    def make_due(self) -> None:
        self._next = 0.0


class _Throughput:
    """How many events were finished in about the last `PREFETCH_SECONDS`."""

    def __init__(self) -> None:
        self._period = Interval(PREFETCH_SECONDS)
        self._previous = self._current = 0

    @property
    def recent(self) -> int:
        return max(self._previous, self._current)

    def count(self, finished: int) -> None:
        if self._period.is_due():
            self._previous, self._current = self._current, 0
        self._current += finished


def _by_stream(receipts: Iterable[Receipt]) -> dict[str, list[bytes]]:
    ids = collections.defaultdict(list)
    for key, entry_id in receipts:
        ids[key].append(entry_id)
    return ids
