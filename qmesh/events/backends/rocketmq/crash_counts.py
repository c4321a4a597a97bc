"""Crash counts that outlive a worker. Each update is a message in one queue, and a key's latest update wins."""

import threading

from qmesh.bus_names import COUNT, CRASH_COUNT
from qmesh.client import Message, MessageQueue
from qmesh.events.backends.rocketmq.layout import int_property
from qmesh.events.backends.rocketmq.topics import Topics
from qmesh.events.errors import BackendError

UPDATES_READ_MAX = 1024
KEYS_MAX = 4096


class CrashCounts:
    """The latest crash count of each event. One is forgotten once many others have changed since."""

    def __init__(self, topic: str, topics: Topics) -> None:
        self._topic = topic
        self._topics = topics
        self._refreshing = threading.Lock()
        self._changing = threading.Lock()
        self._counts: dict[bytes, int] = {}
        self._queue: MessageQueue | None = None
        self._read_to = 0

    def refresh(self) -> None:
        """Read other workers' updates. Once for each assigned queue is enough, since its last owner has let it go."""
        with self._refreshing:
            if not (queues := self._topics.queues(self._topic)):
                raise BackendError(f"no broker has the topic {self._topic}: check that they are running")
            if queues[0] != self._queue:
                self._queue, self._read_to = queues[0], 0
            end = self._topics.admin.max_offset(queues[0]).result()
            for update in self._topics.read(
                queues[0], max(self._read_to, end - UPDATES_READ_MAX), end, CRASH_COUNT, page=256
            ):
                self._remember(update.body, int_property(update, COUNT))
            self._read_to = end

    def get(self, key: str) -> int:
        return self._counts.get(key.encode(), 0)

    def set(self, key: str, count: int) -> None:
        self._topics.send(Message(self._topic, key, tag=CRASH_COUNT, properties={COUNT: str(count)}), self._queue)
        self._remember(key.encode(), count)

    def _remember(self, key: bytes, count: int) -> None:
        with self._changing:
            self._counts.pop(key, None)
            if count:
                self._counts[key] = count
            if len(self._counts) > KEYS_MAX:
                del self._counts[next(iter(self._counts))]
