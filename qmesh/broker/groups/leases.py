"""The messages of one partition that a group has popped and not acknowledged.

They are stored in pages of neighbouring offsets, and a page stays encoded in memory too until it is changed. So a
message takes a few bytes rather than a few objects, in memory and in each checkpoint. A full page is also
compressed: the leases of one pop differ in little but their offsets.
"""

import heapq
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Final

import msgspec

from qmesh.broker.runtime.context import Context
from qmesh.broker.store import Store, Table

LEASE_PAGES: Final = Table("pop leases", tuple[int, str, int], bytes)
"""By stream id, group, and an offset that is at most the page's first."""
NEVER: Final = 2**63 - 1
PAGE_COUNT_MAX: Final = 64
QueueKey = tuple[int, str]
"""A partition's stream id, and a group."""

_DELETES_AT_ONCE: Final = 8
_DELETES_PER_TURN: Final = 1024


class Lease(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One unacknowledged message. The order of the fields is part of the store's format."""

    visible_at_ms: int
    """`NEVER` while it waits behind an earlier message of its message group."""
    token: int
    """The secret part of its receipt handle, or 0 if no consumer has it."""
    deliveries: int
    message_group: int = 0
    """A hash of its message group, or 0 if it was not popped in order."""
    follower: int = 0
    """The offset of the next message of that group, or 0 if none has been read."""


_Page = dict[int, Lease]
_decode_plain = msgspec.msgpack.Decoder(_Page).decode
_MAP_MARKER_MIN: Final = 0x80  # The first byte of a zlib stream is lower than that of any MessagePack map.


def _encode(page: _Page) -> bytes:
    plain = msgspec.msgpack.encode(page)
    return zlib.compress(plain, 1) if len(page) == PAGE_COUNT_MAX else plain


def _decode(stored: bytes) -> _Page:
    return _decode_plain(stored if stored[0] >= _MAP_MARKER_MIN else zlib.decompress(stored))


class Leases:
    """By offset. Changes reach the store at the next `save`."""

    def __init__(self, store: Store, stream_id: int, group: str, starts: Iterable[int] = ()) -> None:
        self._store = store
        self._stored = store.table(LEASE_PAGES)
        self._key = stream_id, group
        self._starts = sorted(starts)
        self._changed: dict[int, _Page] = {}
        self._due_ms: dict[int, int] = {}  # for each page, a time before which none of its leases ends
        self._soonest: list[tuple[int, int]] = []  # a heap of those times and pages, with outdated entries
        self._count = 0
        for start in self._starts:
            page = self._page(start)
            self._count += len(page)
            self._review(start, page)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[int, Lease]]:
        return (each for start in self._starts for each in self._page(start).items())

    @property
    def first(self) -> int:
        """The lowest offset, or `NEVER`."""
        return next(iter(self._page(self._starts[0]))) if self._starts else NEVER

    def get(self, offset: int) -> Lease | None:
        """Store a change to the result with `put`."""
        at = bisect_right(self._starts, offset)
        return self._page(self._starts[at - 1]).get(offset) if at else None

    def append(self, offset: int, lease: Lease) -> None:
        """Add an offset that is above all others."""
        if not self._starts or len(self._page(self._starts[-1])) >= PAGE_COUNT_MAX:
            self._starts.append(offset)
            self._changed[offset] = {}
        self._count += 1
        self.put(offset, lease)

    def put(self, offset: int, lease: Lease) -> None:
        start = self._starts[bisect_right(self._starts, offset) - 1]
        self._edit(start)[offset] = lease
        if lease.visible_at_ms < self._due_ms.get(start, NEVER):
            self._set_due(start, lease.visible_at_ms)

    def remove(self, offset: int) -> Lease:
        at = bisect_right(self._starts, offset) - 1
        page = self._edit(self._starts[at])
        self._count -= 1
        if len(page) == 1:
            self._due_ms.pop(self._starts.pop(at), None)
        return page.pop(offset)

    def clear(self) -> list[int]:
        """Returns the starts of the pages that may be stored, which are for the caller to delete."""
        starts = [*self._starts, *self._changed]
        self._starts, self._changed, self._due_ms, self._soonest, self._count = [], {}, {}, [], 0
        return starts

    @property
    def due_ms(self) -> int:
        """A time before which no lease ends, or `NEVER`."""
        soonest = self._soonest
        while soonest and self._due_ms.get(soonest[0][1]) != soonest[0][0]:
            heapq.heappop(soonest)
        return soonest[0][0] if soonest else NEVER

    def ended(self, now_ms: int, count_max: int) -> list[int]:
        """The offsets of some leases that have ended, in order."""
        offsets: list[int] = []
        seen: dict[int, _Page] = {}
        while len(offsets) < count_max and self.due_ms <= now_ms:
            start = heapq.heappop(self._soonest)[1]
            del self._due_ms[start]
            page = seen[start] = self._page(start)
            offsets += [offset for offset, lease in page.items() if lease.visible_at_ms <= now_ms]
        for start, page in seen.items():
            self._review(start, page)
        return sorted(offsets[:count_max])

    def save(self) -> None:
        """Call it inside an atomic group."""
        for start, page in list(self._changed.items()):
            if 0 < len(page) <= PAGE_COUNT_MAX // 4:
                at = bisect_right(self._starts, start)
                self._join(at)
                self._join(at - 1)
        for start, page in self._changed.items():
            if page:
                self._store.put(LEASE_PAGES, (*self._key, start), _encode(page))
                self._review(start, page)
            else:
                self._store.delete(LEASE_PAGES, (*self._key, start))
        self._changed = {}

    def _join(self, at: int) -> None:
        """Move a page into the one before if both fit, so that a few slow messages don't keep a page each."""
        if 0 < at < len(self._starts):
            before, start = self._starts[at - 1 : at + 1]
            if len(self._page(before)) + len(self._page(start)) <= PAGE_COUNT_MAX // 2:
                self._edit(before).update(self._edit(start))
                self._changed[start].clear()
                self._due_ms.pop(self._starts.pop(at), None)

    def _page(self, start: int) -> _Page:
        page = self._changed.get(start)
        return _decode(self._stored[*self._key, start]) if page is None else page

    def _edit(self, start: int) -> _Page:
        page = self._changed[start] = self._page(start)
        return page

    def _review(self, start: int, page: _Page) -> None:
        if (due_ms := min([lease.visible_at_ms for lease in page.values()])) != self._due_ms.get(start):
            self._set_due(start, due_ms)

    def _set_due(self, start: int, due_ms: int) -> None:
        self._due_ms[start] = due_ms
        heapq.heappush(self._soonest, (due_ms, start))
        if len(self._soonest) > 2 * len(self._due_ms) + 16:
            self._soonest = sorted([(due_ms, start) for start, due_ms in self._due_ms.items()])


