"""Keeps a push consumer's messages invisible while it lives, since it doesn't say how long it needs."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Final, NamedTuple

from qmesh.broker import BrokerError
from qmesh.broker.groups.receipts import ReceiptHandle
from qmesh.broker.runtime.scheduler import DelayedCall
from qmesh.broker.session.session import Session
from qmesh.net.memory import MemoryAccount, MemoryCharge, MemoryUse

INVISIBLE_MS: Final = 60_000
RENEWED_MS_MAX: Final = 3 * 3_600_000
RELEASE_MS: Final = 1000
"""How long the messages of a consumer that has gone stay invisible, so that its last acknowledgements still count."""
COUNT_MAX: Final = 16_384

_RENEW_AFTER_MS: Final = INVISIBLE_MS // 2
_COUNT_WHEN_SHORT: Final = 1024
_STEP_COUNT: Final = 512
_ENTRY_BYTES: Final = 400


class Held(NamedTuple):
    group: str
    topic: str
    handle: ReceiptHandle


class Renewals:
    def __init__(self, session: Session, memory: MemoryAccount) -> None:
        self._pops = session.topics.pops
        self._scheduler = session.broker.scheduler
        self._memory = memory
        self._charge = MemoryCharge(memory, MemoryUse.HELD)
        self._held: OrderedDict[Held, tuple[int, int, int]] = OrderedDict()  # next renewal, last one, and attempt
        self._call: DelayedCall | None = None

    @property
    def is_full(self) -> bool:
        return len(self._held) >= (_COUNT_WHEN_SHORT if self._memory.is_short else COUNT_MAX)

    def add(self, attempts: Mapping[Held, int]) -> None:
        now_ms = self._scheduler.monotonic_ms()
        for held, attempt in attempts.items():
            self._held[held] = now_ms + _RENEW_AFTER_MS, now_ms + RENEWED_MS_MAX, attempt
        self._charge.set(len(self._held) * _ENTRY_BYTES)
        if self._call is None:
            self._call = self._scheduler.call_later(_RENEW_AFTER_MS, self._renew)

    def discard(self, held: Held) -> int:
        """Returns the message's delivery attempt, or 0 if it wasn't being renewed."""
        return self._held.pop(held, (0, 0, 0))[2]

    def release(self, messages: list[Held], invisible_ms: int = 0) -> None:
        """Let other consumers have messages, a slice at a time."""
        for held in messages[-_STEP_COUNT:]:
            self.discard(held)
            self._hide(held, invisible_ms)
        if rest := messages[:-_STEP_COUNT]:
            self._scheduler.call_later(0, lambda: self.release(rest, invisible_ms))

    def release_all(self) -> None:
        messages = list(self._held)
        self._held.clear()
        self._charge.set(0)
        if self._call is not None:
            self._call.cancel()
            self._call = None
        self.release(messages, RELEASE_MS)

    def _renew(self) -> None:
        self._call, now_ms = None, self._scheduler.monotonic_ms()
        for _ in range(min(len(self._held), _STEP_COUNT)):
            held, (due_ms, last_ms, attempt) = next(iter(self._held.items()))
            if due_ms > now_ms:
                break
            del self._held[held]
            if now_ms < last_ms and self._hide(held, INVISIBLE_MS):
                self._held[held] = now_ms + _RENEW_AFTER_MS, last_ms, attempt
        self._charge.set(len(self._held) * _ENTRY_BYTES)
        if self._held:
            self._call = self._scheduler.call_later(next(iter(self._held.values()))[0] - now_ms, self._renew)

    def _hide(self, held: Held, invisible_ms: int) -> bool:
        """Whether the handle was still valid."""
        try:
            saved = self._pops.change_invisibility(*held, invisible_ms, keep_handle=True)
        except BrokerError:
            return False
        saved.addErrback(lambda _: None)  # The store reports its own failure.
        return True
