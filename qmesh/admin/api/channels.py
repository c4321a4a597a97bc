"""The channels and consumers of the connections that a user sees. A session of AMQP 0-10 or 1.0 counts as a channel."""

from collections.abc import AsyncGenerator, Container, Iterable, Sequence
from itertools import filterfalse
from typing import NamedTuple

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.errors import not_found
from qmesh.admin.node import SLICE_ITEMS
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.admin.statistics import CLIENT_COUNTERS, Statistics
from qmesh.broker import BaseConsumer, Connection, IQueue

routes = Routes()


class ClientChannel(NamedTuple):
    connection: Connection
    number: int
    consumers: Sequence[BaseConsumer]

    @property
    def name(self) -> str:
        return f"{self.connection.name} ({self.number})"


@routes.get("/api/channels", requires=authorization.login)
@routes.get("/api/vhosts/{vhost}/channels", requires=authorization.scope_of_vhost)
@routes.get("/api/connections/{connection}/channels", requires=authorization.own_or(authorization.monitoring))
async def list_channels(call: Call, vhost: str | None = None, connection: str | None = None) -> Reply:
    wanted = _connections(call, vhost, connection)
    return await listing(call, [each async for each in channels_of(call, wanted)], lambda each: _describe(call, each))


@routes.get("/api/channels/{channel}", requires=authorization.own_or(authorization.monitoring))
def show_channel(call: Call, channel: str) -> object:
    connection = call.broker.connections.get(channel.rpartition(" (")[0])
    for number, consumers in connection.channels().items():
        if (found := ClientChannel(connection, number, consumers)).name == channel:
            details = [_describe_consumer(call, found, each) for each in consumers if _is_listed(each)]
            return columns_of(call, _describe(call, found) | {"consumer_details": details})
    raise not_found(f"no channel {channel!r}: it may have closed")


@routes.get("/api/consumers", requires=authorization.login)
@routes.get("/api/consumers/{vhost}", requires=authorization.scope_of_vhost)
@routes.get("/api/connections/{connection}/consumers", requires=authorization.own_or(authorization.monitoring))
async def list_consumers(call: Call, vhost: str | None = None, connection: str | None = None) -> Reply:
    rows = await consumer_rows(call, vhost, connection=connection)
    return await listing(call, rows, dict, name=lambda row: row["queue"]["name"])


def _connections(call: Call, vhost: str | None, name: str | None) -> list[Connection]:
    return views.visible_connections(call, vhost) if name is None else [call.broker.connections.get(name)]


async def consumer_rows(
    call: Call, vhost: str | None, queue: IQueue | None = None, connection: str | None = None
) -> list[views.Row]:
    return [
        _describe_consumer(call, channel, each)
        async for channel in channels_of(call, _connections(call, vhost, connection))
        for each in channel.consumers
        if _is_listed(each) and queue in (None, each.queue)
    ]


async def unacknowledged_without_consumer(call: Call, queue: IQueue) -> list[views.Row]:
    """The channels that hold messages of a queue which came by a get, or whose consumer was cancelled."""
    rows: list[views.Row] = []
    if queue.unsettled_count <= sum([each.unsettled_count for each in queue.subscriptions]):
        return rows
    consuming: Container[object] = queue.subscriptions
    async for channel in channels_of(call, views.visible_connections(call, queue.virtual_host.name)):
        status = channel.connection.channel_status(channel.number)
        if status.unacked_count > sum([each.unacked_count for each in channel.consumers]):
            count = 0
            async for some in call.node.slices(list(status.unacked), 10_000):
                count += sum([each.queue is queue and each.holder not in consuming for each in some])
        else:
            unlisted = filterfalse(_is_listed, channel.consumers)
            count = sum([each.unacked_count for each in unlisted if each.queue is queue])
        if count:
            rows.append({"channel_details": _details(call, channel), "messages_unacknowledged": count})
    return rows


async def channels_of(call: Call, connections: Iterable[Connection]) -> AsyncGenerator[ClientChannel, None]:
    work = 0
    for connection in connections:
        work += 1
        for number, consumers in connection.channels().items():
            yield ClientChannel(connection, number, consumers)
            work += 1 + len(consumers)
        if work >= SLICE_ITEMS:
            work = 0
            await call.node.yield_to_loop()


def _is_listed(consumer: BaseConsumer) -> bool:
    return consumer.subscription.active and not consumer.subscription.is_browser


def _describe(call: Call, channel: ClientChannel) -> views.Row:
    connection, statistics = channel.connection, Statistics(call)
    status, figures = (
        connection.channel_status(channel.number),
        statistics.read(connection.channel_stats(channel.number)),
    )
    return {
        **_identity(call, channel),
        "vhost": connection.virtual_host,
        "state": "running",
        "connection_details": views.connection_details(connection),
        "consumer_count": sum(map(_is_listed, channel.consumers)),
        "prefetch_count": status.prefetch_count,
        "global_prefetch_count": status.global_prefetch_count,
        "messages_unacknowledged": status.unacked_count,
        "confirm": status.confirms,
        "messages_unconfirmed": status.unconfirmed_count,
        "transactional": status.is_transactional,
        "message_stats": statistics.counters(figures, CLIENT_COUNTERS),
    }


def _describe_consumer(call: Call, channel: ClientChannel, consumer: BaseConsumer) -> views.Row:
    queue, subscription = consumer.queue, consumer.subscription
    is_single = queue.arguments.single_active_consumer
    return {
        "consumer_tag": consumer.tag,
        "queue": {"name": queue.name, "vhost": channel.connection.virtual_host},
        "exclusive": subscription.exclusive,
        "ack_required": not consumer.auto_ack,
        "active": not subscription.is_standing_by,
        "activity_status": "waiting" if subscription.is_standing_by else "single_active" if is_single else "up",
        "arguments": {"x-priority": subscription.priority} if subscription.priority else {},
        "consumer_timeout": queue.arguments.consumer_timeout,
        "prefetch_count": consumer.prefetch_count,
        "messages_unacknowledged": consumer.unacked_count,
        "throttled": subscription.is_throttled,
        "channel_details": _details(call, channel),
    }


def _details(call: Call, channel: ClientChannel) -> views.Row:
    connection = channel.connection
    return views.connection_details(connection) | _identity(call, channel) | {"connection_name": connection.name}


def _identity(call: Call, channel: ClientChannel) -> views.Row:
    user = channel.connection.user.name
    return {"name": channel.name, "number": channel.number, "node": call.node.name, "user": user}
