"""An ordered handler's consumer. One worker at a time holds the handler's lock, and merges its streams by entry id.

Events with a key get ids that rise across all of a bus's streams, so that order is the order of their publishing.
"""

import itertools
import math
import operator
import time
from collections.abc import Iterable
from typing import Any

import redis
from zope.interface import implementer

from qmesh.events.backends.redis import scripts
from qmesh.events.backends.redis.consumer import GIVEN_BACK_MS, Interval, Receipt, RedisConsumer, log
from qmesh.events.backends.redis.streams import Stream, position
from qmesh.events.envelopes import EventDelivery
from qmesh.events.interfaces import IOrderedConsumer

PREFETCH = 1024  # Events that wait behind a retry count too.
LOCK_POLL_SECONDS = 0.25

_TAKEN, _RENEWED = 1, 2


@implementer(IOrderedConsumer)
class OrderedRedisConsumer(RedisConsumer):
    def __init__(
        self, server: Any, group: str, streams: Iterable[Stream], lock_key: str, *, lease: float, keep: float
    ) -> None:
        super().__init__(server, group, streams, 1, lease=lease, keep=keep)
        self._lock_key = lock_key
        self._locking = Interval(min(lease / 3, LOCK_POLL_SECONDS))
        self._trusted_until = -math.inf
        self._must_recover = True
        self._current: dict[Receipt, EventDelivery] = {}
        self._running: set[EventDelivery] = set()
        self._ahead: dict[str, list[EventDelivery]] = {key: [] for key in self._streams}
        """Entries that were read, and wait for earlier ones that other streams may have."""

    def holds(self, delivery: EventDelivery) -> bool:
        return self._current.get(delivery.receipt) is delivery

    def begin(self, delivery: EventDelivery) -> bool:
        if may_start := self._has_lock() and self.holds(delivery):
            self._running.add(delivery)
        return may_start

    def suspend(self, delivery: EventDelivery) -> None:
        self._running.discard(delivery)

    def finish(self, delivery: EventDelivery) -> None:
        super().finish(delivery)
        self._current.pop(delivery.receipt, None)
        self._running.discard(delivery)

    def close(self) -> None:
        is_idle = not self._running  # Or else the lock is left to expire, which gives the handler time to end.
        super().close()
        try:
            if is_idle:
                self._server.eval(scripts.UNLOCK, 1, self._lock_key, self._consumer)
        except redis.RedisError as error:
            log.warning("%s could not unlock, so other workers must wait for its lease: %s", self._group, error)

    def _has_lock(self) -> bool:
        return time.monotonic() < self._trusted_until

    def _turn(self) -> list[EventDelivery]:
        try:
            if self._locking.is_due():
                self._lock()
            if self._must_recover and self._has_lock():
                self._recover()
            return super()._turn()
        except redis.RedisError:
            self._must_recover = True  # The lost reply may have had entries in it.
            self._locking.make_due()
            raise

    def _lock(self) -> None:
        asked_at = time.monotonic()
        outcome = self._server.eval(scripts.LOCK, 1, self._lock_key, self._consumer, self._lease_ms)
        if outcome != _RENEWED:  # Another worker has, or may have had, what we held.
            self._must_recover = True
            self._current.clear()
            self._held.clear()
            self._ahead = {key: [] for key in self._streams}
        self._trusted_until = asked_at + self._lease_ms / 1000 * 0.8 if outcome in (_TAKEN, _RENEWED) else -math.inf

    def _recover(self) -> None:
        """Take over all entries that were read and not finished, since they come before the unread ones."""
        self._acknowledge()
        for key, ahead in self._ahead.items():
            start = b"-"
            while pending := self._server.xpending_range(key, self._group, start, "+", PREFETCH):
                start = b"(" + pending[-1]["message_id"]
                idle_ms = {entry["message_id"]: entry["time_since_delivered"] for entry in pending}
                if ids := [entry_id for entry_id in idle_ms if (key, entry_id) not in self._held]:
                    entries = self._server.xclaim(key, self._group, self._consumer, 0, ids)
                    ahead += [self._hold(key, id, fields, idle_ms[id] < GIVEN_BACK_MS) for id, fields in entries]
                    ahead.sort(key=_position)
        self._must_recover = False

    def _window(self) -> int:
        return PREFETCH + sum(map(len, self._ahead.values())) if self._has_lock() else 0

    def _read(self, room: int) -> list[EventDelivery]:
        """Read the streams of which nothing is at hand, and give what no unread entry can precede."""
        count = max(1, room // len(self._streams))
        keys = [key for key, ahead in self._ahead.items() if not ahead]
        for delivery in self._read_from(keys, count, may_wait=len(keys) == len(self._streams)) if keys else ():
            self._ahead[delivery.receipt[0]].append(delivery)
        with_more = [ahead for key, ahead in self._ahead.items() if key not in keys or len(ahead) == count]
        limit = min((_position(ahead[-1]) for ahead in with_more), default=(math.inf, 0))
        ready = [each for ahead in self._ahead.values() for each in ahead if _position(each) <= limit]
        self._ahead = {key: [each for each in ahead if _position(each) > limit] for key, ahead in self._ahead.items()}
        return sorted(ready, key=_position)

    def _hold(self, key: str, entry_id: bytes, fields: dict[bytes, bytes], is_suspect: bool = False) -> EventDelivery:
        delivery = self._current[key, entry_id] = super()._hold(key, entry_id, fields, is_suspect)
        return delivery

    def _send_acks(self, receipts: list[Receipt]) -> None:
        """Acknowledge in order, so that an event never runs again without the later ones of its key."""
        pipeline = self._server.pipeline(transaction=False)
        for key, run in itertools.groupby(receipts, operator.itemgetter(0)):
            pipeline.xack(key, self._group, *(entry_id for _, entry_id in run))
        pipeline.execute()


def _position(delivery: EventDelivery) -> tuple[int, int]:
    return position(delivery.receipt[1])
