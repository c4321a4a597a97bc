"""Hands an ordered handler one event of each key at a time.

The back end delivers a key's events to one worker, in the order of their publishing. Here they wait in a line for each
key. A failed event stays at the head of its line until its retry is due, so it holds up its own key and no other.
"""

import collections
import threading
import time
from collections.abc import Callable
from typing import ClassVar

from zope.interface import implementer

from qmesh.events import codec
from qmesh.events.envelopes import EventDelivery
from qmesh.events.interfaces import IBackendConsumer, IOrderedConsumer
from qmesh.events.threads import start_thread

CHECK_SECONDS = 0.25
"""How often a waiting event is checked for having passed to another worker, or for being free to start."""


@implementer(IBackendConsumer)
class KeyOrder:
    """Stands between a runner and the back end's consumer."""

    running: ClassVar[set["KeyOrder"]] = set()
    """All in this process, for the test kit, whose clock and `reset` must reach their retries."""

    def __init__(self, consumer: IOrderedConsumer) -> None:
        self.consumer = consumer
        self._changed = threading.Condition(threading.Lock())
        self._lines: dict[str, collections.deque[EventDelivery]] = {}
        self._due_at: dict[EventDelivery, float] = {}
        self._dropped: set[EventDelivery] = set()
        self._is_paused = False

    def start(self, deliver: Callable[[list[EventDelivery]], None]) -> None:
        self._deliver = deliver
        self.running.add(self)
        start_thread("retries", self._release_due)
        self.consumer.start(self._line_up)

    def holds(self, delivery: EventDelivery) -> bool:
        """If this is true, the runner must start the handler, and later call `finish` or `retry`."""
        if self.consumer.begin(delivery):
            if delivery not in self._dropped:
                return True
            self._dropped.remove(delivery)
            self.finish(delivery)
        elif self.consumer.holds(delivery):
            self._deliver_later(delivery, CHECK_SECONDS)
        else:
            self._dropped.discard(delivery)
            self._advance(delivery)
        return False

    def finish(self, delivery: EventDelivery) -> None:
        self.consumer.finish(delivery)
        self._advance(delivery)

    def retry(self, delivery: EventDelivery, delay: float) -> None:
        delivery.failures += 1
        self.consumer.suspend(delivery)
        self._deliver_later(delivery, delay)

    def pause(self) -> None:
        self.consumer.pause()
        with self._changed:
            self._is_paused = True
            self._changed.notify()

    def close(self) -> None:
        self.running.discard(self)
        self.consumer.close()

    def waiting_retries(self) -> list[EventDelivery]:
        """Those that are not due yet, the soonest first."""
        with self._changed:
            now = time.monotonic()
            waiting = [each for each, at in self._due_at.items() if each.failures and at > now]
            return sorted(set(waiting) - self._dropped, key=self._due_at.__getitem__)

    def shorten_waits(self, seconds: float) -> None:
        with self._changed:
            self._due_at = {each: at - seconds for each, at in self._due_at.items()}
            self._changed.notify()

    def drop_waiting(self) -> None:
        """Have the events that wait for a retry, and those in line behind them, finished without being handled."""
        with self._changed:
            behind = [each for head in self._due_at if head.key is not None for each in self._lines[head.key]]
            self._dropped.update(self._due_at, behind)
            self._due_at = dict.fromkeys(self._due_at, time.monotonic())
            self._changed.notify()

    def _line_up(self, deliveries: list[EventDelivery]) -> None:
        heads = []
        with self._changed:
            for delivery in deliveries:
                key = delivery.key = codec.key_of(delivery.body)
                if key in self._lines:
                    self._lines[key].append(delivery)
                    continue
                if key is not None:
                    self._lines[key] = collections.deque()
                heads.append(delivery)
        if heads:
            self._deliver(heads)

    def _advance(self, head: EventDelivery) -> None:
        if head.key is None:
            return
        with self._changed:
            if not (line := self._lines[head.key]):
                del self._lines[head.key]
                return
            following = line.popleft()
        self._deliver([following])

    def _deliver_later(self, delivery: EventDelivery, delay: float) -> None:
        with self._changed:
            self._due_at[delivery] = time.monotonic() + delay
            if delay < CHECK_SECONDS or len(self._due_at) == 1:
                self._changed.notify()

    def _release_due(self) -> None:
        while due := self._wait_for_due():
            self._deliver(due)

    def _wait_for_due(self) -> list[EventDelivery]:
        with self._changed:
            while not self._is_paused:
                now = time.monotonic()
                if due := [each for each, at in self._due_at.items() if at <= now or not self.consumer.holds(each)]:
                    for delivery in due:
                        del self._due_at[delivery]
                    return due
                self._changed.wait(min(min(self._due_at.values()) - now, CHECK_SECONDS) if self._due_at else None)
            return []
