"""What becomes of the messages that a queue gives up on."""

from __future__ import annotations

from collections import deque
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from twisted.logger import Logger

from qmesh.broker.codecs import Amendment
from qmesh.broker.context import READ_RETRY_MS, RETRY_MS, Context
from qmesh.broker.errors import UnconvertibleError
from qmesh.broker.message import Message
from qmesh.broker.queues.backlog import Delivery
from qmesh.broker.store import Entry

if TYPE_CHECKING:
    from qmesh.broker.queues.queue import Queue

_log = Logger()
_BURST_MAX = 512  # then other work gets a turn


class DeadLetters:
    """Each message leaves its queue and enters the next in one atomic step. Until then it stays in flight."""

    def __init__(self, context: Context, queue: Queue) -> None:
        self._context = context
        self._queue = queue
        self._waiting: deque[tuple[Delivery, str]] = deque()
        self._unwanted: list[tuple[Delivery, str]] = []
        self._stranded_count = 0  # in flight until the next start, since they can't be dead-lettered
        self._busy = False

    @property
    def can_take(self) -> bool:
        """False while more would only pile up in memory. The queue is woken when that ends."""
        return not self._waiting and len(self._unwanted) + self._stranded_count < self._context.settings.unsettled_max

    def dead_letter(self, deliveries: list[Delivery], reason: str) -> None:
        if self._queue.arguments.dead_letter_exchange is None:
            self._queue.settle(deliveries)
        else:
            self._waiting.extend((each.backlog.reissue(each), reason) for each in deliveries if each.is_in_flight)
            self._work()

    def forward(self, message: Message, reason: str) -> bool:
        """Publish a message to the dead-letter exchange. False if no queue took it."""
        queue, codecs = self._queue, self._context.codecs
        exchange, new_key = queue.arguments.dead_letter_exchange, queue.arguments.dead_letter_routing_key
        if exchange is None:
            return False
        neutral = codecs.salvage(message)
        keys = [neutral.routing_key, *neutral.extra_keys]
        death: dict[str, Any] = {
            "count": 1,
            "reason": reason,
            "queue": queue.name,
            "time": datetime.fromtimestamp(self._context.scheduler.now_ms() // 1000, UTC),
            "exchange": neutral.exchange,
            "routing-keys": keys,
        }
        if neutral.ttl_ms is not None:
            death["original-expiration"] = str(neutral.ttl_ms)
        deaths = _record(death, neutral.headers.get("x-death"))
        headers: dict[str, Any] = {"x-death": deaths}
        if "x-death" not in neutral.headers:
            headers |= {f"x-first-death-{name}": death[name] for name in ("reason", "queue", "exchange")}
        dead = codecs.amend(
            message, Amendment(headers=headers, exchange=exchange, routing_key=new_key, clears_ttl=True)
        )
        # A cycle that no consumer takes part in would never end.
        cycle = [each.get("queue") for each in takewhile(lambda each: each.get("reason") != "rejected", deaths)]
        return queue.virtual_host.forward(exchange, keys if new_key is None else [new_key], dead, cycle)

    def _work(self) -> None:
        if self._busy:
            return
        self._busy = True
        context = self._context
        for _ in range(_BURST_MAX):
            if not self._waiting or self._queue.deleted:
                self._busy = False
                return
            delivery, reason = self._waiting[0]
            if context.store.congested:
                context.store.when_synced(self._go_on)
                return
            if not context.store.can_copy:
                context.scheduler.call_later(RETRY_MS, self._go_on)
                return
            if not delivery.message.payload:
                stream, offsets = delivery.backlog.stream, self._next_offsets()
                context.store.read(stream, offsets, context.cache.read_bytes, self._loaded, self._read_failed)
                return
            self._waiting.popleft()
            self._move(delivery, delivery.message, reason)
        context.loop.execute(self._go_on)

    def _next_offsets(self) -> list[int]:
        """Of as many of the first waiting messages as one read can fetch."""
        first = self._waiting[0][0]
        offsets = [first.offset]
        for delivery, _ in islice(self._waiting, 1, _BURST_MAX):
            if delivery.backlog is not first.backlog or delivery.offset < offsets[-1]:
                break
            offsets.append(delivery.offset)
        return offsets

    def _go_on(self) -> None:
        self._busy = False
        self._work()
        self._queue.wake()

    def _loaded(self, entries: list[Entry]) -> None:
        for offset, message in entries:
            if not self._queue.deleted and self._waiting[0][0].offset == offset:
                delivery, reason = self._waiting.popleft()
                self._move(delivery, message, reason)
        self._go_on()

    def _read_failed(self, error: Exception) -> None:
        self._queue.read_failed(error, self._go_on)

    def _move(self, delivery: Delivery, message: Message, reason: str) -> None:
        with self._context.store.atomic():
            try:
                done = self.forward(message, reason) or self._queue.arguments.dead_letter_strategy != "at-least-once"
            except UnconvertibleError as error:
                self._queue.warn("Kept a message that {queue} can't dead-letter: {reason!r}", error)
                self._stranded_count += 1
                return
            except Exception:
                _log.failure("Kept a message that {queue} failed to dead-letter", queue=self._queue)
                self._stranded_count += 1
                return
            if done:
                self._queue.settle([delivery])
                return
        if not self._unwanted:
            self._context.scheduler.call_later(READ_RETRY_MS, self._offer_again)
        self._unwanted.append((delivery, reason))

    def _offer_again(self) -> None:
        self._waiting.extend(self._unwanted)
        self._unwanted = []
        self._work()
        self._queue.wake()


def _record(death: dict[str, Any], history: object) -> list[dict[str, Any]]:
    """One entry for each queue and reason, the latest first. The history came from a client, and may be anything."""
    others = []
    for earlier in history if isinstance(history, list) else []:
        if not isinstance(earlier, dict):
            continue
        if (earlier.get("queue"), earlier.get("reason")) == (death["queue"], death["reason"]):
            count = earlier.get("count")
            death = earlier | {"count": min(count + 1, 2**63 - 1) if isinstance(count, int) else 2}
        else:
            others.append(earlier)
    return [death, *others]
