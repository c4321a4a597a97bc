"""Blocking reads and writes of a bus's topics, from outside any consumer group."""

import time
from collections.abc import Callable, Iterable, Iterator

from qmesh.bus_names import MARKER
from qmesh.client import Admin, ClientError, Message, MessageQueue, Producer, ReceivedMessage
from qmesh.events.errors import BackendError, ErrorTranslator
from qmesh.net import NetError

TIMEOUT_SECONDS = 10.0
POLL_SECONDS = 0.01

backend_errors = ErrorTranslator((ClientError, NetError))


class Topics:
    def __init__(self, admin: Admin, producer: Producer) -> None:
        self.admin = admin
        self._producer = producer

    def queues(self, *topics: str) -> list[MessageQueue]:
        return [queue for found in [self.admin.queues(topic) for topic in topics] for queue in found.result()]

    def ends(self, queues: Iterable[MessageQueue]) -> dict[MessageQueue, int]:
        asked = {queue: self.admin.max_offset(queue) for queue in queues}
        return {queue: end.result() for queue, end in asked.items()}

    def read(
        self, queue: MessageQueue, start: int, end: int, tags: str = "*", page: int = 32
    ) -> Iterator[ReceivedMessage]:
        while start < end:
            messages, following = self.admin.read(queue, start, tags, page).result()
            yield from (message for message in messages if message.offset < end)
            if following <= start:
                raise BackendError(f"{queue} stops at {start} though it reported {end}: was the topic deleted?")
            start = following

    def create(self, topic: str) -> None:
        """Have a missing topic made, by sending to it, which needs no administrator's rights."""
        if not self.queues(topic):
            self._producer.send(Message(topic, b"-", tag=MARKER))
            _wait_for(lambda: self.queues(topic), f"no route to the new topic {topic}")

    def send(self, message: Message, queue: MessageQueue | None) -> None:
        self._producer.send(message, queue=queue)

    def send_visibly(self, messages: Iterable[tuple[Message, MessageQueue]]) -> None:
        """Send, and wait until readers can see it. Apache's broker answers first and indexes afterwards."""
        ends: dict[MessageQueue, int] = {}
        for queue, sent in [(queue, self._producer.send_async(message, queue=queue)) for message, queue in messages]:
            ends[queue] = max(ends.get(queue, 0), sent.result().offset + 1)
        _wait_for(lambda: all(end >= ends[queue] for queue, end in self.ends(ends).items()), "a stored message unseen")

    def catch_up(self, queues: Iterable[MessageQueue]) -> None:
        """Wait until readers can see all that these queues' brokers have stored. A broker indexes in order."""
        one_per_broker = {queue.broker_name: queue for queue in queues}
        self.send_visibly((Message(queue.topic, b"-", tag=MARKER), queue) for queue in one_per_broker.values())


def _wait_for(condition: Callable[[], object], problem: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BackendError(f"{problem} after {TIMEOUT_SECONDS:g} s: check the broker's log")
        time.sleep(POLL_SECONDS)
