"""One partition, as one group pops it.

A popped message stays where it is, under a lease, and is read again from there when the lease ends. The group's stored
offset is that of its oldest unacknowledged message, so retention and pulling consumers need not know of leases.

Popped in order, a message group has one message out at a time. Those behind it get leases that never end, each linked
from the one before, and reading goes on past them. An acknowledgement ends the lease of the next in line.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Final, Protocol

from qmesh import topic_names
from qmesh.broker.errors import BrokerError, UnconvertibleError
from qmesh.broker.groups.leases import LEASE_PAGES, NEVER, Lease, Leases, QueueKey, StalePages
from qmesh.broker.groups.offsets import Offsets, note_reader
from qmesh.broker.groups.reader import GroupReader
from qmesh.broker.groups.receipts import Popped, ReceiptHandle
from qmesh.broker.groups.retries import Retries
from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.context import READ_RETRY_MS, Context
from qmesh.broker.runtime.scheduler import DelayedCall
from qmesh.broker.store import Entry, Table
from qmesh.broker.topics.codec import MESSAGE_GROUP, RETRY_TOPIC
from qmesh.broker.topics.filters import EVERYTHING, Filter
from qmesh.broker.topics.partition import Failed
from qmesh.broker.topics.topic import TopicPartition
from qmesh.broker.topics.topics import Topics
from qmesh.net import ThrottledWarning

POP_OFFSETS: Final = Table("pop offsets", tuple[int, str], int)
"""Each queue's `next_offset`. Without a row here its pages are stale, and it goes on from the group's stored offset."""
LEASES_MAX: Final = 2_000_000
"""For the whole broker. A message group that has a message out counts for four more."""
QUEUE_LEASES_MIN: Final = 256
"""What a group may have in each partition whatever the others hold."""

_SAVE_WITHIN_MS: Final = 50
_MESSAGE_GROUP_WEIGHT: Final = 4
_DROPS_PER_TURN: Final = 1024
_DEAD_LETTERS_PER_TURN: Final = 128
_WAKES_PER_TURN: Final = 16
_COUNT_PER_WAKE: Final = 64  # A pop for more messages counts as several.


class Taker(Protocol):
    """A request to pop, as a queue sees it."""

    token: int
    visible_at_ms: int
    is_ordered: bool
    by_message_group: bool
    retries_max: int
    count_left: int
    bytes_left: int
    filter: Filter

    @property
    def count_to_read(self) -> int: ...

    @property
    def is_late(self) -> bool:
        """Whether its time to wait is up."""

    def advance(self) -> None:
        """Go on after a wait, and leave the queue's `waiters`."""

    def admit(self, entries: list[Entry] | None) -> bool:
        """Whether to lease what was read, which is None if it is outdated. If not, the pop goes on by itself."""

    def took(self, popped: list[Popped]) -> None: ...

    def fail(self, error: Exception) -> None: ...


