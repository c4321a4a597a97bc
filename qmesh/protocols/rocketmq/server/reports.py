"""What `mqadmin` asks about the state of the broker, its topics and its clients."""

from collections.abc import Callable
from typing import Final

from twisted.internet.defer import Deferred

import qmesh
from qmesh.broker import Partition, TopicPartition
from qmesh.broker.deferreds import result_of
from qmesh.broker.groups.client import GroupClient
from qmesh.broker.groups.consumer_group import ConsumerGroup, TopicSubscription
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.lookups import record_of
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.bodies import KeyValues, MessageQueue, Subscription, TopicList, tag_subscription
from qmesh.protocols.rocketmq.wire.codes import VERSION, Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.ids import decode_offset_id

_FORWARD_SECONDS: Final = 10.0
# `clusterList` prints these. No request here waits for a thread or a lock.
_ALWAYS_ZERO: Final = (
    *("sendThreadPoolQueueSize", "sendThreadPoolQueueHeadWaitTimeMills", "pageCacheLockTimeMills"),
    *("pullThreadPoolQueueSize", "pullThreadPoolQueueHeadWaitTimeMills"),
)


class Rate:
    """Messages a second, between the last two samples of a count."""

    def __init__(self, count: Callable[[], int]) -> None:
        self.count = count
        self.per_second = 0.0
        self._last_count = 0

    def sample(self, seconds: float) -> None:
        count = self.count()
        self.per_second, self._last_count = (count - self._last_count) / seconds, count


def broker_status(started_ms: int, sent: Rate, pulled: Rate, connection: Connection, request: Command) -> Command:
    broker = connection.session.broker
    extents = [each.stream.extents[0] for topic in broker.topics for each in topic.partitions if each.stream.extents]
    status = dict.fromkeys(_ALWAYS_ZERO, 0) | {
        "brokerActive": "true",
        "brokerVersion": VERSION,
        "brokerVersionDesc": f"qmesh-{qmesh.__version__}",
        "bootTimestamp": started_ms,
        "earliestMessageTimeStamp": min((each.oldest_ms for each in extents), default=broker.scheduler.now_ms()),
        "msgPutTotalTodayNow": sent.count(),
        "msgGetTotalTodayNow": pulled.count(),
        "putTps": sent.per_second,
        "getTransferedTps": pulled.per_second,  # As 4.9 spells it.
        "getTransferredTps": pulled.per_second,
        "delayedMessages": broker.timers.stream.live_count,
        "openTransactions": len(broker.half_messages.pending),
    }
    return request.reply(body=encode_body(KeyValues({name: str(value) for name, value in status.items()})))


async def _earliest_time(connection: Connection, request: Command) -> Command:
    partition = connection.topics.readable(request.text("topic")).partition(request.integer("queueId"))
    return request.reply(fields={"timestamp": str(await _store_time(partition, partition.first) or -1)})


async def _topic_status(connection: Connection, request: Command) -> Command:
    table = {
        _queue(connection, partition): {
            "minOffset": partition.first,
            "maxOffset": partition.end,
            "lastUpdateTimestamp": await _store_time(partition, partition.last_live_below(partition.end)),
        }
        for partition in list(connection.topics.readable(request.text("topic")).partitions)
    }
    return request.reply(body=encode_body({"offsetTable": table}))


async def _progress(connection: Connection, request: Command) -> Command:
    group = request.text("consumerGroup")
    topics = connection.topics.topics_of(group, request.fields.get("topic"))
    table = {}
    for partition in [partition for topic in topics for partition in topic.partitions]:
        offset = max(partition.topic.committed(group, partition.index) or 0, partition.first)
        last_ms = await _store_time(partition, partition.last_live_below(offset)) if offset > partition.first else 0
        table[_queue(connection, partition)] = {
            "brokerOffset": offset + partition.lag_of(group),  # Tools subtract the two, which would count any gap.
            "consumerOffset": offset,
            "pullOffset": offset + partition.unacknowledged_by(group),
            "lastTimestamp": last_ms,
        }
    return request.reply(body=encode_body({"offsetTable": table}))


def _groups_of_topic(connection: Connection, request: Command) -> Command:
    return request.reply(body=encode_body({"groupList": connection.topics.groups_of(request.text("topic"))}))


