"""Clients' connections. A user sees and closes its own."""

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.guards import header
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, plain
from qmesh.admin.routing import Routes
from qmesh.broker import Connection
from qmesh.broker.connections import ChannelStatus

routes = Routes()

_REASON_CHARACTERS_MAX = 150


@routes.get("/api/connections", requires=authorization.login)
@routes.get("/api/vhosts/{vhost}/connections", requires=authorization.scope_of_vhost)
async def list_connections(call: Call, vhost: str | None = None) -> Reply:
    return await listing(
        call, views.visible_connections(call, vhost), lambda each: _describe(call, each), labels=_labels
    )


def _labels(connection: Connection) -> list[str]:
    given = [connection.properties.get(name) for name in ("connection_name", "product")]
    names = [plain(each)[:1000] for each in given if isinstance(each, str | bytes)]
    return [*names, connection.protocol, connection.user.name, connection.virtual_host]


@routes.get("/api/connections/{connection}", requires=authorization.own_or(authorization.monitoring))
def show_connection(call: Call, connection: str) -> object:
    return columns_of(call, _describe(call, call.broker.connections.get(connection)))


@routes.delete("/api/connections/{connection}", requires=authorization.own_or(authorization.administrator))
def close_connection(call: Call, connection: str) -> None:
    _close(call, call.broker.connections.get(connection))


@routes.get("/api/connections/username/{user}", requires=authorization.self_or(authorization.monitoring))
async def list_connections_of(call: Call, user: str) -> Reply:
    return await listing(call, _connections_of(call, user), lambda each: _describe(call, each))


@routes.delete("/api/connections/username/{user}", requires=authorization.self_or(authorization.administrator))
async def close_connections_of(call: Call, user: str) -> None:
    async for _ in call.node.mapped(_connections_of(call, user), lambda each: _close(call, each)):
        pass


def _connections_of(call: Call, user: str) -> list[Connection]:
    return [each for each in call.broker.connections if each.user.name == user]


def _close(call: Call, connection: Connection) -> None:
    reason = "".join(filter(str.isprintable, header(call.headers, "X-Reason") or ""))[:_REASON_CHARACTERS_MAX]
    connection.evict(reason or f"closed by {call.user.name!r} through the HTTP API")


def _state(call: Call, connection: Connection, statuses: list[ChannelStatus]) -> str:
    """As in RabbitMQ, `blocking` means that a publish would have to wait, and `blocked` that one does."""
    if not connection.channel.is_active:
        return "closing"
    if call.broker.alarm.blocked_reason is None:
        return "running"
    return "blocked" if any(each.is_blocked for each in statuses) else "blocking"


def _describe(call: Call, connection: Connection) -> views.Row:
    channel, statuses = connection.channel, [connection.channel_status(each) for each in connection.channels()]
    return {
        **views.connection_details(connection),
        "user": connection.user.name,
        "vhost": connection.virtual_host,
        "node": call.node.name,
        "type": "network",
        **plain(connection.negotiated),
        "protocol": connection.protocol,
        "state": _state(call, connection, statuses),
        "ssl": channel.local_address.scheme == "tls",
        "host": channel.local_address.host,
        "port": channel.local_address.port,
        "channels": connection.channel_count(),
        "messages_unacknowledged": sum([each.unacked_count for each in statuses]),
        "connected_at": connection.connected_ms,
        "recv_oct": channel.connection.bytes_read,
        "send_oct": channel.connection.bytes_written,
        "send_pend": channel.buffered_bytes,
        "client_properties": plain(connection.properties),
    }
