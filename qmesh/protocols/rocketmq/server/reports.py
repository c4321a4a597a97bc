"""What `mqadmin` asks about the broker's clients, and what it asks of them."""

from contextlib import suppress
from typing import Final

import msgspec
from twisted.internet.defer import Deferred

from qmesh.broker.groups.client import GroupClient
from qmesh.broker.groups.consumer_group import ConsumerGroup, TopicSubscription
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.lookups import record_of
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.bodies import (
    ConsumerStatus,
    Subscription,
    TopicList,
    by_queue,
    tag_subscription,
)
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.ids import decode_offset_id

_FORWARD_SECONDS: Final = 10.0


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


def _all_producers(connection: Connection, request: Command) -> Command:
    broker = connection.session.broker
    now_ms = broker.scheduler.now_ms()
    data = {
        group: [
            _describe(each) | {"remoteIP": each.address, "lastUpdateTimestamp": now_ms - round(1000 * seconds)}
            for each, seconds in producers.items()
        ]
        for group, producers in broker.groups.members.producer_silences().items()
    }
    return request.reply(body=msgspec.json.encode({"data": data}))


def _subscription_of_group(connection: Connection, request: Command) -> Command:
    name, topic = request.text("group"), request.text("topic")
    connection.topics.rights.check_sees_topic(topic)
    body: dict[str, object] = {"group": name, "topic": topic}
    if (group := connection.topics.live_group(name)) and topic in group.subscribers:
        body["subscriptionData"] = _subscription(topic, group.subscribers[topic].subscriptions[topic])
    return request.reply(body=encode_body(body))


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
    answer = await _ask(consumer, question)
    if isinstance(answer, Exception):
        raise Refusal(Response.CONSUME_MSG_TIMEOUT, str(answer))
    return request.reply(answer.code, answer.fields, answer.body, answer.remark)


async def _ask_for_offsets(connection: Connection, request: Command) -> Command:
    """Where each member is by its own account. Those that don't answer are left out."""
    group, client_id = _live_group(connection, request), request.fields.get("clientAddr")
    fields = {"topic": request.text("topic"), "group": group.name}
    asked = {
        member.client_id: _ask(client, Command(Request.GET_CONSUMER_STATUS_FROM_CLIENT, fields))
        for client, member in group.members.items()
        if isinstance(client, Connection) and client.is_reading and client_id in (None, "", member.client_id)
    }
    table = {}
    for name, answered in asked.items():
        if isinstance(answer := await answered, Command) and answer.code == Response.SUCCESS:
            with suppress(Malformed):
                table[name] = by_queue(body_of(answer, ConsumerStatus).message_queue_table)
    return request.reply(body=encode_body({"consumerTable": table}))


def _ask(consumer: Connection, question: Command) -> Deferred[Command | Exception]:
    answered: Deferred[Command | Exception] = Deferred()
    consumer.call(question, answered.callback, _FORWARD_SECONDS)
    return answered


def _live_group(connection: Connection, request: Command) -> ConsumerGroup:
    name = request.text("group" if request.code == Request.INVOKE_BROKER_TO_GET_CONSUMER_STATUS else "consumerGroup")
    if (group := connection.topics.live_group(name)) is None:
        raise Refusal(Response.CONSUMER_NOT_ONLINE, f"the consumer group {quoted(name)} is not online")
    return group


def _subscription(topic: str, wanted: TopicSubscription) -> Subscription:
    if wanted.kind == "TAG":
        return tag_subscription(topic, wanted.expression, wanted.version)
    return Subscription(topic, wanted.expression, wanted.kind, wanted.version)


def _describe(connection: GroupClient) -> dict[str, object]:
    return {
        "clientId": connection.client_id,
        "clientAddr": connection.address,
        "language": connection.language,
        "version": connection.version,
    }


HANDLERS: Handlers = {
    Request.QUERY_TOPIC_CONSUME_BY_WHO: _groups_of_topic,
    Request.QUERY_TOPICS_BY_CONSUMER: _topics_of_group,
    Request.GET_CONSUMER_CONNECTION_LIST: _consumers,
    Request.GET_PRODUCER_CONNECTION_LIST: _producers,
    Request.GET_ALL_PRODUCER_INFO: _all_producers,
    Request.QUERY_SUBSCRIPTION_BY_CONSUMER: _subscription_of_group,
    Request.INVOKE_BROKER_TO_GET_CONSUMER_STATUS: _ask_for_offsets,
    Request.GET_CONSUMER_RUNNING_INFO: _ask_consumer,
    Request.CONSUME_MESSAGE_DIRECTLY: _ask_consumer,
}
