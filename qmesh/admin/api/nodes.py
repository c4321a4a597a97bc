"""This broker's process. Each broker answers only for itself."""

import os

from qmesh import platforms
from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.errors import not_found
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.admin.statistics import CHURN_COUNTERS, Statistics
from qmesh.protocols.amqp.identity import RABBITMQ_VERSION

routes = Routes()


@routes.get("/api/nodes", requires=authorization.monitoring)
async def list_nodes(call: Call) -> Reply:
    return await listing(call, [call.node], lambda _: _describe(call))


@routes.get("/api/nodes/{node}", requires=authorization.monitoring)
def show_node(call: Call, node: str) -> object:
    check_node(call, node)
    return columns_of(call, _describe(call))


def check_node(call: Call, name: str) -> None:
    if name != call.node.name:
        raise not_found(f"no node {name!r}: each broker answers only for itself, and this one is {call.node.name!r}")


def _describe(call: Call) -> views.Row:
    broker, member, statistics = call.broker, call.node.replication, Statistics(call)
    return {
        "name": call.node.name,
        "type": "disc",
        "running": True,
        "being_drained": False,
        "rabbitmq_version": RABBITMQ_VERSION,
        "rates_mode": "basic",
        "uptime": call.node.uptime_ms,
        "os_pid": str(os.getpid()),
        "processors": os.cpu_count(),
        "mem_used": platforms.resident_bytes(),
        "mem_alarm": broker.alarm.memory.shortage is not None,
        "fd_used": platforms.open_files(),
        "fd_total": platforms.open_files_max() or None,
        "disk_free": broker.store.free_bytes,
        "disk_free_limit": broker.store.reserve_bytes,
        "disk_free_alarm": broker.store.low_on_space,
        "partitions": [],
        "exchange_types": views.exchange_types(broker),
        **statistics.counters(statistics.read(broker.message_stats), CHURN_COUNTERS),
        **({"replica_set": member.status()} if member else {}),
    }
