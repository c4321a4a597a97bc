"""Clients' connections. A user sees and closes its own."""

from collections.abc import Iterable

from qmesh.admin import needs, views
from qmesh.admin.call import Call
from qmesh.admin.guards import header
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, plain
from qmesh.admin.routing import Routes
from qmesh.broker import Connection, Queue

routes = Routes()

_REASON_CHARACTERS_MAX = 150


@routes.get("/api/connections", needs=needs.login)
@routes.get("/api/vhosts/{vhost}/connections", needs=needs.sight_of_vhost)
async def list_connections(call: Call, vhost: str | None = None) -> Reply:
    return await listing(call, views.visible_connections(call, vhost), lambda each: _describe(call, each))


def _own_or(rule: needs.Rule) -> needs.Rule:
    def check(call: Call) -> None:
        if call.broker.connections.get(call.path["connection"]).user is not call.user:
            rule(call)

    return check


@routes.get("/api/connections/{connection}", needs=_own_or(needs.monitoring))
def show_connection(call: Call, connection: str) -> object:
    return columns_of(call, _describe(call, call.broker.connections.get(connection)))


@routes.delete("/api/connections/{connection}", needs=_own_or(needs.administrator))
def close_connection(call: Call, connection: str) -> None:
    reason = "".join(filter(str.isprintable, header(call.headers, "X-Reason") or ""))[:_REASON_CHARACTERS_MAX]
    call.broker.connections.get(connection).evict(reason or f"closed by {call.user.name!r} through the HTTP API")


async def consumer_rows(call: Call, queues: Iterable[Queue]) -> list[views.Row]:
    return []


def _describe(call: Call, connection: Connection) -> views.Row:
    channel = connection.channel
    return {
        "name": connection.name,
        "user": connection.user.name,
        "vhost": connection.virtual_host,
        "node": call.node.name,
        "type": "network",
        "protocol": connection.protocol,
        "state": "running" if channel.is_active else "closing",
        "ssl": channel.local_address.scheme == "tls",
        "host": channel.local_address.host,
        "port": channel.local_address.port,
        "peer_host": channel.remote_address.host,
        "peer_port": channel.remote_address.port,
        "channels": connection.channel_count(),
        "connected_at": connection.connected_ms,
        "recv_oct": channel.connection.bytes_read,
        "send_oct": channel.connection.bytes_written,
        "send_pend": channel.buffered_bytes,
        "client_properties": plain(connection.properties),
    }