class StalePages:
    """Deletes the pages of forgotten leases. Many take several turns, during which their queue must store no others."""

    def __init__(self, context: Context, on_deleted: Callable[[QueueKey], object]) -> None:
        self._store = context.store
        self._loop = context.loop
        self._scheduler = context.scheduler
        self._on_deleted = on_deleted
        self._starts: dict[QueueKey, list[int]] = {}
        self._is_stopped = False

    def __contains__(self, key: QueueKey) -> bool:
        return key in self._starts

    def delete(self, key: QueueKey, starts: list[int]) -> None:
        if len(starts) > _DELETES_AT_ONCE:
            return self.delete_later(key, starts)
        for start in starts:
            self._store.delete(LEASE_PAGES, (*key, start))

    def delete_later(self, key: QueueKey, starts: list[int]) -> None:
        if not self._starts:
            self._loop.execute(self._delete_some)
        self._starts[key] = starts

    def stop(self) -> None:
        """The next start finds the rest."""
        self._is_stopped = True

    def _delete_some(self) -> None:
        if self._is_stopped:
            return
        key, starts = next(iter(self._starts.items()))
        for _ in range(min(len(starts), _DELETES_PER_TURN)):
            self._store.delete(LEASE_PAGES, (*key, starts.pop()))
        if not starts:
            del self._starts[key]
            self._loop.execute(self._on_deleted, key)
        if self._starts:
            self._scheduler.call_later(0, self._delete_some)
