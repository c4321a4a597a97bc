"""Dead letters in a topic, where nothing can be deleted.

A letter is removed by a tombstone, later in the same queue. A consumer group with no members keeps its offset at each
queue's first live letter: that is where a listing starts, and a qmesh broker reclaims nothing from there on.
"""

import heapq
from collections.abc import Iterator, Sequence

import msgspec

from qmesh.bus_names import ABOUT, LETTER, TOMBSTONE
from qmesh.client import Message, MessageQueue, ReceivedMessage
from qmesh.events.backends.rocketmq.topics import Topics
from qmesh.events.envelopes import DeadLetter, Envelope


class DeadLetterTopic:
    def __init__(self, topic: str, topics: Topics) -> None:
        self._topic = self._group = topic
        self._topics = topics

    def message(self, envelope: Envelope, error: str) -> Message:
        # JSON escapes the control characters that separate a message's properties.
        about = {"handler": envelope.handler, "type": envelope.type, "attempts": envelope.failures, "error": error}
        return Message(self._topic, envelope.body, tag=LETTER, properties={ABOUT: msgspec.json.encode(about).decode()})

    def letters(self) -> Iterator[DeadLetter]:
        ends = self._topics.ends(self._topics.queues(self._topic))
        by_queue = [map(_dead_letter, self._live(queue, end)) for queue, end in ends.items()]
        return heapq.merge(*by_queue, key=lambda letter: letter.time)

    def discard(self, letters: Sequence[DeadLetter]) -> None:
        tombstones = []
        for letter in letters:
            broker, queue_id, offset = letter.id.rsplit(":", 2)
            queue = MessageQueue(self._topic, broker, int(queue_id))
            tombstones.append((Message(self._topic, offset.encode(), tag=TOMBSTONE), queue))
        self._topics.send_visibly(tombstones)
        for queue, end in self._topics.ends({queue for _, queue in tombstones}).items():
            first = next(self._live(queue, end), None)
            self._topics.admin.commit_offset(self._group, queue, first.offset if first else end).result()

    def _live(self, queue: MessageQueue, end: int) -> Iterator[ReceivedMessage]:
        start = self._topics.admin.committed_offset(self._group, queue).result() or 0
        if not start:  # Without a committed offset, qmesh could reclaim letters that were merely listed.
            self._topics.admin.commit_offset(self._group, queue, 0).result()
        removed = {int(tombstone.body) for tombstone in self._topics.read(queue, start, end, TOMBSTONE)}
        return (message for message in self._topics.read(queue, start, end, LETTER) if message.offset not in removed)


def _dead_letter(message: ReceivedMessage) -> DeadLetter:
    place = f"{message.queue.broker_name}:{message.queue.queue_id}:{message.offset}"
    return DeadLetter(
        place, time=message.stored_at, body=message.body, **msgspec.json.decode(message.properties[ABOUT])
    )
