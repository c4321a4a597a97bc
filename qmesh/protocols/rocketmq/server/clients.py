"""Requests from the members of groups: heartbeats, member lists, queue locks, failed messages and verdicts."""

from typing import Final

from qmesh.broker import BrokerError
from qmesh.broker.deferreds import result_of
from qmesh.broker.groups.consumer_group import Member, TopicSubscription
from qmesh.broker.topics.filters import parse_filter
from qmesh.protocols.rocketmq.server.assignments import is_pop_retry_topic
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.server_connection import as_refusal
from qmesh.protocols.rocketmq.wire.bodies import (
    CheckClient,
    ConsumerData,
    ConsumerList,
    Heartbeat,
    LockedQueues,
    ProducerData,
    QueueLocks,
)
from qmesh.protocols.rocketmq.wire.codes import Request, Response, SysFlag
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.ids import encode_offset_id

_CLIENT_ID_LENGTH_MAX: Final = 1024
_VERDICTS: Final = {0: None, SysFlag.TRANSACTION_COMMIT: True, SysFlag.TRANSACTION_ROLLBACK: False}


def _heartbeat(connection: Connection, request: Command) -> Command:
    """Register all of a client's groups. A missing right refuses the whole heartbeat, and a limit only one group."""
    heartbeat, topics = body_of(request, Heartbeat), connection.topics
    for consumer in heartbeat.consumer_data_set:
        wanted = consumer.subscription_data_set
        wanted[:] = [each for each in wanted if not is_pop_retry_topic(consumer.group_name, each.topic)]
        topics.check_member(consumer.group_name, (each.topic for each in wanted))
    connection.describe_by(request)
    connection.identify(_checked_id(heartbeat.client_id))
    refusal = conflict = None
    groups: list[ProducerData | ConsumerData] = [*heartbeat.producer_data_set, *heartbeat.consumer_data_set]
    for data in groups:
        try:
            if isinstance(data, ConsumerData):
                topics.join(data.group_name, member := _member(connection, data))
                conflict = member.conflict or conflict
                if data.qmesh_handler:
                    topics.label_group(data.group_name, data.qmesh_handler)
            else:
                topics.add_producer(connection, data.group_name)
        except BrokerError as error:
            refusal = error
    if refusal:
        raise refusal
    return request.reply(remark=conflict)


def _member(connection: Connection, data: ConsumerData) -> Member:
    subscriptions = {
        each.topic: TopicSubscription(each.expression_type or "TAG", each.sub_string, each.sub_version)
        for each in data.subscription_data_set
    }
    properties = {"consumeType": data.consume_type, "consumeFromWhere": data.consume_from_where}
    return Member(connection, subscriptions, data.message_model == "BROADCASTING", properties)


def _unregister(connection: Connection, request: Command) -> Command:
    fields = request.fields
    connection.topics.leave(connection, fields.get("producerGroup", ""), fields.get("consumerGroup", ""))
    connection.retries_max.pop(fields.get("consumerGroup", ""), None)
    return request.reply()


def _list_members(connection: Connection, request: Command) -> Command:
    name = request.text("consumerGroup")
    if (group := connection.topics.live_group(name)) is None:
        raise Refusal(Response.SYSTEM_ERROR, f"no member of the group {quoted(name)} has sent a heartbeat")
    return request.reply(body=encode_body(ConsumerList(group.client_ids())))


def _check_filter(connection: Connection, request: Command) -> Command:
    wanted = body_of(request, CheckClient).subscription_data
    connection.topics.check_filter(wanted.topic, parse_filter(wanted.expression_type, wanted.sub_string))
    return request.reply()


async def _lock(connection: Connection, request: Command) -> Command:
    wanted = body_of(request, QueueLocks)
    queues = {(each.topic, each.queue_id): each for each in wanted.mq_set}
    granted = connection.topics.lock(wanted.consumer_group, queues, _checked_id(wanted.client_id))
    if not connection.topics.are_locks_synced(wanted.consumer_group, granted):
        await connection.session.synced()
    return request.reply(body=encode_body(LockedQueues([queue for key, queue in queues.items() if key in granted])))


def _unlock(connection: Connection, request: Command) -> Command:
    held = body_of(request, QueueLocks)
    connection.topics.unlock(held.consumer_group, [(each.topic, each.queue_id) for each in held.mq_set], held.client_id)
    return request.reply()


async def _send_back(connection: Connection, request: Command) -> Command:
    position, level = request.integer("offset"), request.integer("delayLevel")
    retries_max = request.integer("maxReconsumeTimes") if "maxReconsumeTimes" in request.fields else None
    offset_id = encode_offset_id(connection.store_host, max(position, 0))
    await connection.topics.send_back(request.text("group"), position, offset_id, level, retries_max)
    await connection.session.synced()
    return request.reply()


def _end_transaction(connection: Connection, request: Command) -> None:
    """No coroutine, which would count as loading messages: a producer may have thousands of verdicts under way."""
    position, verdict = request.integer("commitLogOffset"), request.integer("commitOrRollback")
    if verdict not in _VERDICTS:
        raise Malformed(f"commitOrRollback is 8 to commit, 12 to roll back or 0 for unknown, and not {verdict}")
    group, offset = request.text("producerGroup"), request.integer("tranStateTableOffset")
    ended = result_of(connection.topics.end_transaction, position, group, offset, _VERDICTS[verdict])
    connection.begin_work()
    ended.addCallback(lambda _: connection.session.synced())
    ended.addCallbacks(
        lambda _: connection.answer(request, request.reply()),
        lambda failure: connection.refuse(request, as_refusal(failure.value)),
    )
    ended.addBoth(lambda _: connection.end_work())


def _checked_id(client_id: str) -> str:
    if not 0 < len(client_id) <= _CLIENT_ID_LENGTH_MAX:
        raise Malformed(f"a client id has 1 to {_CLIENT_ID_LENGTH_MAX} characters, not {len(client_id)}")
    return client_id


HANDLERS: Handlers = {
    Request.HEART_BEAT: _heartbeat,
    Request.UNREGISTER_CLIENT: _unregister,
    Request.GET_CONSUMER_LIST_BY_GROUP: _list_members,
    Request.CHECK_CLIENT_CONFIG: _check_filter,
    Request.LOCK_BATCH_MQ: _lock,
    Request.UNLOCK_BATCH_MQ: _unlock,
    Request.CONSUMER_SEND_MSG_BACK: _send_back,
    Request.END_TRANSACTION: _end_transaction,
}
