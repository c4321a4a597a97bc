"""Reads a partition for a consumer group."""

from collections.abc import Callable
from typing import Final

from qmesh import topic_names
from qmesh.broker.errors import UnconvertibleError
from qmesh.broker.groups.offsets import Offsets, first_unread
from qmesh.broker.store import Entry
from qmesh.broker.topics.filters import EVERYTHING, Filter, compile_filter
from qmesh.broker.topics.partition import Failed
from qmesh.broker.topics.topic import TopicPartition
from qmesh.broker.topics.topics import Topics

_FILTERED_COUNT: Final = 256


class GroupReader:
    """One pull: it goes on from `offset`, and gives the messages that the group wants in the topics' format."""

    def __init__(
        self, topics: Topics, offsets: Offsets, group: str, partition: TopicPartition, wanted: Filter, offset: int
    ) -> None:
        if wanted is not EVERYTHING:
            compile_filter(wanted)
        self._topics = topics
        self._offsets = offsets
        self.group = group
        self.partition = partition
        self.filter = wanted
        self.offset = self.asked_offset = offset
        self.has_foreign_offset = False
        self.skips_acknowledged = False
        """Whether to leave out what the group has popped and acknowledged."""

    def moved_to(self) -> int | None:
        """Where the consumer must go on instead, if its group was reset or its offset isn't in the partition."""
        partition, resets = self.partition, self._offsets.resets
        if resets and (offset := resets.pop((self.group, partition), self.asked_offset)) != self.asked_offset:
            return offset
        if self.offset < partition.first and partition.is_whole:  # It has only a restore's gap to cross.
            self.offset = partition.first
        if self.has_foreign_offset:
            return first_unread(partition, self.group)
        if self.offset < partition.first:
            return partition.first
        if self.offset > partition.end:
            # A partition that still has its first message may have been made anew, and all of it is unread.
            if partition.is_whole:
                return partition.first
            # The disk may have been rolled back to a snapshot, so the group may lack all that follows its offset.
            stored = partition.topic.committed(self.group, partition.index)
            return partition.end if stored is None else max(stored, partition.first)
        return None

    def read(
        self,
        count_max: int,
        bytes_max: int,
        done: Callable[[list[Entry]], None],
        failed: Failed,
        admit: Callable[[list[Entry]], bool] = lambda entries: True,
    ) -> None:
        """Move `offset` past some messages, and give those that are wanted. May call back before it returns.

        `admit` sees them first. If it returns False, `offset` stays where it was and `done` is not called.
        """
        partition = self.partition

        def loaded(entries: list[Entry]) -> None:
            start = self.offset
            end = entries[-1][0] + 1 if entries else partition.next_live(start)
            try:
                entries = self._wanted(entries)
            except UnconvertibleError as error:  # The plugin of a message's format has been uninstalled.
                failed(error)
                return
            if len(entries) > count_max:
                end = entries[count_max][0]
                del entries[count_max:]
            if not admit(entries):
                return
            self.offset = end
            if self.group != topic_names.TOOLS_GROUP and not partition.deleted:
                if not partition.delivered.by_filter:
                    partition.track_deliveries()
                partition.delivered.add(self.filter, start, self.offset)
            done(entries)

        count = count_max if self.filter == EVERYTHING else max(count_max, _FILTERED_COUNT)
        partition.read(self.offset, count, bytes_max, loaded, failed)

    def _wanted(self, entries: list[Entry]) -> list[Entry]:
        topics, name, format = self._topics, self.partition.topic.name, self._topics.format
        if self.skips_acknowledged and (popped := self.partition.popped.get(self.group)):
            entries = [entry for entry in entries if not popped.has_passed(entry[0])]
        for _, each in entries:
            if each.format != format:
                entries = [(offset, topics.convert(message)) for offset, message in entries]
                break
        if name.startswith(topic_names.RETRY_PREFIX):
            entries = [entry for entry in entries if not topics.is_orphan_retry(name, entry[1])]
        handover = self._offsets.handover
        for earlier, end in handover.earlier_filters(self.group, self.partition) if handover.under_way else ():
            entries = [entry for entry in entries if entry[0] >= end or not topics.matches(earlier, entry[1])]
        if self.filter != EVERYTHING:
            matches, codec = compile_filter(self.filter), topics.codec
            entries = [entry for entry in entries if matches(codec, entry[1])]
        return entries
