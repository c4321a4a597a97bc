"""The broker as a whole, and its virtual hosts."""

import os
import time
from pathlib import Path

from qmesh import __version__
from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import VirtualHostDeclaration
from qmesh.admin.errors import not_found
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.admin.statistics import CLIENT_COUNTERS, Statistics, lengths_of
from qmesh.broker import IQueue, VirtualHost
from qmesh.broker.routing.exchange_types import exchange_type_names
from qmesh.broker.runtime.history import DAY_MS, HOUR_MS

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
            "protocol": listener + "/ssl" * (at.scheme == "tls"),
            "ip_address": at.host,
            "port": at.port,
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
        "rabbitmq_version": views.API_VERSION,
        "management_version": views.API_VERSION,
        "rates_mode": "basic",
        "cluster_name": node.cluster,
        "node": node.name,
        "uptime": _uptime_ms(call),
        "blocked": views.why_blocked(call),
        "exchange_types": [{"name": name, "enabled": True} for name in exchange_type_names(call.broker.plugins)],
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
    if "longest" in call.query:
        whole["longest_queues"] = [_outline(queue) for queue in longest]
    return columns_of(call, whole)


@routes.get("/api/cluster-name", requires=authorization.login)
def cluster_name(call: Call) -> object:
    return {"name": call.node.cluster}


@routes.get("/api/nodes", requires=authorization.monitoring)
async def list_nodes(call: Call) -> Reply:
    return await listing(call, [call.node], lambda _: _describe_node(call))


@routes.get("/api/nodes/{node}", requires=authorization.monitoring)
def show_node(call: Call, node: str) -> object:
    if node != call.node.name:
        raise not_found(f"no node {node!r}: each broker answers only for itself, and this one is {call.node.name!r}")
    return columns_of(call, _describe_node(call))


@routes.get("/api/vhosts", requires=authorization.login)
async def list_virtual_hosts(call: Call) -> Reply:
    rows = []
    async for some in call.node.slices(views.visible_hosts(call)):
        rows += [await _describe_host(call, host) for host in some]
    return await listing(call, rows, lambda row: row, name=lambda row: row["name"])


@routes.get("/api/vhosts/{vhost}", requires=authorization.scope_of_vhost)
async def show_virtual_host(call: Call, vhost: str) -> object:
    return columns_of(call, await _describe_host(call, call.broker.virtual_host(vhost)))


@routes.put("/api/vhosts/{vhost}", requires=authorization.administrator)
def add_virtual_host(call: Call, vhost: str) -> Reply:
    existed = vhost in call.broker.virtual_hosts
    call.json(VirtualHostDeclaration).apply(call.broker, vhost)
    return put_reply(existed)


@routes.delete("/api/vhosts/{vhost}", requires=authorization.administrator)
async def delete_virtual_host(call: Call, vhost: str) -> None:
    async for _ in call.node.slices(call.broker.empty_virtual_host(vhost)):
        pass
    call.broker.delete_virtual_host(vhost)


def _outline(queue: IQueue) -> views.Row:
    stats = queue.stats()
    place = {"name": queue.name, "vhost": queue.virtual_host.name}
    return {**place, "consumers": stats.consumers, **views.message_counts(stats)}


async def _describe_host(call: Call, host: VirtualHost) -> views.Row:
    statistics, queues = Statistics(call), await views.visible_queues(call, [host])
    if authorization.sees_all(call.user):
        total, _ = await views.survey(call, queues)
        figures = statistics.read(host.message_stats, **lengths_of(total))
    else:
        figures = await statistics.sum_queues(queues)
    counts = statistics.lengths(figures) | {"message_stats": statistics.counters(figures, CLIENT_COUNTERS)}
    return {**views.host_definition(host), "tracing": False, "cluster_state": {call.node.name: "running"}, **counts}


def _describe_node(call: Call) -> views.Row:
    store, member = call.broker.store, call.node.replication
    return {
        "name": call.node.name,
        "type": "disc",
        "running": True,
        "uptime": _uptime_ms(call),
        "os_pid": str(os.getpid()),
        "mem_used": resident_bytes(),
        "disk_free": store.free_bytes,
        "disk_free_limit": store.reserve_bytes,
        "disk_free_alarm": store.low_on_space,
        "partitions": [],
        **({"replica_set": member.status()} if member else {}),
    }


def resident_bytes() -> int | None:
    """Known only on Linux."""
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if status.exists() else None


def _uptime_ms(call: Call) -> int:
    return int((time.monotonic() - call.node.started_at) * 1000)
