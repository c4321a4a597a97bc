"""Prometheus's text format, written straight from the core's counters, a slice at a time.

A client library builds objects for every sample, which for thousands of queues costs many times as much.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from qmesh import __version__
from qmesh.admin import needs
from qmesh.admin.api.overview import resident_bytes
from qmesh.admin.call import Call
from qmesh.admin.node import CHEAP_SLICE_ITEMS, Node
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes

routes = Routes()


class Family(NamedTuple):
    name: str
    help: str
    read: Callable[[Any], object]

    def head(self) -> bytes:
        kind = "counter" if self.name.endswith("_total") else "gauge"
        return f"# HELP qmesh_{self.name} {self.help}\n# TYPE qmesh_{self.name} {kind}\n".encode()


_BROKER = [
    Family("published_total", "Messages that clients published.", attrgetter("traffic.published")),
    Family("delivered_total", "Messages given to consumers.", attrgetter("traffic.delivered")),
    Family("settled_total", "Messages that left a queue for good.", attrgetter("traffic.settled")),
    Family("connections", "Clients that are logged in.", lambda broker: len(broker.connections)),
    Family("connections_opened_total", "Clients that have logged in.", attrgetter("connections.opened_count")),
    Family("delayed_messages", "Messages that wait for their time.", attrgetter("timers.stream.live_count")),
    Family("open_transactions", "Half messages with no verdict.", lambda broker: len(broker.half_messages.pending)),
    Family("disk_free_bytes", "Free space where the data is.", attrgetter("store.free_bytes")),
    Family("disk_reserve_bytes", "Publishers stop when less is free.", attrgetter("store.reserve_bytes")),
    Family("disk_failed", "1 once the disk has failed.", lambda broker: int(broker.store.failure is not None)),
    Family("publishers_blocked", "1 while publishing is refused.", lambda broker: int(broker.gate.refusal is not None)),
    Family("resident_memory_bytes", "Of the process.", lambda _: resident_bytes() or "NaN"),
]
_QUEUE = [
    Family("queue_messages_ready", "Messages that wait for a consumer.", attrgetter("waiting_count")),
    Family("queue_messages_unacknowledged", "Messages that consumers hold.", attrgetter("unsettled_count")),
    Family("queue_bytes", "What a queue holds of the log.", attrgetter("stored_bytes")),
    Family("queue_consumers", "Consumers of a queue.", lambda queue: len(queue.subscriptions)),
    Family("queue_published_total", "Messages that joined a queue.", attrgetter("published")),
    Family("queue_delivered_total", "Messages given to a queue's consumers.", attrgetter("delivered")),
    Family("queue_settled_total", "Messages that left a queue for good.", attrgetter("settled")),
]
_TOPIC = [
    Family("topic_messages", "Messages that a topic keeps.", attrgetter("message_count")),
    Family("topic_bytes", "What a topic holds of the log.", attrgetter("stored_bytes")),
    Family(
        "topic_published_total", "Messages that joined a topic.", lambda topic: sum(p.end for p in topic.partitions)
    ),
]
_READER = [
    Family("group_lag", "Messages of a topic that a group has still to pass.", lambda pair: pair[0].lag(pair[1]))
]
_BUILD = [Family("build_info", "Always 1.", lambda _: 1)]


@routes.get("/metrics", needs=needs.monitoring)
def metrics(call: Call) -> Reply:
    return Reply(_scrape(call.node), "text/plain; version=0.0.4; charset=utf-8")


async def _scrape(node: Node) -> AsyncGenerator[bytes, None]:
    broker = node.broker
    readers = [(topic, group) for topic in broker.topics for group in topic.cursors]
    subjects: list[tuple[list[Family], Iterable[Any], Callable[[Any], str]]] = [
        (_BUILD, [node], lambda _: f'{{version="{__version__}",broker="{_escaped(node.name)}"}}'),
        (_BROKER, [broker], lambda _: ""),
        (_QUEUE, broker.queues(), lambda q: f'{{vhost="{_escaped(q.virtual_host.name)}",queue="{_escaped(q.name)}"}}'),
        (_TOPIC, broker.topics, lambda topic: f'{{topic="{_escaped(topic.name)}"}}'),
        (_READER, readers, lambda pair: f'{{topic="{_escaped(pair[0].name)}",group="{_escaped(pair[1])}"}}'),
    ]
    for families, things, label in subjects:
        slices = [(some, list(map(label, some))) async for some in node.slices(list(things), CHEAP_SLICE_ITEMS)]
        for piece in _pieces(families, slices):
            yield piece  # the connection lets the loop turn after each


def _pieces(families: Iterable[Family], slices: Sequence[tuple[list[Any], list[str]]]) -> Iterator[bytes]:
    for family in families:
        lead, name = family.head(), f"qmesh_{family.name}"
        for things, labels in slices:
            values = map(family.read, things)
            yield (
                lead
                + "".join([f"{name}{label} {value}\n" for label, value in zip(labels, values, strict=True)]).encode()
            )
            lead = b""


def _escaped(text: str) -> str:
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
