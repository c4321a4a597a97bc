"""What tools ask about the offsets and times of topics, and how far groups have come in them."""

from collections import defaultdict

import msgspec

from qmesh.broker import Partition, Right, Topic, TopicPartition
from qmesh.broker.deferreds import next_turn, result_of
from qmesh.broker.runtime.history import MINUTE_MS
from qmesh.net import Address
from qmesh.protocols.rocketmq.server.broker_stats import recent
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command


async def _earliest_time(connection: Connection, request: Command) -> Command:
    partition = connection.topics.readable(request.text("topic")).partition(request.integer("queueId"))
    return request.reply(fields={"timestamp": str(await _store_time(partition, partition.first) or -1)})


async def _topic_status(connection: Connection, request: Command) -> Command:
    table = {
        _queue(connection, partition): {
            "minOffset": partition.first,
            "maxOffset": partition.end,
            "lastUpdateTimestamp": await _time_before(partition, partition.end),
        }
        for partition in list(connection.topics.readable(request.text("topic")).partitions)
    }
    return request.reply(body=encode_body({"offsetTable": table}))


async def _progress(connection: Connection, request: Command) -> Command:
    group = request.text("consumerGroup")
    topics = connection.topics.topics_of(group, request.fields.get("topic"))
    return request.reply(body=await _consume_stats(connection, group, topics))


async def _progress_of_all(connection: Connection, request: Command) -> Command:
    broker, only_ordered = connection.session.broker, request.boolean("isOrder")
    by_group: dict[str, list[msgspec.Raw]] = defaultdict(list)
    lag = in_flight = 0
    for topic in [
        topic for topic in broker.topics if topic.cursors and (topic.settings.is_ordered or not only_ordered)
    ]:
        for group in list(topic.cursors):
            await next_turn(broker)
            by_group[group].append(msgspec.Raw(await _consume_stats(connection, group, [topic])))
            lag += topic.lag(group)
            in_flight += sum(partition.unacknowledged_by(group) for partition in topic.partitions)
    body = {
        "brokerAddr": Address("tcp", *connection.store_host).authority,
        "consumeStatsList": [{group: stats} for group, stats in by_group.items()],
        "totalDiff": lag,
        "totalInflightDiff": in_flight,
    }
    return request.reply(body=msgspec.json.encode(body))


async def _consume_stats(connection: Connection, group: str, topics: list[Topic]) -> bytes:
    table = {}
    for partition in [partition for topic in topics for partition in topic.partitions]:
        offset = _offset_of(group, partition)
        table[_queue(connection, partition)] = {
            "brokerOffset": offset + partition.lag_of(group),  # Tools subtract the two, which would count any gap.
            "consumerOffset": offset,
            "pullOffset": offset + partition.unacknowledged_by(group),
            "lastTimestamp": await _time_before(partition, offset),
        }
    gets = (recent(connection.session.broker, topic.gets.get(group), MINUTE_MS) for topic in topics)
    return encode_body({"consumeTps": sum(totals.messages / seconds for totals, seconds in gets), "offsetTable": table})


async def _time_spans(connection: Connection, request: Command) -> Command:
    group, topic = request.text("group"), connection.topics.readable(request.text("topic"))
    connection.topics.rights.check_group(Right.READ, group)
    spans = []
    for partition in list(topic.partitions):
        offset = _offset_of(group, partition)
        first_ms, next_ms = await _store_time(partition, partition.first), await _store_time(partition, offset)
        span = {
            "messageQueue": _queue(connection, partition),
            "minTimeStamp": first_ms or -1,
            "maxTimeStamp": await _time_before(partition, partition.end) or -1,
            "consumeTimeStamp": await _time_before(partition, offset) or first_ms or -1,
            "delayTime": next_ms and max(connection.session.broker.scheduler.now_ms() - next_ms, 0),
        }
        spans.append(span)
    return request.reply(body=encode_body({"consumeTimeSpanSet": spans}))


def _queue(connection: Connection, partition: TopicPartition) -> MessageQueue:
    return MessageQueue(partition.topic.name, connection.broker_name, partition.index)


def _offset_of(group: str, partition: TopicPartition) -> int:
    return max(partition.topic.committed(group, partition.index) or 0, partition.first)


async def _time_before(partition: Partition, offset: int) -> int:
    """When the last message below an offset was stored, or zero if there is none."""
    return await _store_time(partition, partition.last_live_below(offset)) if offset > partition.first else 0


async def _store_time(partition: Partition, offset: int) -> int:
    """When the first message from an offset on was stored, or zero if there is none."""
    entries = await result_of(partition.read, offset, 1, 1)
    return entries[0][1].time_ms if entries else 0


HANDLERS: Handlers = {
    Request.GET_EARLIEST_MSG_STORETIME: _earliest_time,
    Request.GET_TOPIC_STATS_INFO: _topic_status,
    Request.GET_CONSUME_STATS: _progress,
    Request.GET_BROKER_CONSUME_STATS: _progress_of_all,
    Request.QUERY_CONSUME_TIME_SPAN: _time_spans,
}
