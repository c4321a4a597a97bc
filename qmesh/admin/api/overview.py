"""The broker as a whole."""

from qmesh import __version__
from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.paging import columns_of
from qmesh.admin.routing import Routes
from qmesh.admin.statistics import CHURN_COUNTERS, CLIENT_COUNTERS, Statistics, lengths_of
from qmesh.broker import IQueue
from qmesh.broker.runtime.history import DAY_MS, HOUR_MS
from qmesh.protocols.amqp.identity import RABBITMQ_VERSION

routes = Routes()

_LONGEST_MAX = 100


@routes.get("/api/overview", requires=authorization.login)
async def overview(call: Call) -> object:
    """The totals are of what the user sees."""
    node, hosts = call.node, views.visible_hosts(call)
    queues, exchanges = await views.visible_queues(call, hosts), await views.visible_exchanges(call, hosts)
    total, longest = await views.survey(call, queues, call.number("longest", 0, most=_LONGEST_MAX))
    connections = views.visible_connections(call)
    sees_all = authorization.sees_all(call.user)
    topic_count = len(call.broker.topics) if sees_all else sum(each.topic is not None for each in exchanges)
    listeners = [
        {
            "node": node.name,
            "protocol": views.protocol_of(listener, at),
            "ip_address": at.host,
            "port": at.port,
            "tls": at.scheme == "tls",
        }
        for listener, at in node.listeners()
        if at.port
    ]
    statistics, traffic = Statistics(call, DAY_MS if sees_all else HOUR_MS), call.broker.traffic
    if sees_all:
        newer = {"publish": traffic.published, "deliver_get": traffic.delivered, **lengths_of(total)}
        figures = statistics.read(call.broker.message_stats, **newer)
    else:
        figures = await statistics.sum_queues(queues)
    whole = {
        "product_name": "qmesh",
        "product_version": __version__,
        "rabbitmq_version": RABBITMQ_VERSION,
        "management_version": RABBITMQ_VERSION,
        "rates_mode": "basic",
        "disable_stats": False,
        "enable_queue_totals": False,
        "is_op_policy_updating_enabled": True,
        "default_queue_type": "classic",
        "cluster_name": node.cluster,
        "cluster_tags": {},
        "node_tags": {},
        "node": node.name,
        "uptime": node.uptime_ms,
        "blocked": views.why_blocked(call),
        "exchange_types": views.exchange_types(call.broker),
        "listeners": listeners,
        "message_stats": statistics.counters(figures, CLIENT_COUNTERS),
        "queue_totals": statistics.lengths(figures),
        "object_totals": {
            "connections": len(connections),
            "channels": sum(connection.channel_count() for connection in connections),
            "consumers": total.consumers,
            "exchanges": len(exchanges),
            "queues": len(queues),
            "topics": topic_count,
        },
    }
    if sees_all:
        whole["churn_rates"] = statistics.counters(figures, CHURN_COUNTERS)
    if "longest" in call.query:
        whole["longest_queues"] = [_outline(queue) for queue in longest]
    return columns_of(call, whole)


@routes.get("/api/cluster-name", requires=authorization.login)
def cluster_name(call: Call) -> object:
    return {"name": call.node.cluster}


@routes.post("/api/rebalance/queues", requires=authorization.administrator)
def rebalance_queues(call: Call) -> None:
    """There is nothing to move, since one node serves every queue."""


def _outline(queue: IQueue) -> views.Row:
    stats = queue.stats()
    place = {"name": queue.name, "vhost": queue.virtual_host.name}
    return {**place, "consumers": stats.consumers, **views.message_counts(stats)}
