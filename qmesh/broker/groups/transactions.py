"""Transactional sends: verdicts, and asking producers for those that don't come."""

from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from twisted.logger import Logger

from qmesh import topic_names
from qmesh.broker.groups.client import GroupClient
from qmesh.broker.groups.members import Members
from qmesh.broker.groups.rights import TopicRights
from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.context import Context
from qmesh.broker.runtime.scheduler import DelayedCall
from qmesh.broker.topics.codec import REAL_QUEUE_ID, REAL_TOPIC, UNIQUE_KEY
from qmesh.broker.topics.half_messages import Failed, HalfMessage, HalfMessages
from qmesh.broker.topics.topic import Topic
from qmesh.broker.topics.topics import DELAY_MS_MAX, Topics
from qmesh.logs import quoted

_log = Logger()


class Transactions:
    def __init__(self, context: Context, topics: Topics, half_messages: HalfMessages, members: Members) -> None:
        self._context = context
        self._scheduler = context.scheduler
        self._topics = topics
        self._halves = half_messages
        self._members = members
        self._interval_ms = int(1000 * context.settings.transaction_check_interval)
        self._calls: dict[int, DelayedCall] = {}
        self._senders: WeakValueDictionary[int, GroupClient] = WeakValueDictionary()
        """Only its sender can know that a transaction is still under way, so that one is asked while it answers."""

    def start(self) -> None:
        """Count those that were open before a restart toward quotas again."""
        for half in self._halves.pending.values():
            if topic := self._topics.get(half.topic):
                self._halves.charge(half, topic.quotas)

    def resume_checks(self) -> None:
        """For a listener that serves producers. Without one nobody could answer, so no check is spent.

        Producers need a heartbeat's time to come back after a restart, so the first check waits for that too.
        """
        for half in self._halves.pending.values():
            self._stop_checking(half)
            self._check_after(half, max(self._first_wait_ms(half), self._interval_ms + 1))

    def prepare(
        self, producer: GroupClient, group: str, topic: Topic, index: int, message: Message, check_after_ms: int | None
    ) -> HalfMessage:
        topic.admit(index, (message,))
        self._members.add_producer(producer, group)
        check_after_ms = None if check_after_ms is None or check_after_ms < 0 else min(check_after_ms, DELAY_MS_MAX)
        half = self._halves.prepare(message, group, topic.name, index, check_after_ms)
        self._halves.charge(half, topic.quotas)
        self._check_after(half, self._first_wait_ms(half))
        self._senders[half.position] = producer
        return half

    def end(self, half: HalfMessage, commit: bool | None, done: Callable[[None], None], failed: Failed) -> None:
        """Apply a verdict to an open transaction. None says that its producer doesn't know yet.

        `done` doesn't wait for the sync.
        """

        def place(message: Message) -> None:
            topic = self._topics.get(half.topic)
            if topic is None or self._topics.was_deleted_since(half.topic, half.position):
                self._give_up(half, "its topic was deleted before its commit", message)
            else:
                topic.republish(half.partition, message)
                self._stop_checking(half)
            done(None)

        def not_placed(error: Exception) -> None:
            self._report(half, error)
            failed(error)

        self._scheduler.awaited.discard(half.position)
        if commit:
            self._halves.commit(half, place, not_placed)
            return
        if commit is not None:
            self._halves.roll_back(half)
            self._stop_checking(half)
        done(None)

    def _give_up(self, half: HalfMessage, reason: str, message: Message) -> None:
        codec, name = self._topics.codec, topic_names.UNSETTLED_TOPIC
        message = self._topics.convert(message)
        properties = codec.properties(message) | {REAL_TOPIC: half.topic, REAL_QUEUE_ID: str(half.partition)}
        copy = codec.readdress(message, name, properties, codec.retry_count(message))
        self._topics.system_topic(name).republish(0, copy)
        self._stop_checking(half)
        _log.warn(
            "The transactional message {key} of the group {half.group} for the topic {half.topic} is kept in the "
            "topic {kept_in}, since {reason}",
            key=quoted(properties.get(UNIQUE_KEY)),
            half=half,
            kept_in=name,
            reason=reason,
        )

    def _first_wait_ms(self, half: HalfMessage) -> int:
        default_ms = int(1000 * self._context.settings.transaction_check_after)
        age_ms = max(self._scheduler.now_ms() - half.time_ms, 0)
        return (default_ms if half.check_after_ms is None else half.check_after_ms) - age_ms

    def _check_after(self, half: HalfMessage, delay_ms: int) -> None:
        self._calls[half.position] = self._scheduler.call_later(delay_ms, partial(self._check, half.position))

    def _stop_checking(self, half: HalfMessage) -> None:
        self._scheduler.awaited.discard(half.position)
        self._senders.pop(half.position, None)
        if call := self._calls.pop(half.position, None):
            call.cancel()

    def _check(self, position: int) -> None:
        half = self._halves.pending[position]
        failed = partial(self._report, half)
        if position in self._scheduler.awaited:  # The last check got no answer.
            self._stop_checking(half)
        self._check_after(half, self._interval_ms)
        if half.check_count >= self._context.settings.transaction_checks_max:
            reason = f"{half.check_count} checks brought no verdict"
            self._halves.commit(half, partial(self._give_up, half, reason), failed)
            return
        if self._context.alarm.blocked_reason is None:  # On a full disk a commit can fail through no producer's fault.
            self._halves.count_check(half)
        if self._members.producers(half.group):
            self._halves.read(half, partial(self._ask, half), failed)

    def _ask(self, half: HalfMessage, message: Message | None) -> None:
        """Anyone may join a producer group, so only those who could have sent the message get to see it."""
        producers = self._members.producers(half.group)
        producers = [each for each in producers if each.is_reading and TopicRights(each.user).may_write(half.topic)]
        if message is not None and producers:
            self._scheduler.awaited.add(half.position)
            sender = self._senders.get(half.position)
            asked = sender if sender and sender in producers else producers[half.check_count % len(producers)]
            asked.check_transaction(half, self._topics.convert(message))

    def _report(self, half: HalfMessage, error: Exception) -> None:
        _log.error("A transaction for the topic {half.topic} stays open: {error}", half=half, error=error)
