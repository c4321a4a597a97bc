"""Requests about clients: heartbeats, member lists and queue locks."""

from qmesh.protocols.rocketmq.server.catalog import Catalog
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.filters import compile_filter
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.locks import QueueLeases
from qmesh.protocols.rocketmq.server.members import Members
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire import names
from qmesh.protocols.rocketmq.wire.bodies import CheckClient, ConsumerList, Heartbeat, LockedQueues, QueueLocks
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command

_CLIENT_ID_LENGTH_MAX = 1024


class Clients:
    def __init__(self, catalog: Catalog, members: Members, leases: QueueLeases) -> None:
        self._catalog = catalog
        self._members = members
        self._leases = leases
        self.handlers: Handlers = {
            Request.HEART_BEAT: self._heartbeat,
            Request.UNREGISTER_CLIENT: self._unregister,
            Request.GET_CONSUMER_LIST_BY_GROUP: self._list_members,
            Request.CHECK_CLIENT_CONFIG: self._check_filter,
            Request.LOCK_BATCH_MQ: self._lock,
            Request.UNLOCK_BATCH_MQ: self._unlock,
        }

    def _heartbeat(self, connection: Connection, request: Command) -> Command:
        """One heartbeat speaks for all of a client's groups, so a group that is refused doesn't stop the others."""
        heartbeat = body_of(request, Heartbeat)
        connection.describe_by(request)
        self._members.identify(connection, _checked_id(heartbeat.client_id))
        refusal = conflict = None
        for producer in heartbeat.producer_data_set:
            try:
                self._members.add_producer(connection, producer.group_name)
            except Refusal as error:
                refusal = error
        for consumer in heartbeat.consumer_data_set:
            try:
                self._members.check_room(connection, consumer)
                self._catalog.group(consumer.group_name)
            except Refusal as error:
                refusal = error
                continue
            self._catalog.own_topic(names.retry_topic(consumer.group_name))
            conflict = self._members.add_consumer(connection, consumer).conflict or conflict
        if refusal:
            raise refusal
        return request.reply(remark=conflict)

    def _unregister(self, connection: Connection, request: Command) -> Command:
        self._members.remove_producer(connection, request.fields.get("producerGroup", ""))
        self._members.remove_consumer(connection, request.fields.get("consumerGroup", ""))
        return request.reply()

    def _list_members(self, connection: Connection, request: Command) -> Command:
        name = request.text("consumerGroup")
        group = self._members.consumer_groups.get(name)
        if group is None:
            raise Refusal(Response.SYSTEM_ERROR, f"no member of the group {quoted(name)} has sent a heartbeat")
        return request.reply(body=encode_body(ConsumerList(group.client_ids())))

    def _check_filter(self, connection: Connection, request: Command) -> Command:
        subscription = body_of(request, CheckClient).subscription_data
        compile_filter(subscription.expression_type, subscription.sub_string)
        return request.reply()

    def _lock(self, connection: Connection, request: Command) -> Command:
        wanted = body_of(request, QueueLocks)
        group, client_id = self._catalog.group(wanted.consumer_group).group_name, _checked_id(wanted.client_id)
        queues = {(each.topic, each.queue_id): each for each in wanted.mq_set}
        granted = self._leases.acquire(group, [each for each in queues if self._catalog.partition(*each)], client_id)
        locked = [queue for key, queue in queues.items() if key in granted]
        return request.reply(body=encode_body(LockedQueues(locked)))

    def _unlock(self, connection: Connection, request: Command) -> Command:
        held = body_of(request, QueueLocks)
        for queue in held.mq_set:
            self._leases.release(held.consumer_group, queue.topic, queue.queue_id, held.client_id)
        return request.reply()


def _checked_id(client_id: str) -> str:
    if not 0 < len(client_id) <= _CLIENT_ID_LENGTH_MAX:
        raise Malformed(f"a client id has 1 to {_CLIENT_ID_LENGTH_MAX} characters, not {len(client_id)}")
    return client_id
