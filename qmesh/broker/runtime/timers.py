"""Delayed and scheduled messages, which are stored until they are due.

A waiting message is an entry in the timers' stream, with its due time as its time and its destination before its
payload. Releasing it settles that entry and publishes the message in one atomic step, so it happens exactly once.
Only the soonest timers are in memory. For each extent of the stream, a bookmark holds the soonest of those that are
on disk only, so that the extent is read just before that one is due.
"""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import itemgetter
from typing import Any

import msgspec
from twisted.logger import Logger

from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.context import ENQUEUES_PER_TURN, READ_RETRY_MS, RETRY_MS, Context
from qmesh.broker.runtime.scheduler import DelayedCall
from qmesh.broker.store import Entry, Extent, FencedError, Row, Stream, Table, TableRow

_log = Logger()
_IN_MEMORY_MAX = 40_000
_LOAD_COUNT = 2048
_LOAD_AHEAD_MS = 1000
_RELEASE_COUNT_MAX = 512
_RELEASE_BYTES_MAX = 1 << 20
_CANCELLED_MAX = 1000
_LIST_COUNT = 16_384  # rows per job, so that consumers' reads get their turn

Timer = tuple[int, int, int]  # due time, offset, bytes: timers fire in this order
_BEFORE_ALL: Timer = (-(2**63), 0, 0)

TimerKey = tuple[int, int]
"""A timer's due time and offset."""
Destination = Sequence[Any]
"""Where a message goes when it is due, in values that MessagePack can hold."""


class DeletionRow(TableRow):
    position: int
    """Where the log stood when the place was deleted."""
    timers_end: int
    """The next offset in the timers' stream at that time."""


DELETIONS = Table("deleted virtual hosts", tuple[str, ...], DeletionRow)
"""Keyed by a virtual host, or by a virtual host and an exchange."""
CANCELLED = Table("cancelled timers", tuple[int], type(None))
"""The offsets of the latest that were cancelled, so that a trace can tell them from those that were released."""


