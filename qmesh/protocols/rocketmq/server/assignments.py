"""Requests of consumers that leave it to the broker which queues they read, and whether they pull or pop."""

from qmesh import topic_names
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.topic_configs import config_of
from qmesh.protocols.rocketmq.wire.allocation import allocate
from qmesh.protocols.rocketmq.wire.bodies import Assignment, Assignments, MessageQueue, QueryAssignment, RequestMode
from qmesh.protocols.rocketmq.wire.codes import Perm, Request
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command


def is_pop_retry_topic(group: str, name: str) -> bool:
    """Apache retries popped messages through `%RETRY%group_topic`, so Java subscribes to that. qmesh needs none."""
    return name.startswith(f"{topic_names.retry_topic(group)}_")


async def _assign(connection: Connection, request: Command) -> Command:
    """A client asks any one of a topic's brokers, which answers for all."""
    asked, topics = body_of(request, QueryAssignment), connection.topics
    group, name = asked.consumer_group, asked.topic
    topics.live_group(group)
    if is_pop_retry_topic(group, name):
        return request.reply(body=encode_body(Assignments([])))
    topics.readable(name)
    counts = await _readable_queue_counts(connection, name)
    queues = [MessageQueue(name, broker, index) for broker, count in counts.items() for index in range(count)]
    if asked.message_model == "BROADCASTING":
        assignments = [Assignment(queue) for queue in queues]
    elif (live := topics.live_group(group)) is None:
        assignments = None  # The client keeps what it has, and asks again.
    elif not topics.pops.is_pop_mode(group, name):
        assignments = [Assignment(queue) for queue in allocate(queues, live.client_ids(), asked.client_id)]
    else:
        brokers = counts if asked.client_id in live.client_ids() else ()
        assignments = [Assignment(MessageQueue(name, broker, -1), "POP") for broker in brokers]
    return request.reply(body=encode_body(Assignments(assignments)))


async def _readable_queue_counts(connection: Connection, name: str) -> dict[str, int]:
    """By broker."""
    broker = connection.session.broker
    held = {
        each.broker_name: (each.perm, each.read_queue_nums)
        for find in connection.shared.queue_finders
        for each in await find(name)
    }
    if own := config_of(broker.topics, name):
        held[connection.broker_name] = own.perm, own.read_queue_nums
    return {
        each: min(count, broker.settings.partitions_max) for each, (perm, count) in held.items() if perm & Perm.READ
    }


async def _set_mode(connection: Connection, request: Command) -> Command:
    wanted = body_of(request, RequestMode)
    connection.topics.pops.set_mode(wanted.consumer_group, wanted.topic, is_pop=wanted.mode == "POP")
    await connection.session.synced()
    return request.reply()


HANDLERS: Handlers = {Request.QUERY_ASSIGNMENT: _assign, Request.SET_MESSAGE_REQUEST_MODE: _set_mode}
