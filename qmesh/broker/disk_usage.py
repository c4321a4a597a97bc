"""What holds the disk."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import attrs

from qmesh.broker.routing.topic_exchange import TOPIC_HOST

if TYPE_CHECKING:
    from qmesh.broker.broker import Broker


@attrs.frozen
class DiskUsage:
    kind: Literal["queue", "topic", "delayed", "transactions"]
    bytes: int
    """About how much of the log. A message that several hold counts for its share in each."""
    messages: int
    vhost: str | None = None
    name: str | None = None
    group: str | None = None
    """A topic's slowest."""

    def __str__(self) -> str:
        if self.kind == "queue":
            return f"queue {self.name!r} in vhost {self.vhost!r}"
        if self.kind == "topic":
            reader = "with no group reading it" if self.group is None else f"waiting for group {self.group!r}"
            return f"topic {self.name!r}, {reader}"
        return "delayed messages" if self.kind == "delayed" else "open transactions"


def disk_usage(broker: Broker) -> Iterator[DiskUsage]:
    """In no order, and some hold nothing. The broker may change between one and the next."""
    for queue in list(broker.queues()):
        stats = queue.stats()
        yield DiskUsage(
            "queue", stats.stored_bytes, stats.waiting + stats.unsettled, queue.virtual_host.name, queue.name
        )
    for topic in list(broker.topics):
        slowest = max(topic.cursors, key=topic.lag, default=None)
        yield DiskUsage("topic", topic.stored_bytes, topic.message_count, TOPIC_HOST, topic.name, slowest)
    yield DiskUsage("delayed", broker.timers.stream.live_bytes, broker.timers.stream.live_count)
    yield DiskUsage("transactions", broker.half_messages.stream.live_bytes, len(broker.half_messages.pending))
