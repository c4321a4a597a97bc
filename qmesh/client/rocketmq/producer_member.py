"""A producer's membership of its group: the heartbeats that let brokers send it replies and transaction checks."""

import contextlib

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from qmesh.client.errors import BacklogFullError, ClientError, RequestTimeoutError
from qmesh.client.rocketmq.connections import Connection
from qmesh.client.rocketmq.instance import HEARTBEAT_SECONDS, Member
from qmesh.client.rocketmq.message import ReceivedMessage
from qmesh.client.rocketmq.sender import Sender, SenderConfig
from qmesh.client.rocketmq.sends import Send
from qmesh.client.rocketmq.transactions import Checker
from qmesh.client.tasks import Backoff, Tasks, Wakeup, attempt_all, sleep
from qmesh.net import Address
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue, ProducerData
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.properties import Property, decode_properties
from qmesh.protocols.rocketmq.wire.records import Record, decode_records

ROUTE_REFRESH_SECONDS = 30.0


class ProducerMember(Member):
    sender: Sender

    def __init__(self, group: str, checker: Checker | None, requests_max: int) -> None:
        super().__init__(ProducerData(group))
        self._checker = checker
        self._requests_max = requests_max
        self._replies: dict[str, Deferred[ReceivedMessage]] = {}
        self._wakeup: Wakeup | None = None

    def start(self, tasks: Tasks, config: SenderConfig) -> None:
        self._wakeup = wakeup = Wakeup(self.instance.loop)
        self.sender = Sender(self.instance, tasks, config, wakeup.set)
        tasks.spawn(self._send_heartbeats(wakeup))
        tasks.spawn(self._refresh_routes())

    async def request(self, send: Send, correlation_id: str) -> ReceivedMessage:
        """Send, and wait for the reply."""
        if len(self._replies) >= self._requests_max:
            raise BacklogFullError(f"{len(self._replies)} requests are waiting for replies: wait, or raise pending_max")
        replied = self._replies[correlation_id] = Deferred()

        def fail(reason: Failure | Exception) -> None:
            if not replied.called:
                replied.errback(reason)

        asking = Deferred.fromCoroutine(self._ask(send)).addErrback(fail)
        late = RequestTimeoutError(f"no reply came in {send.timeout:g} s: check that a consumer replies on this topic")
        loop = self.instance.loop
        timer = loop.schedule(send.timeout, loop.schedule, 0, fail, late)  # The second timer runs after one more read.
        try:
            return await replied
        finally:
            del self._replies[correlation_id]
            timer.cancel()
            asking.cancel()

    def connection_lost(self, address: Address) -> None:
        if self._wakeup is not None:
            self._wakeup.set()

    def serve(self, connection: Connection, request: Command) -> Command | None:
        if request.code == Request.PUSH_REPLY_MESSAGE_TO_CLIENT:
            reply = _reply_in(request)
            replied = self._replies.get(reply.record.properties.get(Property.CORRELATION_ID, ""))
            if replied is not None and not replied.called:
                replied.callback(reply)
                return request.reply()
        elif request.code == Request.CHECK_TRANSACTION_STATE and self._checker is not None:
            for record in decode_records(request.body):
                if record.properties.get(Property.PRODUCER_GROUP) == self.group:
                    self._checker.check(connection, request, record)
                    return request.reply()
        return None

    async def _ask(self, send: Send) -> None:
        # A broker can pass a reply only to a client whose heartbeat it has had.
        route = await self.instance.routes.for_sending(send.topic, ROUTE_REFRESH_SECONDS)
        await attempt_all(self.instance.send_heartbeat(self, broker) for broker in route.brokers)
        self.sender.backlog.put_blocking(send, send.size, 0)
        assert send.future is not None
        await send.future

    async def _send_heartbeats(self, wakeup: Wakeup) -> None:
        """A transactional producer registers with every broker, since any may hold another member's half message."""
        backoff = Backoff(0.25, HEARTBEAT_SECONDS / 6)
        while True:
            brokers = self.sender.brokers
            if self._checker is not None:
                with contextlib.suppress(ClientError):
                    brokers.update(await self.instance.routes.discover_brokers())
            masters = brokers & self.instance.routes.masters.keys()
            await attempt_all(self.instance.send_heartbeat(self, broker) for broker in masters)
            await sleep(self.instance.loop, 0.1)
            await wakeup.wait(backoff.next())

    async def _refresh_routes(self) -> None:
        while True:
            await sleep(self.instance.loop, ROUTE_REFRESH_SECONDS)
            self.sender.refresh_routes()


def _reply_in(request: Command) -> ReceivedMessage:
    record = Record(
        request.text("topic"),
        request.body,
        decode_properties(request.fields.get("properties", "")),
        queue_id=request.integer("queueId", 0),
        flag=request.integer("flag", 0),
        sys_flag=request.integer("sysFlag", 0),
        born_time=request.integer("bornTimestamp", 0),
        store_time=request.integer("storeTimestamp", 0),
    )
    return ReceivedMessage(record, MessageQueue(record.topic, "", record.queue_id), record.topic)