class Timers:
    def __init__(self, context: Context, stream: Stream, release: Callable[[Destination, Message], None]) -> None:
        self._context = context
        self.stream = stream
        stream.merges_extents = False
        self._release = release
        self._soonest: list[Timer] = []  # a heap, which may repeat a timer or hold one that has fired
        self._bookmarks: dict[Extent, Timer] = dict.fromkeys(stream.extents, _BEFORE_ALL)
        self._loading: dict[Extent, Timer] = {}  # the one bookmark that is being followed, if any
        self._releasing = False
        self._call: DelayedCall | None = None

    def add(self, due_ms: int, destination: Destination, message: Message) -> None:
        """Sets the message's position to that of its waiting form."""
        label = msgspec.msgpack.encode(destination)
        envelope = msgspec.structs.replace(message, payload=len(label).to_bytes(4, "little") + label + message.payload)
        self._context.store.append([self.stream], envelope, due_ms)
        message.position = envelope.position
        self._remember((due_ms, self.stream.next_offset - 1, len(envelope.payload)))
        self._wake_at(due_ms)

    def cancel(self, offset: int) -> None:
        store = self._context.store
        with store.atomic():
            store.settle(self.stream, [offset])
            store.put(CANCELLED, (offset,), None)
            if len(rows := store.table(CANCELLED)) > _CANCELLED_MAX:
                store.delete(CANCELLED, next(iter(rows)))

    def was_cancelled(self, offset: int) -> bool:
        return (offset,) in self._context.store.table(CANCELLED)

    def note_deleted(self, *place: str) -> None:
        """Remember that the messages which now wait for a virtual host or exchange are not for a later namesake.

        Finding those messages would mean reading all, so each is checked when it is due.
        """
        store, first = self._context.store, self.stream.first_offset
        store.delete(DELETIONS, place)  # so that the rows stay in order of age
        rows = store.table(DELETIONS)
        for key in list(takewhile(lambda key: rows[key].timers_end <= first, rows)):
            store.delete(DELETIONS, key)
        if first < self.stream.next_offset:
            store.put(DELETIONS, place, DeletionRow(store.position, self.stream.next_offset))

    def was_deleted_since(self, position: int, *place: str) -> bool:
        row = self._context.store.table(DELETIONS).get(place)
        return row is not None and position < row.position

    def list_from(
        self, start: TimerKey, count: int, done: Callable[[list[Timer]], None], failed: Callable[[Exception], None]
    ) -> None:
        """Find the next timers in due order. The index is read only for extents that may have one that memory lacks."""
        heap = [timer for timer in self._soonest if timer >= start]
        heapq.heapify(heap)
        found: list[Timer] = []
        while heap and len(found) < count:
            due_ms, offset, length = heapq.heappop(heap)
            if self.stream.is_live(offset) and not (found and found[-1][1] == offset):
                found.append((due_ms, offset, length))
        bookmarks = sorted([*self._bookmarks.items(), *self._loading.items()], key=itemgetter(1))
        parts = (
            (extent, range(first, min(first + _LIST_COUNT, extent.end)))
            for extent, bookmark in bookmarks
            for first in range(extent.first, extent.end, _LIST_COUNT)
            if extent.live_count
            and extent.newest_ms >= start[0]
            and (len(found) < count or bookmark[:2] < found[-1][:2])
        )

        def step(timers: list[Timer]) -> None:
            found[:] = sorted({timer[1]: timer for timer in found + timers}.values())[:count]
            if (following := next(parts, None)) is None:
                done(found)
            else:
                extent, part = following
                self._context.store.scan(self.stream, extent, partial(_soonest, start, count), step, failed, part)

        step([])

    def work(self) -> None:
        now_ms = self._context.scheduler.now_ms()
        bookmark = min(self._bookmarks.values(), default=None)
        if bookmark is not None and not self._loading:
            if bookmark[0] - _LOAD_AHEAD_MS > now_ms:
                self._wake_at(bookmark[0] - _LOAD_AHEAD_MS)
            elif len(self._soonest) < _LOAD_COUNT or bookmark[:2] <= self._soonest[0][:2]:
                self._load(min(self._bookmarks, key=self._bookmarks.__getitem__))
        if self._soonest and not self._releasing:
            self._release_due(now_ms, min(each for each in (bookmark, *self._loading.values(), (2**63, 0, 0)) if each))

    def _wake_at(self, due_ms: int) -> None:
        self._call = self._context.scheduler.call_by(self._call, due_ms, self.work)

    def _remember(self, timer: Timer) -> None:
        heapq.heappush(self._soonest, timer)
        if len(self._soonest) > _IN_MEMORY_MAX:
            self._soonest.sort()
            for later in reversed(self._soonest[_IN_MEMORY_MAX // 2 :]):
                if (extent := self.stream.extent_at(later[1])) is not None:
                    self._bookmark(extent, later)
            del self._soonest[_IN_MEMORY_MAX // 2 :]

    def _bookmark(self, extent: Extent, timer: Timer) -> None:
        self._bookmarks[extent] = min(timer, self._bookmarks.get(extent, timer))

    def _load(self, extent: Extent) -> None:
        start = self._loading[extent] = self._bookmarks.pop(extent)

        def loaded(timers: list[Timer]) -> None:
            if len(timers) > _LOAD_COUNT:
                self._bookmark(extent, timers.pop())
            for timer in timers:
                self._remember(timer)
            go_on()

        def failed(error: Exception) -> None:
            self._bookmark(extent, start)
            self._report(error, go_on)

        def go_on() -> None:
            self._loading.clear()
            self.work()

        self._context.store.scan(self.stream, extent, partial(_soonest, start[:2], _LOAD_COUNT + 1), loaded, failed)

    def _release_due(self, now_ms: int, before: Timer) -> None:
        """Release what is due and comes before anything that is still on disk."""
        due: list[Timer] = []
        size = 0
        if self._soonest[0][0] <= now_ms and not self._context.can_move(self._soonest[0][2]):
            self._wake_at(now_ms + RETRY_MS)
            return
        while self._soonest and len(due) < _RELEASE_COUNT_MAX and size < _RELEASE_BYTES_MAX:
            timer = self._soonest[0]
            if timer[0] > now_ms:
                self._wake_at(timer[0])
            if timer[0] > now_ms or timer[:2] >= before[:2] or (due and timer[2] > _RELEASE_BYTES_MAX):
                break
            due.append(heapq.heappop(self._soonest))
            size += timer[2]
        if not due:
            return

        def loaded(entries: list[Entry]) -> None:
            envelopes = dict(entries)
            now_ms = self._context.scheduler.now_ms()
            enqueued_max = self._context.traffic.enqueued + ENQUEUES_PER_TURN
            may_go_on = True  # until the disk has no room for one, or other work is due a turn
            for timer in due:
                if not self.stream.is_live(timer[1]):
                    continue
                may_go_on &= timer[2] < self._context.store.room_bytes and self._context.traffic.enqueued < enqueued_max
                if may_go_on and timer[0] <= now_ms and timer[1] in envelopes:
                    self._fire(timer[1], envelopes[timer[1]])
                else:  # also if the clock stepped back, or the read stopped short of damage
                    self._remember(timer)
            go_on()

        def failed(error: Exception) -> None:
            for timer in due:
                self._remember(timer)
            self._report(error, go_on)

        def go_on() -> None:
            self._releasing = False
            self.work()

        self._releasing = True
        offsets = sorted({timer[1] for timer in due if self.stream.is_live(timer[1])})
        self._context.store.read(self.stream, offsets, 2**63, loaded, failed)

    def _fire(self, offset: int, envelope: Message) -> None:
        with self._context.store.atomic(), _log.failuresHandled("Kept a delayed message until the next start"):
            self._release(*unwrap(envelope))
            self._context.store.settle(self.stream, [offset], [(offset, envelope)])

    def _report(self, error: Exception, retry: Callable[[], None]) -> None:
        if not isinstance(error, FencedError):
            _log.critical("Delayed messages have stopped: {error}", error=error)
        self._context.scheduler.call_later(READ_RETRY_MS, retry)


def _soonest(start: TimerKey, count: int, rows: list[Row]) -> list[Timer]:
    timers = ((due_ms, offset, length) for offset, _, _, length, due_ms, _, _ in rows)
    return heapq.nsmallest(count, (timer for timer in timers if timer >= start))


def unwrap(envelope: Message) -> tuple[Destination, Message]:
    end = 4 + int.from_bytes(envelope.payload[:4], "little")
    return msgspec.msgpack.decode(envelope.payload[4:end]), msgspec.structs.replace(
        envelope, payload=envelope.payload[end:]
    )
