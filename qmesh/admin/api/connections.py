"""Clients' connections. A user sees and closes its own."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from operator import itemgetter

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.guards import header
from qmesh.admin.node import SLICE_ITEMS
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, plain
from qmesh.admin.routing import Routes
from qmesh.broker import BaseConsumer, Connection, IQueue, NotFoundError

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


def _own_or(rule: authorization.Rule) -> authorization.Rule:
    def check(call: Call) -> None:
        with suppress(NotFoundError):  # The refusal is the same whether or not it exists.
            if call.broker.connections.get(call.path["connection"]).user is call.user:
                return
        rule(call)

    return check


@routes.get("/api/connections/{connection}", requires=_own_or(authorization.monitoring))
def show_connection(call: Call, connection: str) -> object:
    return columns_of(call, _describe(call, call.broker.connections.get(connection)))


@routes.delete("/api/connections/{connection}", requires=_own_or(authorization.administrator))
def close_connection(call: Call, connection: str) -> None:
    reason = "".join(filter(str.isprintable, header(call.headers, "X-Reason") or ""))[:_REASON_CHARACTERS_MAX]
    call.broker.connections.get(connection).evict(reason or f"closed by {call.user.name!r} through the HTTP API")


@routes.get("/api/channels", requires=authorization.login)
@routes.get("/api/connections/{connection}/channels", requires=_own_or(authorization.monitoring))
async def list_channels(call: Call, connection: str | None = None) -> Reply:
    wanted = views.visible_connections(call) if connection is None else [call.broker.connections.get(connection)]
    rows = [
        _describe_channel(call, each, number)
        | {"vhost": each.virtual_host, "consumer_count": len(consumers), "connection_details": _peer(each)}
        async for each, number, consumers in _channels(call, wanted)
    ]
    return await listing(call, rows, dict, name=itemgetter("name"))


@routes.get("/api/consumers", requires=authorization.login)
@routes.get("/api/consumers/{vhost}", requires=authorization.scope_of_vhost)
async def list_consumers(call: Call, vhost: str | None = None) -> Reply:
    return await listing(call, await consumer_rows(call, vhost), dict, name=lambda row: row["queue"]["name"])


async def consumer_rows(call: Call, vhost: str | None, queue: IQueue | None = None) -> list[views.Row]:
    """The consumers of the connections that the user sees."""
    return [
        {
            "consumer_tag": each.tag,
            "queue": {"name": each.queue.name, "vhost": connection.virtual_host},
            "exclusive": each.subscription.exclusive,
            "ack_required": not each.auto_ack,
            "prefetch_count": each.prefetch_count,
            "messages_unacknowledged": each.unacked_count,
            "throttled": each.subscription.is_throttled,
            "channel_details": _peer(connection)
            | _describe_channel(call, connection, number)
            | {"connection_name": connection.name},
        }
        async for connection, number, consumers in _channels(call, views.visible_connections(call, vhost))
        for each in consumers
        if not each.subscription.is_browser and queue in (None, each.queue)
    ]


async def _channels(
    call: Call, connections: list[Connection]
) -> AsyncGenerator[tuple[Connection, int, Sequence[BaseConsumer]], None]:
    work = 0
    for connection in connections:
        work += 1
        for number, consumers in connection.channels().items():
            yield connection, number, consumers
            work += 1 + len(consumers)
        if work >= SLICE_ITEMS:
            work = 0
            await call.node.yield_to_loop()


def _describe_channel(call: Call, connection: Connection, number: int) -> views.Row:
    name = f"{connection.name} ({number})"
    return {"name": name, "number": number, "node": call.node.name, "user": connection.user.name}


def _peer(connection: Connection) -> views.Row:
    peer = connection.channel.remote_address
    return {"name": connection.name, "peer_host": peer.host, "peer_port": peer.port}


def _describe(call: Call, connection: Connection) -> views.Row:
    channel = connection.channel
    return {
        **_peer(connection),
        "user": connection.user.name,
        "vhost": connection.virtual_host,
        "node": call.node.name,
        "type": "network",
        "protocol": connection.protocol,
        "state": "running" if channel.is_active else "closing",
        "ssl": channel.local_address.scheme == "tls",
        "host": channel.local_address.host,
        "port": channel.local_address.port,
        "channels": connection.channel_count(),
        "connected_at": connection.connected_ms,
        "recv_oct": channel.connection.bytes_read,
        "send_oct": channel.connection.bytes_written,
        "send_pend": channel.buffered_bytes,
        "client_properties": plain(connection.properties),
    }
