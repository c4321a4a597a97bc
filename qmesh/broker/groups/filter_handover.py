"""Changes a group's filter without losing or repeating a message.

While a member stands by with another filter, the group's stored offset is held where it is, which also holds off
retention, and the progress of the filter in force is stored apart. When the other filter takes over, it starts from the
held offset and leaves out what the earlier ones have delivered.
"""

from collections.abc import Sized
from typing import Final

import msgspec
from twisted.logger import Logger

from qmesh.broker.groups.members import EXPIRY_SECONDS, Members
from qmesh.broker.runtime.context import Context
from qmesh.broker.store import Table
from qmesh.broker.topics.filters import Filter, compile_filter
from qmesh.broker.topics.topic import TopicPartition

FILTERS_MAX: Final = 8
"""What an older filter took is forgotten, and may be delivered again."""

_Key = tuple[str, str, int]  # Group, topic and stream id, which tells a topic from one made anew.
HANDOVERS: Final = Table("rocketmq holds", tuple[str, str, int], list[tuple[str, str, int]])
"""By `_Key`, each filter's kind, expression and offset. The table keeps its name from store format 1."""
_log = Logger()


class _Handover(msgspec.Struct):
    progress: dict[Filter, int]
    """The last is the filter in force."""
    ends_at: float
    """A handover outlasts the conflict, so that the member who stands by, or the broker, can restart."""


class FilterHandover:
    def __init__(self, context: Context, members: Members) -> None:
        self._store = context.store
        self._now = context.loop.clock.seconds
        self._members = members
        saved = self._store.table(HANDOVERS)
        self._handovers: dict[_Key, _Handover] = {
            key: _Handover({Filter(kind, text): offset for kind, text, offset in rows}, self._now() + EXPIRY_SECONDS)
            for key, rows in saved.items()
        }
        self.under_way: Sized = self._handovers
        """Nearly always empty, which spares each pull the calls below."""

    def position(self, group: str, partition: TopicPartition) -> int | None:
        """Where the filter in force goes on, if the group's offset is held."""
        handover = self._handovers.get(_key(group, partition))
        return next(reversed(handover.progress.values())) if handover else None

    def hand_over(self, group: str, partition: TopicPartition) -> bool:
        """If the group's filter has changed during a handover, move `position` back for it, and say so."""
        handover = self._handovers.get(_key(group, partition)) if self._handovers else None
        wanted = handover and self._members.filter_of(group, partition.topic.name)
        if not handover or not wanted or wanted == next(reversed(handover.progress)):
            return False
        self._save(group, partition, handover, wanted, handover.progress.get(wanted, _held_offset(group, partition)))
        handover.ends_at = self._now()
        return True

    def intercept_commit(self, group: str, partition: TopicPartition, offset: int) -> bool:
        """Take note of a commit, and return whether it must stay out of the group's stored offset."""
        topic, handover = partition.topic, self._handovers.get(_key(group, partition)) if self._handovers else None
        is_contested = self._members.is_contested(group, topic.name)
        if not handover and not is_contested:
            return False
        handover = handover or _Handover({}, 0)
        wanted = self._members.filter_of(group, topic.name) or next(reversed(handover.progress))
        self._save(group, partition, handover, wanted, offset)
        if is_contested:
            handover.ends_at = self._now() + EXPIRY_SECONDS
            if topic.committed(group, partition.index) is None:
                topic.commit(group, partition.index, partition.first if partition.is_whole else offset)
        if handover.ends_at > self._now():
            return True
        if len(handover.progress) == 1:
            _log.warn(
                "The member that stood by in the group {group} is gone. What only it wanted from queue {index} of "
                "{topic}, since offset {offset}, is passed over: reset the group's offset to have it after all",
                group=group,
                index=partition.index,
                topic=topic,
                offset=_held_offset(group, partition),
            )
        if offset >= max(handover.progress.values()):
            self.release(group, partition)
        return False

    def earlier_filters(self, group: str, partition: TopicPartition) -> list[tuple[Filter, int]]:
        """The filters that were in force before, each with the offset below which its messages have been delivered."""
        handover = self._handovers.get(_key(group, partition)) if self._handovers else None
        return list(handover.progress.items())[:-1] if handover else []

    def release(self, group: str, partition: TopicPartition) -> None:
        self._delete(_key(group, partition))

    def release_group(self, group: str) -> None:
        for key in [key for key in self._handovers if key[0] == group]:
            self._delete(key)

    def sweep(self) -> None:
        for (group, topic, stream_id), handover in list(self._handovers.items()):
            if stream_id not in self._store.streams:
                self._delete((group, topic, stream_id))
            elif self._members.is_contested(group, topic):
                handover.ends_at = self._now() + EXPIRY_SECONDS

    def _delete(self, key: _Key) -> None:
        self._handovers.pop(key, None)
        self._store.delete(HANDOVERS, key)

    def _save(self, group: str, partition: TopicPartition, handover: _Handover, wanted: Filter, offset: int) -> None:
        if next(reversed(handover.progress.items()), None) == (wanted, offset):
            return
        compile_filter(wanted)  # One that can't be used is refused now, and not at each later pull.
        others = [each for each in handover.progress.items() if each[0] != wanted]
        handover.progress = dict([*others, (wanted, offset)][-FILTERS_MAX:])
        self._handovers[_key(group, partition)] = handover
        self._store.put(HANDOVERS, _key(group, partition), [(*text, end) for text, end in handover.progress.items()])


def _key(group: str, partition: TopicPartition) -> _Key:
    return group, partition.topic.name, partition.stream.id


def _held_offset(group: str, partition: TopicPartition) -> int:
    return partition.topic.committed(group, partition.index) or 0
