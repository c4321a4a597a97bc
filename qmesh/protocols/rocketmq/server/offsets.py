"""Requests about offsets: a queue's bounds, what groups have stored, and resetting that."""

from qmesh.broker.deferreds import next_turn, result_of
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command


def _query(connection: Connection, request: Command) -> Command:
    group = request.text("consumerGroup")
    offset = connection.topics.position(group, *_queue(request), request.boolean("setZeroIfNotFound", True))
    if offset is None:
        raise Refusal(Response.QUERY_NOT_FOUND, f"the group {quoted(group)} has stored no offset for this queue")
    return request.reply(fields={"offset": str(offset)})


async def _update(connection: Connection, request: Command) -> Command:
    group, offset = request.text("consumerGroup"), request.integer("commitOffset")
    connection.topics.commit(group, *_queue(request), offset, is_routine=request.is_oneway)
    if not request.is_oneway:
        await connection.session.synced()
    return request.reply()


def _bound(connection: Connection, request: Command) -> Command:
    partition = connection.topics.look_up(*_queue(request))
    first, end = (partition.first, partition.end) if partition else (0, 0)
    fields = {"offset": str(first if request.code == Request.GET_MIN_OFFSET else end)}
    if partition and "countFrom" in request.fields:  # Our own field, for a lag that leaves out gaps in the offsets.
        fields["count"] = str(partition.lag(request.integer("countFrom")))
    return request.reply(fields=fields)


async def _search(connection: Connection, request: Command) -> Command:
    partition, time_ms = connection.topics.look_up(*_queue(request)), request.integer("timestamp")
    if partition is None:
        offset = 0
    elif request.fields.get("boundaryType", "").upper() == "UPPER":
        later = await result_of(partition.offset_at, time_ms + 1)
        offset = partition.last_live_below(later)
    else:
        offset = await result_of(partition.offset_at, time_ms)
    return request.reply(fields={"offset": str(offset)})


async def _reset(connection: Connection, request: Command) -> Command:
    name, time_ms = request.text("topic"), request.integer("timestamp")
    queue_id, offset = request.integer("queueId", -1), request.integer("offset", -1)
    moves = await connection.topics.reset(
        request.text("group"),
        name,
        time_ms=None if time_ms < 0 else time_ms,
        index=None if queue_id < 0 else queue_id,
        offset=None if offset == -1 else offset,
        only_back=queue_id < 0 and not request.boolean("isForce"),
    )
    await connection.session.synced()
    table = {MessageQueue(name, connection.broker_name, each.index): after for each, (_, after) in moves.items()}
    return request.reply(body=encode_body({"offsetTable": table}))


async def _clone(connection: Connection, request: Command) -> Command:
    """Unless `offline` is set, topics that the source's running members have stopped reading are left out."""
    source, group, name = request.text("srcGroup"), request.text("destGroup"), request.fields.get("topic")
    live = connection.topics.live_group(source)
    topics = [connection.topics.readable(name)] if name else connection.topics.topics_of(source)
    connection.topics.check_member(group)
    for topic in topics:
        if live is None or topic.name in live.subscribers or request.boolean("offline"):
            connection.topics.copy_offsets(source, group, topic.name)
            await next_turn(connection.session.broker)
    await connection.session.synced()
    return request.reply()


def _queue(request: Command) -> tuple[str, int]:
    return request.text("topic"), request.integer("queueId")


HANDLERS: Handlers = {
    Request.QUERY_CONSUMER_OFFSET: _query,
    Request.UPDATE_CONSUMER_OFFSET: _update,
    Request.GET_MIN_OFFSET: _bound,
    Request.GET_MAX_OFFSET: _bound,
    Request.SEARCH_OFFSET_BY_TIMESTAMP: _search,
    Request.INVOKE_BROKER_TO_RESET_OFFSET: _reset,
    Request.CLONE_GROUP_OFFSET: _clone,
}
