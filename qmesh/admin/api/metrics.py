"""The metrics for Prometheus: qmesh's own, and then those under RabbitMQ's names."""

from collections.abc import AsyncGenerator, Iterator
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import parse_qs

from qmesh import __version__
from qmesh.admin import authorization, rabbitmq_metrics
from qmesh.admin.call import Call
from qmesh.admin.node import CHEAP_SLICE_ITEMS, Node
from qmesh.admin.prometheus import Family, Subject, escaped, exposition, if_known
from qmesh.admin.replication import METRICS_TYPE, metrics_text
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker import Broker, IQueue, Topic, VirtualHost
from qmesh.broker.queues.interfaces import QueueStats
from qmesh.broker.runtime.quotas import Quota
from qmesh.platforms import resident_bytes

routes = Routes()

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
_READY_AGE = [Family("queue_oldest_ready_age_seconds", "Since its oldest waiting message was stored.", int)]
_UNACKNOWLEDGED_AGE = [Family("queue_oldest_unacknowledged_age_seconds", "Since its oldest open delivery.", int)]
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
_READER = [
    Family("group_lag", "Messages of a topic that a group has still to pass.", lambda pair: pair[0].lag(pair[1])),
    Family(
        "group_unacknowledged",
        "Messages that a group has popped and not acknowledged.",
        lambda pair: sum([partition.unacknowledged_by(pair[1]) for partition in pair[0].partitions]),
    ),
]
_HANDLER = [
    Family("handler_lag", "Events of a bus that a handler has still to pass.", attrgetter("lag")),
    Family("handler_dead_letters", "Events that a bus's handler has given up on.", attrgetter("dead_letters")),
]
_BUILD = [Family("build_info", "Always 1.", lambda _: 1)]


class _Queues(NamedTuple):
    """Each value comes with its queue's labels. A queue that has no such message has no age."""

    stats: list[tuple[str, QueueStats]]
    ready_ages: list[tuple[str, int]]
    unacknowledged_ages: list[tuple[str, int]]


@routes.get("/metrics", requires=authorization.monitoring)
def metrics(call: Call) -> Reply:
    return Reply(_scrape(call, per_object=False), METRICS_TYPE)


@routes.get("/metrics/per-object", requires=authorization.monitoring)
def per_object_metrics(call: Call) -> Reply:
    return Reply(_scrape(call, per_object=True), METRICS_TYPE)


@routes.get("/metrics/detailed", requires=authorization.monitoring)
def detailed_metrics(call: Call) -> Reply:
    """Each `family` and `vhost` adds to what is shown. A family that qmesh lacks adds nothing."""
    query = parse_qs(call.request.uri.partition(b"?")[2].decode())
    named = [each for name, each in rabbitmq_metrics.QUEUE_FAMILIES.items() if name in query.get("family", ())]
    hosts = [each for each in call.broker.virtual_hosts.values() if each.name in query.get("vhost", [each.name])]

    async def scrape() -> AsyncGenerator[bytes, None]:
        queues = (await _read_queues(call.node, hosts)).stats
        identity = rabbitmq_metrics.identity(call.node, "detailed")
        for prefix, subjects in ("rabbitmq_", identity), ("rabbitmq_detailed_", [(each, queues) for each in named]):
            async for piece in exposition(call.node, prefix, subjects):
                yield piece

    return Reply(scrape(), METRICS_TYPE)


async def _scrape(call: Call, per_object: bool) -> AsyncGenerator[bytes, None]:
    node, broker = call.node, call.broker
    queues, ready_ages, unacknowledged_ages = await _read_queues(node, list(broker.virtual_hosts.values()))
    limit, expiry = node.connection_limit, min(node.certificate_expiries().values(), default=None)
    handlers = await node.bus_handlers.all()
    topics = list(broker.topics)
    subjects: list[Subject] = [
        (_BUILD, iter([(f'{{version="{__version__}",broker="{escaped(node.name)}"}}', None)])),
        (_BROKER, iter([("", broker)])),
        if_known("resident_memory_bytes", "Of the process.", resident_bytes()),
        if_known("connections_max", "The limit that the data listeners share.", limit.most if limit else None),
        if_known("certificate_expiry_timestamp_seconds", "When a listener's certificate next expires.", expiry),
        (_QUEUE, queues),
        (_READY_AGE, ready_ages),
        (_UNACKNOWLEDGED_AGE, unacknowledged_ages),
        (_TOPIC, ((f'{{topic="{escaped(topic.name)}"}}', topic) for topic in topics)),
        (_READER, _readers(topics)),
        (_QUOTA, _limits(broker)),
        (_HANDLER, ((f'{{bus="{escaped(each.bus)}",handler="{escaped(each.name)}"}}', each) for each in handlers)),
    ]
    if node.replication is not None:
        yield metrics_text(node.replication.status())
    for prefix, some in ("qmesh_", subjects), ("rabbitmq_", await rabbitmq_metrics.subjects(call, queues, per_object)):
        async for piece in exposition(node, prefix, some):
            yield piece


async def _read_queues(node: Node, hosts: list[VirtualHost]) -> _Queues:
    read = _Queues([], [], [])
    async for some in node.slices(_labelled_queues(hosts), CHEAP_SLICE_ITEMS):
        for labels, queue in some:
            read.stats.append((labels, stats := queue.stats()))
            if stats.waiting or stats.unsettled:
                ages = queue.ages()
                if ages.waiting is not None:
                    read.ready_ages.append((labels, ages.waiting // 1000))
                if ages.unsettled is not None:
                    read.unacknowledged_ages.append((labels, ages.unsettled // 1000))
    return read


def _labelled_queues(hosts: list[VirtualHost]) -> Iterator[tuple[str, IQueue]]:
    for host in hosts:
        start = f'{{vhost="{escaped(host.name)}",queue="'
        for queue in list(host.queues.values()):
            yield f'{start}{escaped(queue.name)}"}}', queue


def _readers(topics: list[Topic]) -> Iterator[tuple[str, tuple[Topic, str]]]:
    for topic in topics:
        for group in list(topic.cursors):
            yield f'{{topic="{escaped(topic.name)}",group="{escaped(group)}"}}', (topic, group)


def _limits(broker: Broker) -> Iterator[tuple[str, tuple[Quota, str]]]:
    for quota in broker.quotas.limited():
        for limit in quota.limits:
            yield f'{{kind="{quota.kind}",name="{escaped(quota.name)}",limit="{limit}"}}', (quota, limit)
