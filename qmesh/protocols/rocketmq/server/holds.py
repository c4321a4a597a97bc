"""Keeps a group's place in a queue for a member that stands by with another filter.

The group's stored offset stays where it is, which also holds off retention, and the progress of the filter in force is
stored apart. When another filter takes over it starts from the held offset, and leaves out what the earlier ones took.
"""

from collections.abc import Callable
from typing import Final

import attrs
from twisted.logger import Logger

from qmesh.broker import Broker, Partition, Table
from qmesh.protocols.rocketmq.server.filters import FilterText, compile_filter
from qmesh.protocols.rocketmq.server.members import EXPIRY_SECONDS, Members

FILTERS_MAX: Final = 8
"""What an older filter took is forgotten, and may be delivered again."""

_Key = tuple[str, str, int]  # Group, topic and stream id, which tells a topic from one made anew.
HOLDS: Final = Table("rocketmq holds", tuple[str, str, int], list[tuple[str, str, int]])
"""By `_Key`, each filter's kind, expression and offset."""
_log = Logger("qmesh.rocketmq")


@attrs.define
class _Hold:
    progress: dict[FilterText, int]
    """The last is the filter in force."""
    ends_at: float
    """It outlasts the conflict, so that the member who stands by, or the broker, can restart."""


class Holds:
    def __init__(self, broker: Broker, members: Members) -> None:
        self._store = broker.store
        self._now = broker.loop.clock.seconds
        self._members = members
        saved = self._store.table(HOLDS)
        self._holds: dict[_Key, _Hold] = {
            key: _Hold({(kind, text): offset for kind, text, offset in rows}, self._now() + EXPIRY_SECONDS)
            for key, rows in saved.items()
        }

    def position(self, group: str, partition: Partition) -> int | None:
        """Where the filter in force goes on, if the group's offset is held."""
        hold = self._holds.get(_key(group, partition))
        return next(reversed(hold.progress.values())) if hold else None

    def hand_over(self, group: str, partition: Partition) -> bool:
        """If the group's filter has changed under a hold, move `position` back for it, and say so."""
        hold = self._holds.get(_key(group, partition)) if self._holds else None
        wanted = hold and self._members.filter_of(group, partition.topic.name)
        if not hold or not wanted or wanted == next(reversed(hold.progress)):
            return False
        self._save(group, partition, hold, wanted, hold.progress.get(wanted, _held_offset(group, partition)))
        hold.ends_at = self._now()
        return True

    def absorb(self, group: str, partition: Partition, offset: int) -> bool:
        """Take note of a commit, and return whether it must stay out of the group's stored offset."""
        topic, hold = partition.topic, self._holds.get(_key(group, partition)) if self._holds else None
        is_contested = self._members.is_contested(group, topic.name)
        if not hold and not is_contested:
            return False
        hold = hold or _Hold({}, 0)
        wanted = self._members.filter_of(group, topic.name) or next(reversed(hold.progress))
        self._save(group, partition, hold, wanted, offset)
        if is_contested:
            hold.ends_at = self._now() + EXPIRY_SECONDS
            if topic.committed(group, partition.index) is None:
                topic.commit(group, partition.index, offset if partition.first else 0)
        if hold.ends_at > self._now():
            return True
        if len(hold.progress) == 1:
            _log.warn(
                "The member that stood by in the group {group} is gone. What only it wanted from queue {index} of "
                "{topic}, since offset {offset}, is passed over: reset the group's offset to have it after all",
                group=group,
                index=partition.index,
                topic=topic,
                offset=_held_offset(group, partition),
            )
        if offset >= max(hold.progress.values()):
            self.release(group, partition)
        return False

    def taken(self, group: str, partition: Partition) -> Callable[[int, str], bool] | None:
        """Judges by its offset and properties whether an earlier filter has had a message."""
        hold = self._holds.get(_key(group, partition)) if self._holds else None
        if not hold or len(hold.progress) == 1:
            return None
        earlier = [(compile_filter(*wanted), end) for wanted, end in hold.progress.items()][:-1]
        return lambda offset, properties: any(offset < end and (not had or had(properties)) for had, end in earlier)

    def release(self, group: str, partition: Partition) -> None:
        self._delete(_key(group, partition))

    def release_group(self, group: str) -> None:
        for key in [key for key in self._holds if key[0] == group]:
            self._delete(key)

    def sweep(self) -> None:
        for (group, topic, stream_id), hold in list(self._holds.items()):
            if stream_id not in self._store.streams:
                self._delete((group, topic, stream_id))
            elif self._members.is_contested(group, topic):
                hold.ends_at = self._now() + EXPIRY_SECONDS

    def _delete(self, key: _Key) -> None:
        self._holds.pop(key, None)
        self._store.delete(HOLDS, key)

    def _save(self, group: str, partition: Partition, hold: _Hold, wanted: FilterText, offset: int) -> None:
        if next(reversed(hold.progress.items()), None) == (wanted, offset):
            return
        compile_filter(*wanted)  # One that can't be used is refused now, and not at each later pull.
        others = [each for each in hold.progress.items() if each[0] != wanted]
        hold.progress = dict([*others, (wanted, offset)][-FILTERS_MAX:])
        self._holds[_key(group, partition)] = hold
        self._store.put(HOLDS, _key(group, partition), [(*text, end) for text, end in hold.progress.items()])


def _key(group: str, partition: Partition) -> _Key:
    return group, partition.topic.name, partition.stream.id


def _held_offset(group: str, partition: Partition) -> int:
    return partition.topic.committed(group, partition.index) or 0