class PopQueue:
    def __init__(
        self, owner: PopQueues, group: str, partition: TopicPartition, next_offset: int, pages: Iterable[int] = ()
    ) -> None:
        self._owner = owner
        self._store = owner.context.store
        self._scheduler = owner.context.scheduler
        self.group = group
        self.partition = partition
        self.key = partition.stream.id, group
        self.next_offset = next_offset
        """Each message below this has a lease, or the group is done with it."""
        self.leases = Leases(self._store, partition.stream.id, group, pages)
        self._last_in_line = {lease.message_group: offset for offset, lease in self.leases if lease.message_group}
        self._is_retry = partition.topic.name == topic_names.retry_topic(group)
        self.waiters: OrderedDict[Taker, None] = OrderedDict()
        self.is_reading = self.is_closed = self._is_waking = self._will_wake = False
        self._restarts = self._weight = 0
        self._call: DelayedCall | None = None
        self._reweigh()
        partition.popped[group] = self

    # What the group has left

    @property
    def lag(self) -> int:
        return len(self.leases) + self.partition.lag(self.next_offset)

    @property
    def unacknowledged_count(self) -> int:
        return len(self.leases)

    @property
    def is_behind_first(self) -> bool:
        """Whether the partition has lost messages that the group still needed."""
        partition = self.partition
        return not self.is_closed and partition.first > (partition.topic.committed(self.group, partition.index) or 0)

    def has_passed(self, offset: int) -> bool:
        return offset < self.next_offset and self.leases.get(offset) is None

    def is_in_flight(self, offset: int) -> bool:
        lease = self.leases.get(offset)
        return lease is not None and lease.token != 0 and lease.visible_at_ms > self._scheduler.now_ms()

    # Waiting

    @property
    def is_ready(self) -> bool:
        """Whether a `take` may find something now."""
        return not self.is_reading and (self.leases.due_ms <= self._scheduler.now_ms() or self._has_new)

    @property
    def _has_new(self) -> bool:
        return self.next_offset < self.partition.end and self._owner.has_room(self)

    def wait(self, pop: Taker) -> None:
        """A pop whose time is up waits only for the read that is under way, and goes first."""
        self.waiters[pop] = None
        self.waiters.move_to_end(pop, last=not pop.is_late)
        self._watch()

    def wake(self) -> None:
        """Let waiting pops go on, the oldest first, for as long as there may be something for them."""
        if self._is_waking:
            return
        self._is_waking = True
        try:
            wakes_left = _WAKES_PER_TURN
            while wakes_left > 0:
                if not self.waiters or self.is_reading:
                    return
                pop = next(iter(self.waiters))
                if not (self.is_closed or self.is_ready or pop.is_late):
                    return self._watch()
                wakes_left -= 1 + pop.count_left // _COUNT_PER_WAKE
                pop.advance()
            self._owner.context.loop.execute(self.wake)
        finally:
            self._is_waking = False

    def _watch(self) -> None:
        self.partition.wait(self.wake)
        if (due_ms := self.leases.due_ms) != NEVER and not self.is_reading:
            self._call = self._scheduler.call_by(self._call, due_ms, self.wake)

    # Popping

    def take(self, pop: Taker) -> None:
        """Read once, lease what the pop may have, and call its `took` or `fail`. Redeliveries come first."""
        restarts, partition = self._restarts, self.partition

        def admit(entries: list[Entry]) -> bool:
            self.is_reading = False
            if pop.admit(entries if restarts == self._restarts else None):
                return True
            self.wake()
            return False

        def failed(error: Exception) -> None:
            self.is_reading = False
            pop.fail(error)
            self.wake()

        def finish(popped: list[Popped]) -> None:
            self._changed()
            pop.took(popped)
            self.wake()

        def read_again(entries: list[Entry]) -> None:
            try:
                entries = [(offset, self._owner.topics.convert(message)) for offset, message in entries]
            except UnconvertibleError as error:
                return failed(error)
            if admit(entries):
                finish(self._lease_again(pop, entries))

        def read_new(entries: list[Entry]) -> None:
            popped, self.next_offset = self._lease_new(pop, entries, reader.offset)
            finish(popped)

        self.is_reading = True
        if ended := self.leases.ended(self._scheduler.now_ms(), pop.count_left):
            live = [offset for offset in ended if partition.stream.is_live(offset)]
            for offset in ended if len(live) < len(ended) else ():
                if not partition.stream.is_live(offset):  # A limit of the topic, or a purge, has taken it.
                    self.remove(offset)
            partition.read_at(live, pop.bytes_left, read_again, failed)
        elif self._has_new:
            wanted = EVERYTHING if self._is_retry else pop.filter  # A retry may be of another topic.
            self._owner.offsets.filters.note(self.group, partition, self.next_offset, wanted)
            reader = GroupReader(
                self._owner.topics, self._owner.offsets, self.group, partition, wanted, self.next_offset
            )
            reader.read(pop.count_to_read, pop.bytes_left, read_new, failed, admit)
        else:
            read_again([])

    def _lease_new(self, pop: Taker, entries: list[Entry], end: int) -> tuple[list[Popped], int]:
        """Returns what the pop gets, and where reading goes on."""
        popped: list[Popped] = []
        count_max = pop.count_left
        for offset, message in entries:
            if len(popped) == count_max:
                return popped, offset
            lease = Lease(pop.visible_at_ms, pop.token, 1)
            if pop.is_ordered or pop.by_message_group:
                self._line_up(pop, offset, message, lease)
            self.leases.append(offset, lease)
            if lease.token:
                popped.append(self._popped(offset, message, lease))
        return popped, end

    def _line_up(self, pop: Taker, offset: int, message: Message, lease: Lease) -> None:
        """In an ordered pop, messages that name no message group form one, and so keep the partition's order."""
        name = self._owner.topics.codec.properties(message).get(MESSAGE_GROUP, "")
        if not (name or pop.is_ordered):
            return
        key = lease.message_group = int.from_bytes(blake2b(name.encode(), digest_size=7).digest()) or 1
        if (last := self._last_in_line.get(key)) is not None and (before := self.leases.get(last)):
            before.follower = offset
            self.leases.put(last, before)
            lease.visible_at_ms, lease.token, lease.deliveries = NEVER, 0, 0
        self._last_in_line[key] = offset

    def _lease_again(self, pop: Taker, entries: list[Entry]) -> list[Popped]:
        popped, spent, now_ms = [], [], self._scheduler.now_ms()
        for offset, message in entries:
            if (lease := self.leases.get(offset)) is None or lease.visible_at_ms > now_ms:
                continue
            if lease.deliveries and self._attempt(message, lease) > pop.retries_max:
                spent.append((offset, message))
                if len(spent) == _DEAD_LETTERS_PER_TURN:
                    break
            else:
                lease.visible_at_ms, lease.token, lease.deliveries = pop.visible_at_ms, pop.token, lease.deliveries + 1
                self.leases.put(offset, lease)
                popped.append(self._popped(offset, message, lease))
        for offset, message in spent:
            try:
                self.give_up(offset, message)
            except BrokerError as error:
                self._owner.warn_of_dead_letter(group=self.group, error=str(error))
                self.hide(offset, now_ms + READ_RETRY_MS, token=0)
        return popped

    def _attempt(self, message: Message, lease: Lease) -> int:
        """A retry counts the attempts that pulling consumers have made."""
        return lease.deliveries + (self._owner.topics.codec.retry_count(message) if self._is_retry else 0)

    def _popped(self, offset: int, message: Message, lease: Lease) -> Popped:
        name = self.partition.topic.name
        if self._is_retry:
            name = self._owner.topics.codec.properties(message).get(RETRY_TOPIC, name)
        handle = ReceiptHandle(self.partition.index, offset, lease.token, self._is_retry)
        return Popped(
            name, message, handle, self._attempt(message, lease), lease.visible_at_ms, lease.message_group != 0
        )

    # Changing leases

    def is_valid(self, handle: ReceiptHandle) -> bool:
        lease = self.leases.get(handle.offset)
        return lease is not None and 0 != lease.token == handle.token and lease.visible_at_ms > self._scheduler.now_ms()

    def hide(self, offset: int, until_ms: int, token: int, was_delivered: bool = True) -> None:
        lease = self.leases.get(offset)
        assert lease is not None
        lease.visible_at_ms, lease.token = until_ms, token
        lease.deliveries -= not was_delivered
        self.leases.put(offset, lease)
        self._changed()

    def remove(self, offset: int) -> None:
        """The group is done with a message, which must be the first in line of its message group."""
        lease = self.leases.remove(offset)
        if lease.follower:
            self.hide(lease.follower, 0, token=0)
        elif lease.message_group:
            del self._last_in_line[lease.message_group]
        self._changed()

    def give_up(self, offset: int, message: Message) -> None:
        """Move a message to the group's dead letters, in one atomic step."""
        lease = self.leases.get(offset)
        assert lease is not None
        with self._store.atomic():
            self._owner.retries.give_up(self.group, self.partition.topic, message, self._attempt(message, lease))
            self.remove(offset)
            self.save()

    def pass_below(self, offset: int) -> None:
        """Be done with everything below an offset, a slice at a time."""
        restarts = self._restarts

        def drop_some() -> None:
            for _ in range(_DROPS_PER_TURN):
                if restarts != self._restarts or self._owner.is_stopped:
                    return
                if (first := self.leases.first) >= offset:
                    return self.save()
                self.remove(first)
            self._owner.context.loop.execute(drop_some)

        if offset < self.next_offset:
            return drop_some()
        self.restart(offset)
        if not (self.waiters or self.is_reading):  # The group may have gone back to pulling.
            self.close()

    def restart(self, offset: int) -> None:
        """Forget every lease, and go on from an offset."""
        self._restarts += 1
        self.next_offset = offset
        self._last_in_line.clear()
        with self._store.atomic():
            self._owner.stale_pages.delete(self.key, self.leases.clear())
            self._changed()
            self.save()

    def close(self) -> None:
        """Forget all but the group's stored offset."""
        self.is_closed = True
        self.restart(self.next_offset)
        self.partition.stop_waiting(self.wake)
        del self.partition.popped[self.group]
        self._owner.forget(self)

    def save(self) -> None:
        store, key = self._store, self.key
        with store.atomic():
            self.leases.save()
            if self.is_closed:
                return store.delete(POP_OFFSETS, key)
            if key in self._owner.stale_pages:
                store.delete(POP_OFFSETS, key)
            elif store.table(POP_OFFSETS).get(key) != self.next_offset:
                store.put(POP_OFFSETS, key, self.next_offset)
            self._owner.offsets.store_popped(self.group, self.partition, min(self.leases.first, self.next_offset))

    def _changed(self) -> None:
        self._reweigh()
        self._owner.note_change(self)
        if self.waiters and not self._will_wake:
            self._will_wake = True
            self._owner.context.loop.execute(self._wake_after_change)

    def _wake_after_change(self) -> None:
        self._will_wake = False
        self.wake()

    def _reweigh(self) -> None:
        weight = len(self.leases) + _MESSAGE_GROUP_WEIGHT * len(self._last_in_line)
        self._owner.lease_weight += weight - self._weight
        self._weight = weight


