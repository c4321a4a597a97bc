"""The client on Apache RocketMQ, alone and beside Apache's Java client, and the event bus that is built on it."""

import contextlib
import itertools
from pathlib import Path

import pytest

from qmesh.client import Message, MessageQueue
from qmesh.protocols.rocketmq.wire.allocation import allocate
from qmesh.testing import TestCase
from tests.client.rocketmq.contract import ClientContract, OwnTopic, bodies, numbers, poll
from tests.client.rocketmq.restarts import Restarts
from tests.events.contract import InProcessContract, ProcessContract
from tests.support.apache_rocketmq import apache_rocketmq
from tests.support.processes import wait_until
from tests.support.rocketmq_drivers import Console

pytestmark = pytest.mark.usefixtures("on_apache")


@pytest.fixture(scope="module")
def apache():
    with apache_rocketmq(transactionCheckInterval=1000, registerNameServerPeriod=10_000) as servers:
        yield servers


@pytest.fixture(scope="class")
def on_apache(request, apache):
    name_server, broker = apache
    request.cls.url, request.cls.name_server, request.cls.brokers = name_server.url, name_server, [broker]


@pytest.fixture(scope="class")
def with_java(request, apache):
    with Console(Path(__file__).with_name("Partner.java"), name_servers=[apache[0].address]) as request.cls.console:
        yield


class ContractTests(ClientContract, TestCase):
    pass


class EventBusTests(InProcessContract, ProcessContract, TestCase):
    """Here, and not in a file of their own, to save starting another server."""


@pytest.mark.usefixtures("with_java")
class JavaTests(OwnTopic, TestCase):
    def java(self, *words):
        return [line[2:] for line in self.console.ask(*words).splitlines() if line.startswith("= ")]

    @contextlib.contextmanager
    def java_member(self, mode):
        self.java("join", self.group, self.topic, mode)
        try:
            yield
        finally:
            self.java("leave")

    def share_a_group(self, mode):
        queues, got = self.create_topic(queues=7), []
        members = [self.push(got.append, ordered=mode == "ordered") for _ in range(2)]

        def shares():
            ours = [[q.queue_id for q in member.assignment if q.topic == self.topic] for member in members]
            return [*ours, list(map(int, self.java("queues", self.topic)))]

        def is_split():
            now = shares()
            return sorted(map(len, now)) == [2, 2, 3] and sorted(itertools.chain(*now)) == list(range(7))

        with self.java_member(mode):
            wait_until(is_split, "three shares")
            self.send(numbers(70))
            wait_until(lambda: len(got) + len(self.java("inbox")) >= 70, "every message")
            self.assertEqual(len(self.java("inbox")), 10 * len(shares()[2]))
            self.assertCountEqual(bodies(got) + self.java("inbox"), numbers(70))
        self.wait_for_split(queues, *members)
        self.send(numbers(7, 70))
        wait_until(lambda: set(numbers(7, 70)) <= set(bodies(got)), "a message from every queue")
        wait_until(lambda: members[0].lag() == 0, "the commits")

    def test_a_group_shared_with_java(self):
        self.share_a_group("concurrent")

    def test_an_ordered_group_shared_with_java(self):
        self.share_a_group("ordered")

    def test_queues_are_divided_as_java_divides_them(self):
        names = ["b@1", "B@2", "10.0.0.9@1", "10.0.0.10@1", "\N{GRINNING FACE}", "\N{FULLWIDTH TILDE}"]
        for queue_count, member_count in itertools.product(range(1, 15), range(1, 7)):
            queues, members = [MessageQueue("t", "b", n) for n in range(queue_count)], names[:member_count]
            ours = [str([queue.queue_id for queue in allocate(queues, members, member)]) for member in members]
            self.assertEqual(ours, self.java("allocate", queue_count, *members))

    def test_keys_hash_to_javas_queues_and_compressed_bodies_cross_both_ways(self):
        self.create_topic(queues=7)
        keys, producer = ["order-17", "a-much-longer-key", "Köln", "x"], self.producer()
        ids = [self.java("send", self.topic, key)[0] for key in keys]
        got = {message.message_id: message for message in poll(self.pull(group=f"{self.group}-ours"), 4)}
        for key, message in zip(keys, map(got.get, ids), strict=True):
            self.assertEqual((message.body.decode(), message.tag, message.keys), (key * 5000, "tag", ["one", "two"]))
            self.assertEqual(producer.send(Message(self.topic, "ours"), order_key=key).queue, message.queue)
        for compression in ("zlib", "lz4", "zstd"):
            self.producer(compression=compression).send(Message(self.topic, compression * 5000))
        with self.java_member("concurrent"):
            expected = {compression * 5000 for compression in ("zlib", "lz4", "zstd")}
            wait_until(lambda: expected <= set(self.java("inbox")), "Java to read each compression")

    def test_requests_and_replies_cross_both_ways(self):
        self.create_topic()
        producer = self.producer()
        replier = self.push(lambda request: producer.reply(request, "from Python"))
        self.assertEqual(self.java("request", self.topic, "hello"), ["from Python"])
        replier.shutdown()
        with self.java_member("concurrent"):
            self.assertEqual(producer.request(Message(self.topic, "hello")).body, b"from Java")


class RestartTests(Restarts, TestCase):
    """Last, since Apache's broker takes up to 10 seconds to register with a name server that has restarted."""
