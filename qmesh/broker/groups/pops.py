"""POP: any member of a group takes any message, which is invisible to the others until it is acknowledged or due."""

from __future__ import annotations

from typing import Final

from twisted.internet.defer import Deferred

from qmesh.broker.errors import NotFoundError
from qmesh.broker.groups.client import GroupClient
from qmesh.broker.groups.members import Members
from qmesh.broker.groups.pop_queue import PopQueue, PopQueues
from qmesh.broker.groups.receipts import Popped, new_token
from qmesh.broker.groups.settings import GroupSettings
from qmesh.broker.runtime.scheduler import DelayedCall
from qmesh.broker.store import Entry
from qmesh.broker.topics.errors import BusyError
from qmesh.broker.topics.filters import Filter
from qmesh.broker.topics.topic import Topic
from qmesh.net import LARGE_BYTES

COUNT_MAX: Final = 1024
BYTES_MAX: Final = 1024 * 1024
"""A pop takes no further message once it has this much."""
WAIT_MS_MAX: Final = 60_000
CLIENT_POPS_MAX: Final = 10_000
CLIENT_UNSYNCED_BYTES_MAX: Final = 4 * 1024 * 1024
"""A client's pops wait while this much that it has popped in order waits for the disk."""
POPS_MAX: Final = 250_000
"""Of waiting pops. One counts once more for each eight queues, and for each KiB of its filter."""

_SCAN_COUNT: Final = 256
_LATE_READS_MAX: Final = 64  # that find nothing, after its time is up


class Pop:
    """One request. It takes from each of its queues in turn, and answers once it has something and they have no more.

    With a `count_max` of 0 it takes nothing, and only waits until one of them `is_ready`.
    """

    def __init__(
        self, pops: Pops, client: GroupClient, group: GroupSettings, topic: Topic, queues: list[PopQueue],
        wanted: Filter, count_max: int, invisible_ms: int, wait_ms: int, is_ordered: bool,
        by_message_group: bool = False, retries_max: int | None = None,
    ) -> None:  # fmt: skip
        self._pops = pops
        self._context = pops.queues.context
        self.client = client
        self.group = group.group_name
        self.topic = topic
        self.queues = queues
        self.filter = wanted
        self._invisible_ms = invisible_ms
        self._wait_ms = min(wait_ms, WAIT_MS_MAX)
        self.is_ordered = is_ordered
        self.by_message_group = by_message_group
        self.retries_max = group.retries_max_for(retries_max)
        self.count_left = min(count_max, COUNT_MAX)
        self.bytes_left = BYTES_MAX
        self.token = new_token()
        self.visible_at_ms = 0
        self.weight = 1 + len(queues) // 8 + len(wanted.expression) // 1024
        self.result: Deferred[list[Popped]] = Deferred(lambda _: self._cancel())
        self._popped: list[Popped] = []
        self._turn = self._empty_reads = self._late_reads = 0
        self._call: DelayedCall | None = None
        self._awaited: list[PopQueue] = []
        self._is_busy = self._has_ended = False
        self._membership = pops.membership(self)

    def advance(self) -> None:
        """Answer, read or wait, whichever is next."""
        self._stop_waiting()
        if self._is_busy or self._has_ended:
            return
        if self.topic.deleted:
            self.fail(NotFoundError(f"{self.topic} was deleted"))
        elif self._must_answer():
            self._answer()
        elif (queue := self._next_ready()) is not None:
            if not self.count_left:
                self._answer()
            elif self._popped or self._pops.has_room(self.client):
                self._is_busy = True
                queue.take(self)
            else:
                self._pops.queues.when_saved(self.advance, self.fail)
        elif not self._popped and (awaited := [each for each in self.queues if each.is_reading or not self.is_late]):
            self._awaited = awaited
            for each in awaited:
                each.wait(self)
            self._start_timer()
        else:
            self._answer()

    @property
    def is_late(self) -> bool:
        return self._wait_ms <= 0

    def _must_answer(self) -> bool:
        if self._popped and (not self.count_left or self.bytes_left <= 0 or self._empty_reads):
            return True
        has_given_up = self._late_reads > _LATE_READS_MAX
        return has_given_up or not self._may_take or any(each.is_closed for each in self.queues)

    @property
    def _may_take(self) -> bool:
        """An old filter would pass over the messages of a new one. And a lease that has ended could be taken twice."""
        if self._popped and self._context.scheduler.now_ms() >= self.visible_at_ms:
            return False
        return self.client.is_reading and self._pops.membership(self) == self._membership

    def _next_ready(self) -> PopQueue | None:
        queues = self.queues
        for _ in queues:
            self._turn += 1
            if (queue := queues[self._turn % len(queues)]).is_ready:
                return queue
        return None

    def _start_timer(self) -> None:
        if self._call is None and self._wait_ms > 0:
            self._call = self._context.scheduler.call_background(self._wait_ms, self._time_up)

    def _time_up(self) -> None:
        self._wait_ms = 0
        self.advance()

    def _stop_waiting(self) -> None:
        while self._awaited:
            del self._awaited.pop().waiters[self]

    # For the queue that it takes from

    @property
    def count_to_read(self) -> int:
        """More than it needs, once it is reading past messages that it can't have."""
        return max(self.count_left, _SCAN_COUNT) if self._empty_reads else self.count_left

    def admit(self, entries: list[Entry] | None) -> bool:
        self._is_busy = False
        if self._has_ended:
            return False
        if entries is None or not self._may_take:
            self._context.loop.execute(self.advance)
            return False
        size = sum([len(message.payload) for _, message in entries])
        if size > LARGE_BYTES and not self._context.alarm.memory.admit_delivery(size, self.advance):
            if self._popped or self.is_late:
                self._answer()
            else:
                self._start_timer()
            return False
        if not self._popped:
            self.visible_at_ms = self._context.scheduler.now_ms() + self._invisible_ms
        return True

    def took(self, popped: list[Popped]) -> None:
        self._popped += popped
        self.count_left -= len(popped)
        self.bytes_left -= sum([len(each.message.payload) for each in popped])
        self._empty_reads = 0 if popped else self._empty_reads + 1
        if popped and not self.count_left:
            return self._answer()
        if not popped:
            self._late_reads += self.is_late
            self._start_timer()
        self._context.loop.execute(self.advance)

    def fail(self, error: Exception) -> None:
        if self._has_ended:
            return
        if self._popped and not self.topic.deleted:
            self._answer()
        else:
            self._end()
            self.result.errback(error)

    # Ending

    def _answer(self) -> None:
        self._end()
        self.topic.count_get(self.group, len(self._popped), sum([len(each.message.payload) for each in self._popped]))
        if any(each.is_ordered for each in self._popped):
            # Otherwise a crash could bring back the message before, while a consumer works on this one.
            self._pops.hold_until_saved(self.client, BYTES_MAX - self.bytes_left)
            self._pops.queues.when_saved(self._deliver, self._not_saved)
        else:
            self._deliver()

    def _deliver(self) -> None:
        if not self.result.called:
            self.result.callback(self._popped)

    def _not_saved(self, error: Exception) -> None:
        if not self.result.called:
            self.result.errback(error)

    def _cancel(self) -> None:
        """Nobody will get what it has taken, so that is visible again and counts as no attempt."""
        self._end()
        for each in self._popped:
            if queue := self._pops.queues.holder(self.group, self.topic.name, each.handle):
                queue.hide(each.handle.offset, 0, token=0, was_delivered=False)

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._stop_waiting()
            self._context.alarm.memory.withdraw(self.advance)
            self._pops.end(self)
            if self._call:
                self._call.cancel()


