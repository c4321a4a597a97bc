"""Prometheus's text format, written straight from the core's counters, a slice at a time.

A client library builds objects for every sample, which for thousands of queues costs many times as much.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from qmesh import __version__
from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.node import CHEAP_SLICE_ITEMS, Node
from qmesh.admin.replication import METRICS_TYPE, metrics_text
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker import Broker, Topic
from qmesh.broker.queues.interfaces import QueueStats
from qmesh.broker.runtime.quotas import Quota
from qmesh.platforms import resident_bytes

routes = Routes()


class Family(NamedTuple):
    name: str
    help: str
    read: Callable[[Any], int]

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
    Family("memory_budget_bytes", "What connections may hold in memory.", attrgetter("alarm.memory.limit_bytes")),
    Family("memory_budget_used_bytes", "What connections hold in memory.", attrgetter("alarm.memory.used_bytes")),
    Family(
        "memory_alarm",
        "1 while large messages wait for memory.",
        lambda broker: int(bool(broker.alarm.memory.shortage)),
    ),
    Family(
        "publishers_blocked",
        "1 while publishing is refused.",
        lambda broker: int(broker.alarm.blocked_reason is not None),
    ),
]
_QUEUE = [
    Family("queue_messages_ready", "Messages that wait for a consumer.", attrgetter("waiting")),
    Family("queue_messages_unacknowledged", "Messages that consumers hold.", attrgetter("unsettled")),
    Family("queue_bytes", "What a queue holds of the log.", attrgetter("stored_bytes")),
    Family("queue_consumers", "Consumers of a queue.", attrgetter("consumers")),
    Family("queue_consumers_throttled", "Consumers that wait for holding too much.", attrgetter("throttled_consumers")),
    Family("queue_published_total", "Messages that joined a queue.", attrgetter("published")),
    Family("queue_delivered_total", "Messages given to a queue's consumers.", attrgetter("delivered")),
    Family("queue_settled_total", "Messages that left a queue for good.", attrgetter("settled")),
]
_TOPIC = [
    Family("topic_messages", "Messages that a topic keeps.", attrgetter("message_count")),
    Family("topic_bytes", "What a topic holds of the log.", attrgetter("stored_bytes")),
    Family("topic_published_total", "Messages that joined a topic.", attrgetter("published_count")),
]
_QUOTA = [
    Family("quota_limit", "A limit of a user or a vhost.", lambda pair: pair[0].limits.get(pair[1], -1)),
    Family("quota_used", "What counts toward that limit.", lambda pair: pair[0].used(pair[1])),
    Family("quota_refusals_total", "Requests that it refused.", lambda pair: pair[0].refusal_counts[pair[1]]),
]
_READER = [Family("group_lag", "Messages of a topic that a group has still to pass.", int)]
_HANDLER = [
    Family("handler_lag", "Events of a bus that a handler has still to pass.", attrgetter("lag")),
    Family("handler_dead_letters", "Events that a bus's handler has given up on.", attrgetter("dead_letters")),
]
_MEMORY = [Family("resident_memory_bytes", "Of the process.", int)]
_BUILD = [Family("build_info", "Always 1.", lambda _: 1)]


@routes.get("/metrics", requires=authorization.monitoring)
def metrics(call: Call) -> Reply:
    return Reply(_scrape(call.node), METRICS_TYPE)


async def _scrape(node: Node) -> AsyncGenerator[bytes, None]:
    broker = node.broker
    handlers = await node.bus_handlers.all()
    topics = list(broker.topics)
    subjects: list[tuple[list[Family], Iterator[tuple[str, Any]]]] = [
        (_BUILD, iter([(f'{{version="{__version__}",broker="{_escaped(node.name)}"}}', None)])),
        (_BROKER, iter([("", broker)])),
        (_MEMORY, (("", size) for size in [resident_bytes()] if size)),
        (_QUEUE, _queues(broker)),
        (_TOPIC, ((f'{{topic="{_escaped(topic.name)}"}}', topic) for topic in topics)),
        (_READER, _lags(topics)),
        (_QUOTA, _limits(broker)),
        (_HANDLER, ((f'{{bus="{_escaped(each.bus)}",handler="{_escaped(each.name)}"}}', each) for each in handlers)),
    ]
    if node.replication is not None:
        yield metrics_text(node.replication.status())
    for families, labelled in subjects:
        slices = [
            (_lines(label for label, _ in some), [thing for _, thing in some])
            async for some in node.slices(labelled, CHEAP_SLICE_ITEMS)
        ]
        for family in families:
            head, name = family.head(), f"qmesh_{family.name}".encode()
            for lines, things in slices:  # the connection lets the loop turn after each piece
                yield head + name.join(lines) % tuple(map(family.read, things))
                head = b""


def _queues(broker: Broker) -> Iterator[tuple[str, QueueStats]]:
    for host in list(broker.virtual_hosts.values()):
        start = f'{{vhost="{_escaped(host.name)}",queue="'
        for queue in list(host.queues.values()):
            yield f'{start}{_escaped(queue.name)}"}}', queue.stats()


def _lags(topics: list[Topic]) -> Iterator[tuple[str, int]]:
    for topic in topics:
        for group in list(topic.cursors):
            yield f'{{topic="{_escaped(topic.name)}",group="{_escaped(group)}"}}', topic.lag(group)


def _limits(broker: Broker) -> Iterator[tuple[str, tuple[Quota, str]]]:
    for quota in broker.quotas.limited():
        for limit in quota.limits:
            yield f'{{kind="{quota.kind}",name="{_escaped(quota.name)}",limit="{limit}"}}', (quota, limit)


def _lines(labels: Iterable[str]) -> list[bytes]:
    """The pieces that make a `%` template for a family's values, once they are joined by its name."""
    return [b"", *(f"{each.replace('%', '%%')} %d\n".encode() for each in labels)]


def _escaped(text: str) -> str:
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
