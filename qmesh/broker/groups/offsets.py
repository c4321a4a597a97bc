"""The offsets of consumer groups: commits, resets, and offsets that were never this broker's."""

from collections.abc import Mapping
from typing import Final

from qmesh.broker.groups.filter_handover import FilterHandover
from qmesh.broker.groups.filter_history import SKIPPED, FilterHistory
from qmesh.broker.groups.members import Members
from qmesh.broker.runtime.context import Context
from qmesh.broker.topics.filters import EVERYTHING, Filter
from qmesh.broker.topics.topic import TopicPartition

KNOWN_READERS_MAX: Final = 4096
_SAVE_WITHIN_MS: Final = 200
_RECONNECT_WITHIN_MS: Final = 300_000


class Offsets:
    """All groups' offsets. A live group learns of a reset at its next pull, and until then its commits are ignored."""

    def __init__(self, context: Context, members: Members) -> None:
        self._store = context.store
        self._scheduler = context.scheduler
        self._members = members
        self.handover = FilterHandover(context, members)
        self.filters = FilterHistory(context.store)
        self.resets: dict[tuple[str, TopicPartition], int] = {}
        """Those that the group's members have not been told of yet."""
        self._unsaved: dict[tuple[str, TopicPartition], int] = {}
        self._started_ms = self._scheduler.monotonic_ms()

    @property
    def has_just_started(self) -> bool:
        """Whether consumers that ran before the broker started may still be reconnecting."""
        return self._scheduler.monotonic_ms() < self._started_ms + _RECONNECT_WITHIN_MS

    def position(self, group: str, partition: TopicPartition) -> int | None:
        """Where a member that is given the partition goes on, if the group has an offset there."""
        self.save()
        self.follow_filter(group, partition)
        offset = self.handover.position(group, partition)
        return partition.topic.committed(group, partition.index) if offset is None else offset

    def commit(self, group: str, partition: TopicPartition, offset: int) -> None:
        """The offset is stored by the next `save`. Most come with a pull, which costs less than a sync."""
        if not partition.delivered.by_filter:
            partition.track_deliveries()
        if self.handover.under_way:
            self.follow_filter(group, partition)
        # An offset past the end is from before the topic was made anew, and storing it would skip messages.
        is_current = 0 <= offset <= partition.end and not (self.resets and self._awaits_reset(group, partition))
        if is_current and not self.handover.intercept_commit(group, partition, offset):
            if not self._unsaved:
                self._scheduler.call_later(_SAVE_WITHIN_MS, self.save)
            wanted = self._members.filter_of(group, partition.topic.name) or EVERYTHING
            if wanted is not EVERYTHING or self.filters.rows:
                self._note_filter(group, partition, offset, wanted)
            self._unsaved[group, partition] = offset

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        for (group, partition), offset in unsaved.items():
            if partition.deleted:
                continue
            if (popped := partition.popped.get(group)) is None:
                partition.topic.commit(group, partition.index, offset)
            elif offset >= (partition.topic.committed(group, partition.index) or 0):
                popped.pass_below(offset)  # A lower one is from a member that has not begun to pop yet.

    def store_popped(self, group: str, partition: TopicPartition, offset: int) -> None:
        """Store at once the oldest offset that a popping group needs."""
        if not self.follow_filter(group, partition) and not self.handover.intercept_commit(group, partition, offset):
            partition.topic.commit(group, partition.index, offset)

    def follow_popped(self, group: str, partition: TopicPartition) -> None:
        """`follow_filter` for a member that pops, which needs no word of a reset."""
        self.follow_filter(group, partition)
        if self.resets:
            self.resets.pop((group, partition), None)

    def reset(self, group: str, offsets: Mapping[TopicPartition, int]) -> None:
        self.save()
        for partition, offset in offsets.items():
            partition.track_deliveries()
            if offset > (before := partition.topic.committed(group, partition.index) or 0):
                self.filters.note(group, partition, before, SKIPPED)
            with self._store.atomic():
                partition.topic.commit(group, partition.index, offset)
                self.handover.release(group, partition)
                if popped := partition.popped.get(group):
                    popped.restart(offset)
            note_reader(partition, group)
            if group in self._members.consumer_groups:
                self.resets[group, partition] = offset
                partition.wake()

    def follow_filter(self, group: str, partition: TopicPartition) -> bool:
        """If a standby member's filter has taken over, reset the group to the offset that was kept for it."""
        if not self.handover.under_way or not self.handover.hand_over(group, partition):
            return False
        offset = self.resets[group, partition] = self.position(group, partition) or 0
        if popped := partition.popped.get(group):
            popped.restart(offset)
        return True

    def sweep(self) -> None:
        self.handover.sweep()
        self.filters.sweep()
        self.resets = {
            (group, partition): offset
            for (group, partition), offset in self.resets.items()
            if self._awaits_reset(group, partition) and not partition.deleted
        }

    def _note_filter(self, group: str, partition: TopicPartition, offset: int, wanted: Filter) -> None:
        before = self._unsaved.get((group, partition)) or partition.topic.committed(group, partition.index) or 0
        if offset > before:
            self.filters.note(group, partition, before, wanted)

    def _awaits_reset(self, group: str, partition: TopicPartition) -> bool:
        return (group, partition) in self.resets and group in self._members.consumer_groups


def note_reader(partition: TopicPartition, reader: object) -> None:
    """Record that a group, or a broadcast member, has learnt an offset from this partition."""
    if partition.known_readers is not None:
        partition.known_readers.add(reader)
        if partition.first > partition.end_at_start or len(partition.known_readers) > KNOWN_READERS_MAX:
            partition.known_readers = None


def is_foreign(partition: TopicPartition, reader: object, offset: int) -> bool:
    """Whether a running consumer has its offset from an earlier topic of that name, or from a broker's lost data.

    An offset past `end_at_start` can only have come from this run of the broker. A consumer that brings one without
    having asked or read here would skip the messages below it, as after the disk was rolled back to a snapshot.
    """
    known = partition.known_readers
    return offset > partition.end_at_start and known is not None and reader not in known


def first_unread(partition: TopicPartition, group: str) -> int:
    """Where a consumer with a foreign offset goes on, so that it skips nothing."""
    stored = partition.topic.committed(group, partition.index)
    return max(partition.first, partition.end_at_start if stored is None else min(stored, partition.end_at_start))
