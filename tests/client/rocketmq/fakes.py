"""Servers on loopback that answer as a test tells them to, for faults that a real broker won't show on demand."""

import collections

import msgspec

from qmesh.client import Producer
from qmesh.net import ChannelInitializer, EventLoopGroup, ServerBootstrap
from qmesh.protocols.rocketmq.remoting import Remoting
from qmesh.protocols.rocketmq.wire.bodies import (
    BrokerData,
    ClusterInfo,
    ConsumerList,
    Heartbeat,
    LockedQueues,
    QueueData,
    QueueLocks,
    TopicRoute,
)
from qmesh.protocols.rocketmq.wire.codes import Perm, Request, Response
from qmesh.protocols.rocketmq.wire.fastjson import decode_body, encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.ids import encode_offset_id
from qmesh.protocols.rocketmq.wire.records import Record, decode_batch, encode_record
from qmesh.testing import TestCase
from tests.client.rocketmq.contract import Clients
from tests.support.processes import PATIENCE

SENDS = (Request.SEND_MESSAGE_V2, Request.SEND_BATCH_MESSAGE)


def refuse(code, remark="because the test says so"):
    return lambda request: request.reply(code, remark=remark)


def ignore(request):
    return None


class FakeServer:
    """`answers` maps a code to a function from request to response. Those in `once` are used first, one time each."""

    apache_version = None
    """Set it to sign the responses as Apache's server of that version does."""

    def __init__(self, loop, answers):
        self.loop = loop
        self.answers = answers
        self.once = collections.defaultdict(list)
        self.requests = collections.defaultdict(list)
        self.peers = []
        self.listener = ServerBootstrap(loop, loop, child_handler=ChannelInitializer(self._accept)).bind("127.0.0.1:0")
        self.address = f"127.0.0.1:{self.listener.port}"

    def hang_up(self, _request=None):
        for peer in self.peers:
            peer.channel.abort()

    def stop(self):
        self.listener.close().result()
        self.listener.close_children().result()

    def _accept(self, channel):
        self.peers.append(Remoting(dict.fromkeys(Request, self._answer)).install(channel))

    def _answer(self, _, request):
        self.requests[request.code].append(request)
        once = self.once[request.code]
        response = (once.pop(0) if once else self.answers.get(request.code, Command.reply))(request)
        if response and self.apache_version:
            response.language, response.version = "JAVA", self.apache_version
        return response


class FakeNameServer(FakeServer):
    def __init__(self, loop, brokers, topics=("orders",)):
        answers = {Request.GET_ROUTEINFO_BY_TOPIC: self._route, Request.GET_BROKER_CLUSTER_INFO: self._cluster}
        super().__init__(loop, answers)
        self.brokers = list(brokers)
        self.topics = set(topics)

    def _broker_data(self):
        return [BrokerData("cluster", broker.name, {broker.id: broker.address}) for broker in self.brokers]

    def _route(self, request):
        if request.text("topic") not in self.topics or not self.brokers:
            return request.reply(Response.TOPIC_NOT_EXIST)
        queues = [QueueData(broker.name, broker.queues, broker.queues, Perm.READ_WRITE) for broker in self.brokers]
        return request.reply(body=encode_body(TopicRoute(self._broker_data(), queues)))

    def _cluster(self, request):
        return request.reply(body=encode_body(ClusterInfo({data.broker_name: data for data in self._broker_data()})))


class FakeBroker(FakeServer):
    """Keeps all that it is sent in one list, `stored`, which every queue then reads."""

    def __init__(self, loop, name):
        answers = dict.fromkeys(SENDS, self.store) | {
            Request.PULL_MESSAGE: self._pull,
            Request.QUERY_CONSUMER_OFFSET: refuse(Response.QUERY_NOT_FOUND),
            Request.GET_MIN_OFFSET: lambda request: request.reply(fields={"offset": "0"}),
            Request.GET_MAX_OFFSET: self._end,
            Request.SEARCH_OFFSET_BY_TIMESTAMP: self._end,
            Request.GET_CONSUMER_LIST_BY_GROUP: self._members,
            Request.LOCK_BATCH_MQ: self._lock,
        }
        super().__init__(loop, answers)
        self.name, self.id, self.queues = name, 0, 1
        self.stored = []
        self.grants_locks = True

    @property
    def committed(self):
        return [request.integer("commitOffset") for request in self.requests[Request.UPDATE_CONSUMER_OFFSET]]

    def store(self, request):
        is_batch = request.code == Request.SEND_BATCH_MESSAGE
        offset = len(self.stored)
        self.stored += [entry.body for entry in decode_batch(request.body)] if is_batch else [request.body]
        ids = ",".join(encode_offset_id(("127.0.0.1", 1), at) for at in range(offset, len(self.stored)))
        return request.reply(fields={"msgId": ids, "queueId": request.text("e"), "queueOffset": str(offset)})

    def _end(self, request):
        return request.reply(fields={"offset": str(len(self.stored))})

    def _pull(self, request):
        start = request.integer("queueOffset")
        found = self.stored[start : start + request.integer("maxMsgNums")]
        records = [Record("orders", body, queue_offset=at, position=at) for at, body in enumerate(found, start)]
        fields = {"nextBeginOffset": str(start + len(found))}
        code = Response.SUCCESS if found else Response.PULL_NOT_FOUND
        return request.reply(code, fields, b"".join(map(encode_record, records)))

    def _members(self, request):
        ids = {msgspec.json.decode(beat.body, type=Heartbeat).client_id for beat in self.requests[Request.HEART_BEAT]}
        return request.reply(body=encode_body(ConsumerList(sorted(ids))))

    def _lock(self, request):
        asked = decode_body(request.body, QueueLocks).mq_set
        return request.reply(body=encode_body(LockedQueues(asked if self.grants_locks else [])))


class FakeClusterCase(Clients, TestCase):
    """The brokers `a` and `b` hold one queue each of the topic "orders"."""

    def setUp(self):
        super().setUp()
        group = EventLoopGroup(1, name="fake-servers")
        self.addCleanup(group.shutdown)
        self.loop = group.next()
        self.a, self.b = FakeBroker(self.loop, "a"), FakeBroker(self.loop, "b")
        self.names = FakeNameServer(self.loop, [self.a, self.b])
        self.url = f"rocketmq://{self.names.address}"

    def producer(self, url=None, **settings):
        return self.started(Producer(url or self.url, **{"timeout": PATIENCE} | settings))
