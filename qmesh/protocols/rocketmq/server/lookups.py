"""Finding messages by id and by key."""

from typing import Final

from qmesh.broker import Entry, TopicPartition
from qmesh.broker.deferreds import result_of
from qmesh.broker.topics.keys import KeySearch
from qmesh.protocols.formats import ROCKETMQ
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.payload import join_records
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.frames import Command

FOUND_COUNT_MAX: Final = 64
FOUND_BYTES_MAX: Final = 8 * 1024 * 1024


async def _by_id(connection: Connection, request: Command) -> Command:
    partition, entry = await connection.topics.locate(request.integer("offset"))
    return request.reply(body=record_of(connection, partition, entry))


async def _by_key(connection: Connection, request: Command) -> Command:
    """Find messages by key. If there are more than may be sent, it gives the newest."""
    broker = connection.session.broker
    topic, key = connection.topics.readable(request.text("topic")), request.text("key")
    times_ms = range(request.integer("beginTimestamp"), request.integer("endTimestamp") + 1)
    count_max = min(max(request.integer("maxNum"), 1), FOUND_COUNT_MAX)
    search = KeySearch(broker.store, broker.topics, topic, key, times_ms)
    found = await result_of(search.run, count_max, FOUND_BYTES_MAX)
    if not found:
        raise Refusal(Response.QUERY_NOT_FOUND, f"no message of {topic} in that time has the key {quoted(key)}")
    fields = {
        "indexLastUpdateTimestamp": str(broker.scheduler.now_ms()),
        "indexLastUpdatePhyoffset": str(found[0][1][1].position),
    }
    records = [record_of(connection, partition, entry) for partition, entry in reversed(found)]
    return request.reply(fields=fields, body=b"".join(records))


def record_of(connection: Connection, partition: TopicPartition, entry: Entry) -> bytes:
    entry = entry[0], connection.session.broker.codecs.convert(entry[1], ROCKETMQ.id)
    return join_records([entry], partition.topic.name, partition.index, connection.packed_store_host)


HANDLERS: Handlers = {Request.VIEW_MESSAGE_BY_ID: _by_id, Request.QUERY_MESSAGE: _by_key}
