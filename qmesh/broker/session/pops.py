"""What a user may do to consume by POP, on whatever protocol."""

from collections.abc import Iterable
from typing import TypeVar

from twisted.internet.defer import Deferred

from qmesh import topic_names
from qmesh.broker.access import Right
from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import result_of
from qmesh.broker.errors import AccessRefusedError, PreconditionFailedError
from qmesh.broker.groups.client import GroupClient
from qmesh.broker.groups.pop_queue import PopQueue
from qmesh.broker.groups.pops import Pop
from qmesh.broker.groups.receipts import INVISIBLE_MS_MAX, Popped, ReceiptHandle, check_invisibility, new_token
from qmesh.broker.groups.rights import TopicRights
from qmesh.broker.topics.errors import InvalidHandleError, StaleSubscriptionError
from qmesh.broker.topics.filters import EVERYTHING, Filter, compile_filter

T = TypeVar("T")


class PopSession:
    """`Session.topics.pops`. A refusal is a `BrokerError`, which is raised at once or fails the result.

    The result of a change comes only once that change is on disk.
    """

    def __init__(self, broker: Broker, rights: TopicRights) -> None:
        self._rights = rights
        self._topics = broker.topics
        self._groups = broker.groups
        self._pops = broker.groups.pops
        self._queues = broker.groups.pops.queues
        self._now_ms = broker.scheduler.now_ms

    def check(self, group: str, name: str) -> None:
        """Raise unless the user may consume a topic in a group."""
        self._rights.check_group(Right.READ, group)
        self._rights.check_topic(Right.READ, name)

    def pop(
        self, client: GroupClient, group: str, name: str, *, count_max: int, invisible_ms: int, wait_ms: int = 0,
        wanted: Filter = EVERYTHING, index: int | None = None, ordered: bool = False, from_first: bool = False,
        with_retries: bool = True, by_message_group: bool = False, retries_max: int | None = None,
    ) -> Deferred[list[Popped]]:  # fmt: skip
        """Take messages from one partition or from any, waiting up to `wait_ms` for the first. It can be cancelled.

        It is `ordered` also if the group's settings say so. `by_message_group` orders only the messages that name one.
        `with_retries` it also reads the group's retry topic, where replayed dead letters arrive. A client that isn't
        reading gets nothing. `retries_max` overrides the group's.
        """
        check_invisibility(invisible_ms, minimum=1)
        if count_max < 1:
            raise PreconditionFailedError(f"a pop takes at least one message, not {count_max}")
        compile_filter(wanted)
        queues = self._open(client, group, name, index, from_first, with_retries)
        settings, topic = self._groups.settings[group], self._topics.find(name)
        ordered = ordered or settings.consume_message_orderly
        pop = Pop(
            self._pops, client, settings, topic, queues, wanted, count_max, invisible_ms, wait_ms, ordered,
            by_message_group, retries_max,
        )  # fmt: skip
        self._pops.begin(pop)
        return pop.result

    def wait(self, client: GroupClient, group: str, name: str, index: int | None, wait_ms: int) -> Deferred[bool]:
        """Wait until a pop may find something, and say whether it may. It can be cancelled."""
        queues = self._open(client, group, name, index, from_first=False, with_retries=False)
        settings, topic = self._groups.settings[group], self._topics.find(name)
        pop = Pop(self._pops, client, settings, topic, queues, EVERYTHING, 0, 0, wait_ms, is_ordered=False)
        self._pops.begin(pop)
        return pop.result.addCallback(lambda _: any(queue.is_ready for queue in queues))

    def ack(self, group: str, name: str, handles: Iterable[ReceiptHandle]) -> Deferred[list[bool]]:
        """Acknowledge messages. The result tells for each handle whether it was valid."""
        self.check(group, name)
        results = []
        for handle in handles:
            if queue := self._queues.holder(group, name, handle):
                queue.remove(handle.offset)
            results.append(queue is not None)
        return self._once_saved(results)

    def change_invisibility(
        self, group: str, name: str, handle: ReceiptHandle, invisible_ms: int, keep_handle: bool = False
    ) -> Deferred[ReceiptHandle]:
        """Make a message visible that long from now. The result replaces the handle, unless that is kept."""
        check_invisibility(invisible_ms)
        queue = self._holder(group, name, handle)
        if not keep_handle:
            handle = handle._replace(token=new_token())
        queue.hide(handle.offset, self._now_ms() + invisible_ms, handle.token)
        return self._once_saved(handle)

    def retry_delay_ms(
        self, group: str, name: str, handle: ReceiptHandle, default_ms: int, retries_max: int | None
    ) -> int:
        """How long a failed message is to be invisible: as the group's retry policy says, if it has one.

        After its last attempt that is 0, so that the next pop makes it a dead letter.
        """
        lease, settings = self._holder(group, name, handle).leases.get(handle.offset), self._groups.settings.get(group)
        if lease is None or settings is None:
            return default_ms
        if lease.deliveries > settings.retries_max_for(retries_max):
            return 0
        if policy := settings.group_retry_policy.chosen:
            return min(policy.delay_ms(lease.deliveries - 1), INVISIBLE_MS_MAX)
        return default_ms

    async def dead_letter(self, group: str, name: str, handle: ReceiptHandle) -> None:
        """Give a message up at once, whatever attempts it has left."""
        partition = self._holder(group, name, handle).partition
        is_live = partition.stream.is_live(handle.offset)
        entries = await result_of(partition.read_at, [handle.offset] if is_live else [], 1)
        queue = self._holder(group, name, handle)
        if entries:
            queue.give_up(handle.offset, self._topics.convert(entries[0][1]))
        else:
            queue.remove(handle.offset)
        await self._once_saved(None)

    def is_pop_mode(self, group: str, name: str) -> bool:
        """Whether the members that ask the broker how to consume a topic are told to pop."""
        self.check(group, name)
        return self._groups.is_pop_mode(group, name)

    def set_mode(self, group: str, name: str, is_pop: bool) -> None:
        """Unlike the other changes, this doesn't wait for the disk."""
        self._rights.check_group(Right.CONFIGURE, group)
        self._rights.check_topic(Right.READ, name)
        if name.startswith(topic_names.RETRY_PREFIX):
            raise PreconditionFailedError("a retry topic is always pulled: set the mode of the topic itself")
        self._groups.set_mode(group, self._topics.find(name), is_pop)

    def review(self, client: GroupClient) -> None:
        """Refuse the waiting pops that the client's user could no longer make."""
        for pop in self._pops.of(client):
            try:
                self.check(pop.group, pop.topic.name)
            except AccessRefusedError as error:
                pop.fail(error)

    def cancel_all(self, client: GroupClient) -> None:
        for pop in self._pops.of(client):
            pop.result.cancel()

    def _open(
        self, client: GroupClient, group: str, name: str, index: int | None, from_first: bool, with_retries: bool
    ) -> list[PopQueue]:
        self.check(group, name)
        if group not in self._groups.settings:
            self._rights.check_group(Right.CONFIGURE, group)
        topic = self._topics.find(name)
        settings, live = self._groups.ensure(group), self._groups.members.consumer_groups.get(group)
        if not topic.settings.is_readable:
            raise AccessRefusedError(f"{topic} may not be read: change its perm with updateTopic")
        if not settings.consume_enable:
            raise AccessRefusedError(f"the group {group} may not consume: enable it with updateSubGroup")
        if live and (member := live.members.get(client)) and member.conflict:
            raise StaleSubscriptionError(member.conflict)
        partitions = topic.partitions if index is None else [topic.partition(index)]
        queues = self._queues.open(group, partitions, from_first)
        if with_retries and name != (retry_topic := topic_names.retry_topic(group)):
            queues += self._queues.open(group, self._topics.system_topic(retry_topic).partitions, from_first=True)
        return queues

    def _holder(self, group: str, name: str, handle: ReceiptHandle) -> PopQueue:
        self.check(group, name)
        if (queue := self._queues.holder(group, name, handle)) is None:
            raise InvalidHandleError
        return queue

    def _once_saved(self, value: T) -> Deferred[T]:
        result: Deferred[T] = Deferred()
        self._queues.when_saved(lambda: result.callback(value), result.errback)
        return result
