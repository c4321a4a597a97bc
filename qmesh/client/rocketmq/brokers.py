"""Requests about one queue or group, addressed to a broker by name."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from qmesh.client.errors import BrokerError, UnreachableError
from qmesh.client.rocketmq.connections import (
    REQUEST_SECONDS,
    Connection,
    Connections,
    ServerKind,
    body_of,
    integer_of,
    read_response,
)
from qmesh.client.rocketmq.filters import is_hash_collision, subscribe
from qmesh.client.rocketmq.message import ReceivedMessage
from qmesh.client.rocketmq.routes import Routes
from qmesh.client.tasks import gather
from qmesh.protocols.rocketmq.wire.bodies import (
    Body,
    ConsumerList,
    LockedQueues,
    MessageQueue,
    QueueLocks,
    Subscription,
)
from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request, Response
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.properties import Property
from qmesh.protocols.rocketmq.wire.records import decode_records
from qmesh.topic_names import TOOLS_GROUP, retry_topic

_PULL_OUTCOMES = (
    Response.SUCCESS,
    Response.PULL_NOT_FOUND,
    Response.PULL_RETRY_IMMEDIATELY,
    Response.PULL_OFFSET_MOVED,
)


class _GroupConnections(Body):
    subscription_table: dict[str, Subscription]


class _AllOffsets(Body):
    offset_table: dict[str, dict[int, int]]


class Pulled(NamedTuple):
    code: int
    messages: list[ReceivedMessage]
    next_offset: int


class Brokers:
    def __init__(self, routes: Routes, connections: Connections) -> None:
        self._routes = routes
        self._connections = connections

    def connection(self, broker: str) -> Connection:
        if broker not in self._routes.sources:
            raise UnreachableError(f"no name server lists the broker {broker!r}: check that it is running")
        return self._connections.to(self._routes.sources[broker])

    async def ask(
        self,
        broker: str,
        code: int,
        fields: Mapping[str, object],
        body: object = None,
        accept: Container[int] = (Response.SUCCESS,),
        timeout: float = REQUEST_SECONDS,
    ) -> Command:
        # Apache's proxy passes a request on to the broker that `bname` names.
        request = Command(code, {name: str(value) for name, value in fields.items()} | {"bname": broker})
        if body is not None:
            request.body = encode_body(body)
        return await self.connection(broker).ask(request, timeout, accept)

    async def kind_of(self, broker: str) -> ServerKind:
        return await self.connection(broker).find_kind()

    async def min_offset(self, queue: MessageQueue) -> int:
        return integer_of(await self.ask(queue.broker_name, Request.GET_MIN_OFFSET, _queue_fields(queue)), "offset")

    async def max_offset(self, queue: MessageQueue) -> int:
        return integer_of(await self.ask(queue.broker_name, Request.GET_MAX_OFFSET, _queue_fields(queue)), "offset")

    async def offset_at(self, queue: MessageQueue, epoch_ms: int) -> int:
        """The offset of the first message stored at or after a time, or else the queue's end."""
        is_inexact = await self.kind_of(queue.broker_name) is ServerKind.APACHE_4
        fields = _queue_fields(queue, timestamp=epoch_ms - 1 if is_inexact else epoch_ms)
        offset = integer_of(await self.ask(queue.broker_name, Request.SEARCH_OFFSET_BY_TIMESTAMP, fields), "offset")
        while is_inexact:  # RocketMQ 4 finds any of the messages nearest in time, so start before them and read on.
            pulled = await self.pull(TOOLS_GROUP, queue, offset, subscribe(queue.topic, "*"), 32)
            earlier = [message for message in pulled.messages if message.record.store_time < epoch_ms]
            offset, is_inexact = offset + len(earlier), bool(earlier)
        return offset

    async def committed_offset(self, group: str, queue: MessageQueue, zero_will_do: bool = False) -> int | None:
        """None if the group has none. RocketMQ 4 may say 0 for that, and only its table of all offsets tells."""
        broker, fields = queue.broker_name, _queue_fields(queue, consumerGroup=group, setZeroIfNotFound="false")
        accept = (Response.SUCCESS, Response.QUERY_NOT_FOUND)
        response = await self.ask(broker, Request.QUERY_CONSUMER_OFFSET, fields, accept=accept)
        offset = integer_of(response, "offset") if response.code == Response.SUCCESS else None
        if offset == 0 and not zero_will_do and ServerKind.of(response) is ServerKind.APACHE_4:
            table = body_of(await self.ask(broker, Request.GET_ALL_CONSUMER_OFFSET, {}), _AllOffsets).offset_table
            return table.get(f"{queue.topic}@{group}", {}).get(queue.queue_id)
        return offset

    async def commit_offset(self, group: str, queue: MessageQueue, offset: int) -> None:
        code, fields = Request.UPDATE_CONSUMER_OFFSET, _queue_fields(queue, consumerGroup=group, commitOffset=offset)
        accept = (Response.SUCCESS, Response.SUBSCRIPTION_GROUP_NOT_EXIST)
        if (await self.ask(queue.broker_name, code, fields, accept=accept)).code != Response.SUCCESS:
            await self.require_group(queue.broker_name, group, queue.topic)
            await self.ask(queue.broker_name, code, fields)

    async def require_group(self, broker: str, group: str, topic: str) -> None:
        """Have an Apache broker create a group, or raise if it won't. A pull does that, even from a missing queue."""
        try:
            await self.pull(group, MessageQueue(topic, broker, -1), 0, subscribe(topic, "*"), 1)
        except BrokerError as error:
            if error.code == Response.SUBSCRIPTION_GROUP_NOT_EXIST:
                cure = f"run mqadmin updateSubGroup -g {group}, or set autoCreateSubscriptionGroup=true"
                raise BrokerError(f"the broker {broker!r} has no group {group!r}: {cure}", error.code) from None

    async def pull(
        self, group: str, queue: MessageQueue, offset: int, subscription: Subscription, count: int, wait: float = 0.0
    ) -> Pulled:
        """The filter goes with each pull, so that no other member's heartbeat can change it."""
        fields = _queue_fields(
            queue,
            consumerGroup=group,
            queueOffset=offset,
            maxMsgNums=count,
            sysFlag=PullFlag.SUBSCRIPTION | (PullFlag.SUSPEND if wait else 0),
            commitOffset=0,
            suspendTimeoutMillis=int(wait * 1000),
            subscription=subscription.sub_string,
            subVersion=subscription.sub_version,
            expressionType=subscription.expression_type,
        )
        # An Apache broker looks for expired pulls only every 5 seconds.
        timeout = REQUEST_SECONDS + 2 * wait
        response = await self.ask(queue.broker_name, Request.PULL_MESSAGE, fields, None, _PULL_OUTCOMES, timeout)
        records = read_response(decode_records, response.body)
        topic = queue.topic
        if topic == retry_topic(group):
            messages = [ReceivedMessage(r, queue, r.properties.get(Property.RETRY_TOPIC, topic)) for r in records]
        else:
            messages = [ReceivedMessage(record, queue, topic) for record in records]
        if subscription.tags_set:
            tags = {record.properties.get(Property.TAGS) for record in records}
            if collisions := {tag for tag in tags if is_hash_collision(subscription, tag)}:
                messages = [message for message in messages if message.tag not in collisions]
        return Pulled(response.code, messages, integer_of(response, "nextBeginOffset"))

    async def members(self, broker: str, group: str) -> list[str]:
        response = await self.ask(broker, Request.GET_CONSUMER_LIST_BY_GROUP, {"consumerGroup": group})
        return body_of(response, ConsumerList).consumer_id_list

    async def subscriptions(self, broker: str, group: str) -> dict[str, Subscription]:
        response = await self.ask(broker, Request.GET_CONSUMER_CONNECTION_LIST, {"consumerGroup": group})
        return body_of(response, _GroupConnections).subscription_table

    async def lock(self, broker: str, locks: QueueLocks) -> list[MessageQueue]:
        """Take or renew locks, and return those that were granted."""
        return body_of(await self.ask(broker, Request.LOCK_BATCH_MQ, {}, locks), LockedQueues).queues

    async def unlock(self, broker: str, locks: QueueLocks) -> None:
        await self.ask(broker, Request.UNLOCK_BATCH_MQ, {}, locks)

    async def lag(self, group: str, subscriptions: Mapping[str, Subscription], own: Mapping[MessageQueue, int]) -> int:
        """How far the queues' ends are from the first message that the group wants and has not finished.

        `own` holds offsets that the brokers don't keep.
        """

        async def lag_of(queue: MessageQueue) -> int:
            offset = own[queue] if queue in own else await self.committed_offset(group, queue, zero_will_do=True)
            end = await self.max_offset(queue)
            offset = max(offset or 0, await self.min_offset(queue))
            subscription = subscriptions[queue.topic]
            while offset < end and subscription.sub_string != "*":
                pulled = await self.pull(group, queue, offset, subscription, 1)
                if pulled.messages:
                    return await self._count_from(queue, pulled.messages[0].offset)
                if pulled.next_offset <= offset:
                    break
                offset = pulled.next_offset
            return await self._count_from(queue, offset) if offset < end else 0

        # One topic after another, retries last: a message that fails meanwhile moves in that direction.
        lag = 0
        for topic in subscriptions:
            lag += sum(await gather(map(lag_of, (await self._routes.for_reading(topic)).readable)))
        return lag

    async def _count_from(self, queue: MessageQueue, offset: int) -> int:
        """The messages from `offset` on. qmesh counts them when asked, since a restore leaves a gap in its offsets."""
        response = await self.ask(queue.broker_name, Request.GET_MAX_OFFSET, _queue_fields(queue, countFrom=offset))
        return integer_of(response, "count") if "count" in response.fields else integer_of(response, "offset") - offset


def _queue_fields(queue: MessageQueue, **fields: object) -> dict[str, object]:
    return {"topic": queue.topic, "queueId": queue.queue_id, **fields}
