"""The disk usage of each queue and topic, of the delayed messages and of the open transactions."""

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from qmesh.broker.queues.interfaces import IQueue
from qmesh.broker.runtime.timers import Timers
from qmesh.broker.topics.half_messages import HalfMessages
from qmesh.broker.topics.topic import Topic
from qmesh.topic_names import TOPIC_HOST


class DiskUsage(msgspec.Struct, frozen=True):
    kind: Literal["queue", "topic", "delayed", "transactions"]
    bytes: int
    """About how much of the log. A message that several hold counts for its share in each."""
    messages: int
    vhost: str | None = None
    name: str | None = None
    group: str | None = None
    """A topic's slowest."""
    queue_type: str | None = None

    @property
    def cure(self) -> str:
        """What frees the space, in words that go before its name. Consuming frees nothing of a stream."""
        return "limit (with a max-age policy) or delete" if self.queue_type == "stream" else "consume or delete"

    def __str__(self) -> str:
        if self.kind == "queue":
            return f"queue {self.name!r} in vhost {self.vhost!r}"
        if self.kind == "topic":
            reader = "with no group reading it" if self.group is None else f"waiting for group {self.group!r}"
            return f"topic {self.name!r}, {reader}"
        return "delayed messages" if self.kind == "delayed" else "open transactions"


def disk_usage(
    queues: Iterable[IQueue], topics: Iterable[Topic], timers: Timers, half_messages: HalfMessages
) -> Iterator[DiskUsage]:
    for queue in list(queues):
        stats, host, type = queue.stats(), queue.virtual_host.name, queue.arguments.queue_type
        yield DiskUsage("queue", stats.stored_bytes, stats.waiting + stats.unsettled, host, queue.name, queue_type=type)
    for topic in list(topics):
        slowest = max(topic.cursors, key=topic.lag, default=None)
        yield DiskUsage("topic", topic.stored_bytes, topic.message_count, TOPIC_HOST, topic.name, slowest)
    yield DiskUsage("delayed", timers.stream.live_bytes, timers.stream.live_count)
    yield DiskUsage("transactions", half_messages.stream.live_bytes, len(half_messages.pending))