class Pops:
    """The pops that have not been answered yet."""

    def __init__(self, queues: PopQueues, members: Members) -> None:
        self.queues = queues
        self._members = members
        self._by_client: dict[GroupClient, set[Pop]] = {}
        self._weight = 0
        self._unsynced_bytes: dict[GroupClient, int] = {}

    def begin(self, pop: Pop) -> None:
        if len(self._by_client.get(pop.client, ())) >= CLIENT_POPS_MAX:
            raise BusyError(f"this client has {CLIENT_POPS_MAX} pops waiting, which is the limit")
        if self._weight >= POPS_MAX:
            raise BusyError(f"the broker has {POPS_MAX} pops waiting, which is the limit")
        self._by_client.setdefault(pop.client, set()).add(pop)
        self._weight += pop.weight
        pop.advance()

    def end(self, pop: Pop) -> None:
        self._weight -= pop.weight
        self._by_client[pop.client].remove(pop)
        if not self._by_client[pop.client]:
            del self._by_client[pop.client]

    def has_room(self, client: GroupClient) -> bool:
        return self._unsynced_bytes.get(client, 0) < CLIENT_UNSYNCED_BYTES_MAX

    def hold_until_saved(self, client: GroupClient, size: int) -> None:
        """Count an answer against its client's room. The connection can't, until the answer is written."""

        def release(_: object = None) -> None:
            if left := self._unsynced_bytes.pop(client) - size:
                self._unsynced_bytes[client] = left

        self._unsynced_bytes[client] = self._unsynced_bytes.get(client, 0) + size
        self.queues.when_saved(release, release)

    def membership(self, pop: Pop) -> tuple[bool, Filter | None]:
        """Whether a pop's client is a member of its group, and the group's filter."""
        live = self._members.consumer_groups.get(pop.group)
        return live is not None and pop.client in live.members, self._members.filter_of(pop.group, pop.topic.name)

    def of(self, client: GroupClient) -> list[Pop]:
        return list(self._by_client.get(client, ()))

    def stop(self) -> None:
        for pop in [pop for pops in self._by_client.values() for pop in pops]:
            pop.result.cancel()
        self.queues.stop()