class PopQueues:
    """All groups' pop queues. Changes are saved together: soon, or at once if an answer waits."""

    def __init__(self, context: Context, topics: Topics, offsets: Offsets, retries: Retries) -> None:
        self.context = context
        self.topics = topics
        self.offsets = offsets
        self.retries = retries
        self._queues: dict[QueueKey, PopQueue] = {}
        self.stale_pages = StalePages(context, self._wake)
        self.lease_weight = self._turn = 0
        self._unsaved: dict[PopQueue, None] = {}
        self._waiters: list[tuple[Callable[[], object], Failed]] = []
        self._save_call: DelayedCall | None = None
        self.is_stopped = False
        now = context.loop.clock.seconds
        self.warn_of_dead_letter = ThrottledWarning("A dead letter of the group {group} has to wait: {error}", now)
        self._warn_of_limit = ThrottledWarning(
            "The group {group} gets no new messages from {topic} until it acknowledges some, since the broker has its "
            "limit of {limit} popped and unacknowledged messages",
            now,
        )
        self._restore()

    def _restore(self) -> None:
        store, pages = self.context.store, defaultdict(list)
        for stream_id, group, start in store.table(LEASE_PAGES):
            pages[stream_id, group].append(start)
        partitions = {each.stream.id: each for topic in self.topics for each in topic.partitions}
        for (stream_id, group), offset in store.table(POP_OFFSETS).items():
            partition = partitions[stream_id]
            queue = PopQueue(self, group, partition, offset, pages.pop((stream_id, group), ()))
            self._queues[queue.key] = queue
        for key, starts in pages.items():
            self.stale_pages.delete_later(key, starts)

    def _wake(self, key: QueueKey) -> None:
        if queue := self._queues.get(key):
            queue.wake()

    def open(self, group: str, partitions: list[TopicPartition], from_first: bool) -> list[PopQueue]:
        """Each call gives them in another rotation, so that no partition is starved."""
        self._turn += 1
        at = self._turn % (len(partitions) or 1)
        return [self._open(group, each, from_first) for each in partitions[at:] + partitions[:at]]

    def _open(self, group: str, partition: TopicPartition, from_first: bool) -> PopQueue:
        """A new group starts at the first message while the partition has lost none, as one that pulls does."""
        if (queue := self._queues.get((partition.stream.id, group))) is None:
            if (offset := self.offsets.position(group, partition)) is None:
                offset = partition.first if from_first or partition.is_whole else partition.end
            partition.track_deliveries()
            note_reader(partition, group)
            queue = self._queues[partition.stream.id, group] = PopQueue(self, group, partition, offset)
            queue.save()
        self.offsets.follow_popped(group, partition)
        return queue

    def holder(self, group: str, name: str, handle: ReceiptHandle) -> PopQueue | None:
        """The queue in which a handle is valid, if it is."""
        topic = self.topics.get(topic_names.retry_topic(group) if handle.is_retry else name)
        if topic is None or not 0 <= handle.queue_id < len(topic.partitions):
            return None
        queue = self._queues.get((topic.partitions[handle.queue_id].stream.id, group))
        return queue if queue and queue.is_valid(handle) else None

    def has_room(self, queue: PopQueue) -> bool:
        """Whether a queue may lease messages that it has not had yet."""
        if queue.key in self.stale_pages:
            return False
        if self.lease_weight < LEASES_MAX or len(queue.leases) < QUEUE_LEASES_MIN:
            return True
        self._warn_of_limit(group=queue.group, topic=str(queue.partition.topic), limit=LEASES_MAX)
        return False

    def forget(self, queue: PopQueue) -> None:
        del self._queues[queue.key]

    def sweep(self) -> None:
        """Drop the leases of messages that a topic's limits have taken."""

        def catch_up(some: Sequence[PopQueue]) -> None:
            for queue in some:
                if queue.is_behind_first:
                    queue.pass_below(queue.partition.first)

        behind = [queue for queue in self._queues.values() if queue.is_behind_first]
        self.context.scheduler.call_in_slices(catch_up, behind, 1)

    def note_change(self, queue: PopQueue) -> None:
        """Most leases are acknowledged before they are saved, and are never written."""
        self._unsaved[queue] = None
        if self._save_call is None:
            self._save_call = self.context.scheduler.call_background(_SAVE_WITHIN_MS, self._save_late)

    def when_saved(self, done: Callable[[], object], failed: Failed) -> None:
        """Call back once every change so far is on disk."""
        if not self._waiters:
            self.context.loop.execute(self.save)
        self._waiters.append((done, failed))

    def save(self) -> None:
        if self.is_stopped:
            return
        unsaved, self._unsaved = self._unsaved, {}
        waiters, self._waiters = self._waiters, []
        for queue in unsaved:
            if not queue.is_closed:
                queue.save()
        for done, failed in waiters:
            self.context.store.when_synced(done, failed)

    def _save_late(self) -> None:
        self._save_call = None
        self.save()

    def stop(self) -> None:
        self.save()
        self.stale_pages.stop()
        self.is_stopped = True
