"""`LockingConsumer`, on which the event bus runs its ordered handlers."""

import functools
from collections.abc import Callable, Collection, Mapping

import attrs

from qmesh.client.rocketmq.brokers import Brokers
from qmesh.client.rocketmq.consumer import CallbackConsumer
from qmesh.client.rocketmq.message import ReceivedMessage
from qmesh.client.rocketmq.offsets import OffsetAtTime, OffsetStore
from qmesh.client.tasks import gather
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue

_GRACE_SECONDS = 0.01  # The user has waited for its handlers already. Above zero, a busy queue keeps its lock.


class LockingConsumer(CallbackConsumer):
    """Reads whole queues in order, each under the lock of `group`, for the groups that `groups_by_tag` names.

    Those groups keep the offsets, so members may differ in their tags and still skip nothing. A queue passes to another
    member once every message that was given to `begin` has been given to `done` or `suspend`.
    """

    def __init__(
        self,
        url: str,
        *,
        group: str,
        topics: Collection[str],
        groups_by_tag: Mapping[str, str],
        on_messages: Callable[[list[ReceivedMessage]], object],
        commit_interval: float,
        prefetch: int,
    ) -> None:
        super().__init__(
            url,
            group=group,
            topics=dict.fromkeys(topics, "*"),
            on_messages=functools.partial(self._select, on_messages),
            commit_interval=commit_interval,
            prefetch=prefetch,
        )
        self._config = attrs.evolve(self._config, ordered=True, grace=_GRACE_SECONDS)
        self._groups_by_tag = groups_by_tag

    def begin(self, message: ReceivedMessage) -> bool:
        """Whether the message may be handled now. It may not while its queue's lock is in doubt."""
        return self._inbox.take_again(message)

    def suspend(self, message: ReceivedMessage) -> None:
        """Undo `begin`, and leave the message unfinished."""
        self._inbox.suspend(message)

    def _make_offsets(self, brokers: Brokers) -> OffsetStore:
        self._offsets = _OffsetsOfGroups(brokers, self._groups_by_tag)
        return self._offsets

    def _select(self, on_messages: Callable[[list[ReceivedMessage]], object], messages: list[ReceivedMessage]) -> None:
        wanted = []
        for message in messages:
            if self._offsets.is_wanted(message):
                self.suspend(message)
                wanted.append(message)
            else:
                self.done(message)
        if wanted:
            on_messages(wanted)


class _OffsetsOfGroups:
    """Starts a queue at the lowest of several groups' offsets, and moves each group on once its own is passed."""

    def __init__(self, brokers: Brokers, groups_by_tag: Mapping[str, str]) -> None:
        self._brokers = brokers
        self._groups_by_tag = groups_by_tag
        self._groups = sorted(set(groups_by_tag.values()))
        self._starts: dict[MessageQueue, dict[str, int]] = {}
        self._next: dict[MessageQueue, int] = {}

    async def load(self, queue: MessageQueue) -> int | None:
        offsets = await gather(self._start_of(group, queue) for group in self._groups)
        self._starts[queue], self._next[queue] = dict(zip(self._groups, offsets, strict=True)), min(offsets)
        return min(offsets)

    def mark_of(self, queue: MessageQueue) -> OffsetAtTime | None:
        return None

    async def save(self, queue: MessageQueue, offset: int, mark: OffsetAtTime) -> None:
        behind = [group for group, start in self._starts[queue].items() if start < offset]
        await gather(self._brokers.commit_offset(group, queue, offset) for group in behind)

    def is_wanted(self, message: ReceivedMessage) -> bool:
        queue = message.queue
        if message.offset < self._next[queue]:  # The broker has lost messages, and these offsets name new ones.
            self._starts[queue] = dict.fromkeys(self._groups, 0)
        self._next[queue] = message.offset + 1
        group = self._groups_by_tag.get(message.tag or "")
        return group is not None and message.offset >= self._starts[queue][group]

    async def _start_of(self, group: str, queue: MessageQueue) -> int:
        if (offset := await self._brokers.committed_offset(group, queue, zero_will_do=True)) is None:
            offset = await self._brokers.min_offset(queue)
            await self._brokers.commit_offset(group, queue, offset)  # So that the broker keeps the group's messages.
        return offset
