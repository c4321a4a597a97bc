"""How each group passed a partition's offsets: through which filter, or by a reset that skipped them.

An offset alone can't tell a trace whether the group was given a message. A group that reads everything has no row.
"""

from typing import Final

from qmesh.broker.store import Store, Table
from qmesh.broker.topics.filters import EVERYTHING, Filter
from qmesh.broker.topics.topic import TopicPartition

FILTER_HISTORY: Final = Table("filter history", tuple[int, str], list[tuple[int, str, str]])
"""By stream id and group, in rising order: an offset, and the kind and expression of the filter used from there on."""
SKIPPED: Final = Filter("", "")
"""Stands for the filter of offsets that a reset jumped over."""
_CHANGES_MAX: Final = 8


class FilterHistory:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.rows = store.table(FILTER_HISTORY)

    def filter_at(self, group: str, partition: TopicPartition, offset: int) -> Filter:
        changes = self.rows.get((partition.stream.id, group), ())
        return next((Filter(kind, text) for start, kind, text in reversed(changes) if start <= offset), EVERYTHING)

    def note(self, group: str, partition: TopicPartition, start: int, wanted: Filter) -> None:
        """From `start` on the group reads through `wanted`, whatever it used there before."""
        key = partition.stream.id, group
        changes = self.rows.get(key, [])
        if not changes and wanted == EVERYTHING:
            return
        kept = [change for change in changes if change[0] < start]
        if self.filter_at(group, partition, start - 1) != wanted:
            kept.append((start, *wanted))
        if kept != changes:
            self._store.put(FILTER_HISTORY, key, kept[-_CHANGES_MAX:], can_wait=True)

    def forget_group(self, group: str) -> None:
        for key in [key for key in self.rows if key[1] == group]:
            self._store.delete(FILTER_HISTORY, key)

    def sweep(self) -> None:
        """Forget the topics that were deleted."""
        for key in [key for key in self.rows if key[0] not in self._store.streams]:
            self._store.delete(FILTER_HISTORY, key, can_wait=True)
