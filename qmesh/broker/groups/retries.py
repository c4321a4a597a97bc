"""Messages that a consumer failed: they come back through its group's retry topic, and end as dead letters."""

from typing import Final

from qmesh import topic_names
from qmesh.broker.groups.locks import QueueLocks
from qmesh.broker.groups.settings import GroupSettings
from qmesh.broker.messages.message import Message
from qmesh.broker.topics.codec import ORIGIN_MESSAGE_ID, RECONSUME_TIME, RETRY_TOPIC
from qmesh.broker.topics.topic import Topic
from qmesh.broker.topics.topics import Topics

_FIRST_RETRY_LEVEL: Final = 3


class Retries:
    """Stores failed messages again. A consumer's `retries_max` overrides its group's, unless it is None."""

    def __init__(self, topics: Topics, locks: QueueLocks) -> None:
        self._topics = topics
        self._locks = locks

    def send_back(
        self, group: GroupSettings, topic: Topic, message: Message, offset_id: str, level: int, retries_max: int | None
    ) -> None:
        """Store a copy of a failed message. A delay `level` of 0 backs off, and a negative one gives the message up."""
        topics, codec = self._topics, self._topics.codec
        if topics.is_orphan_retry(topic.name, message):
            return
        message = topics.convert(message)
        count = codec.retry_count(message)
        if level < 0 or _is_spent(group, count + 1, retries_max) or group.retry_queue_nums <= 0:
            name, due_ms = topic_names.dead_letter_topic(group.group_name), None
        else:
            name = topic_names.retry_topic(group.group_name)
            due_ms = topics.due_after(topics.level_delay_ms(level) if level else self.delay_ms(group, count))
        properties = {RETRY_TOPIC: topic.name, ORIGIN_MESSAGE_ID: offset_id} | codec.properties(message)
        self._writable(name).republish(0, codec.readdress(message, name, properties, count + 1), due_ms)
        if first_topic := topics.get(properties[RETRY_TOPIC]):
            first_topic.count_send_back(group.group_name, len(message.payload))

    def delay_ms(self, group: GroupSettings, retry_count: int) -> int:
        """The wait before a message's next retry: by the group's policy, or else by the broker's delay levels."""
        if policy := group.group_retry_policy.chosen:
            return policy.delay_ms(max(retry_count, 0))
        return self._topics.level_delay_ms(_FIRST_RETRY_LEVEL + retry_count)

    def give_up(self, group: str, topic: Topic, message: Message, attempts: int) -> None:
        """Store a popped message, which is in the topics' format, as a dead letter."""
        codec, name = self._topics.codec, topic_names.dead_letter_topic(group)
        properties = {RETRY_TOPIC: topic.name} | codec.properties(message)
        self._writable(name).republish(0, codec.readdress(message, name, properties, attempts))

    def resend(
        self,
        group: GroupSettings,
        topic: Topic,
        index: int,
        message: Message,
        due_ms: int | None,
        retries_max: int | None,
    ) -> tuple[int, int]:
        """Store what a consumer sends to its group's own topic, and return its partition's index and next offset.

        An ordered consumer retries by itself, and sends only what it has given up.
        """
        codec, count = self._topics.codec, self._topics.codec.retry_count(message)
        is_dead = _is_spent(group, count, retries_max) or self._locks.is_ordered(group.group_name)
        if is_dead and topic.name.startswith(topic_names.RETRY_PREFIX):
            topic, index, due_ms = self._writable(topic_names.dead_letter_topic(group.group_name)), 0, None
            copy = codec.readdress(message, topic.name, codec.properties(message), count)
        else:
            copy = message
        partition = topic.partition(index % topic.settings.partition_count)
        offset = partition.stream.next_offset
        topic.republish(partition.index, copy, due_ms)
        message.position = copy.position
        return partition.index, offset

    def replay(self, group: str, letter: Message) -> None:
        """Store a dead letter where only that group gets it, with a full set of retries."""
        letter, codec, name = self._topics.convert(letter), self._topics.codec, topic_names.retry_topic(group)
        properties = codec.properties(letter)
        properties.pop(RECONSUME_TIME, None)
        self._topics.system_topic(name).publish(0, codec.readdress(letter, name, properties, 0))

    def _writable(self, name: str) -> Topic:
        topic = self._topics.system_topic(name)
        topic.check_writable()
        return topic


def _is_spent(group: GroupSettings, retry_count: int, retries_max: int | None) -> bool:
    return retry_count > (group.retry_max_times if retries_max is None else retries_max)