def _topics_of_group(connection: Connection, request: Command) -> Command:
    topics = connection.topics.topics_of(request.text("group"))
    return request.reply(body=encode_body(TopicList([topic.name for topic in topics])))


def _consumers(connection: Connection, request: Command) -> Command:
    group = _live_group(connection, request)
    first = next(iter(group.members.values()))
    body = {
        "connectionSet": [_describe(member) for member in group.members],
        "subscriptionTable": {
            topic: _subscription(topic, member.subscriptions[topic])
            for topic, member in group.subscribers.items()
            if connection.topics.rights.sees_topic(topic)
        },
        "messageModel": "BROADCASTING" if first.is_broadcast else "CLUSTERING",
        **first.properties,
    }
    return request.reply(body=encode_body(body))


def _producers(connection: Connection, request: Command) -> Command:
    group = request.text("producerGroup")
    producers = connection.session.broker.groups.members.producers(group)
    if not producers:
        raise Refusal(Response.SYSTEM_ERROR, f"no producer of the group {quoted(group)} is connected")
    return request.reply(body=encode_body({"connectionSet": [_describe(producer) for producer in producers]}))


async def _ask_consumer(connection: Connection, request: Command) -> Command:
    group, client_id = _live_group(connection, request), request.text("clientId")
    consumer = next((each for each, member in group.members.items() if member.client_id == client_id), None)
    if not isinstance(consumer, Connection):
        raise Refusal(Response.SYSTEM_ERROR, f"{quoted(client_id)} is not a connected member of {group.name}")
    if not consumer.is_reading:
        raise Refusal(Response.SYSTEM_BUSY, f"{quoted(client_id)} is not reading: check that it is running")
    question = Command(request.code, request.fields | {"brokerName": connection.broker_name})
    if request.code == Request.CONSUME_MESSAGE_DIRECTLY:
        _, position = decode_offset_id(request.text("msgId"))
        partition, entry = await connection.topics.locate(position)
        question.body = record_of(consumer, partition, entry)
    answered: Deferred[Command | Exception] = Deferred()
    consumer.call(question, answered.callback, _FORWARD_SECONDS)
    answer = await answered
    if isinstance(answer, Exception):
        raise Refusal(Response.CONSUME_MSG_TIMEOUT, str(answer))
    return request.reply(answer.code, answer.fields, answer.body, answer.remark)


def _queue(connection: Connection, partition: TopicPartition) -> MessageQueue:
    return MessageQueue(partition.topic.name, connection.broker_name, partition.index)


def _live_group(connection: Connection, request: Command) -> ConsumerGroup:
    name = request.text("consumerGroup")
    if (group := connection.topics.live_group(name)) is None:
        raise Refusal(Response.CONSUMER_NOT_ONLINE, f"the consumer group {quoted(name)} is not online")
    return group


def _subscription(topic: str, wanted: TopicSubscription) -> Subscription:
    if wanted.kind == "TAG":
        return tag_subscription(topic, wanted.expression, wanted.version)
    return Subscription(topic, wanted.expression, wanted.kind, wanted.version)


async def _store_time(partition: Partition, offset: int) -> int:
    """Zero if there is no such message."""
    entries = await result_of(partition.read, offset, 1, 1)
    return entries[0][1].time_ms if entries else 0


def _describe(connection: GroupClient) -> dict[str, object]:
    return {
        "clientId": connection.client_id,
        "clientAddr": connection.address,
        "language": connection.language,
        "version": connection.version,
    }


HANDLERS: Handlers = {
    Request.GET_EARLIEST_MSG_STORETIME: _earliest_time,
    Request.GET_TOPIC_STATS_INFO: _topic_status,
    Request.GET_CONSUME_STATS: _progress,
    Request.QUERY_TOPIC_CONSUME_BY_WHO: _groups_of_topic,
    Request.QUERY_TOPICS_BY_CONSUMER: _topics_of_group,
    Request.GET_CONSUMER_CONNECTION_LIST: _consumers,
    Request.GET_PRODUCER_CONNECTION_LIST: _producers,
    Request.GET_CONSUMER_RUNNING_INFO: _ask_consumer,
    Request.CONSUME_MESSAGE_DIRECTLY: _ask_consumer,
}
