"""A message that the disk has no room for is refused, on every way in, and holds up nothing else."""

import json
from random import Random
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pika

from qmesh import amqp_connect
from qmesh.broker import MemoryDisk
from qmesh.client import ClientError, Message, Producer
from qmesh.service import BrokerInstance, BrokerOptions
from qmesh.testing import TestCase
from tests.support.processes import PATIENCE

DISK_BYTES = 1 << 20
TOO_LARGE = "x" * DISK_BYTES
REFUSAL = r"disk has room for 0\.\d MiB, not 1\.\d MiB"


class SmallDiskTests(TestCase):
    def setUp(self):
        options = BrokerOptions(amqp=0, rocketmq=0, nameserver=0, http=0)
        self.broker = self.enterContext(BrokerInstance(options, disk=MemoryDisk(DISK_BYTES)))
        self.open_channel().queue_declare("jobs", durable=True)

    def open_channel(self):
        return self.enterContext(pika.BlockingConnection(pika.URLParameters(self.broker.amqp_url))).channel()

    def assert_refused(self, send, *args):
        self.assertRegex(str(self.assertRaises((ClientError, pika.exceptions.AMQPError), send, *args)), REFUSAL)
        self.assert_goes_on()

    def assert_goes_on(self):
        channel = self.open_channel()
        channel.confirm_delivery()
        channel.basic_publish("", "jobs", b"small")
        self.assertEqual(channel.basic_get("jobs", auto_ack=True)[2], b"small")
        self.assertEqual(channel.queue_declare("jobs", passive=True).method.message_count, 0)

    def test_amqp(self):
        for version in ("0-8", "0-9-1", "0-10"):
            with amqp_connect(self.broker.amqp_url, version=version) as connection:
                self.assert_refused(connection.publish, "", "jobs", TOO_LARGE)

    def test_a_delayed_message(self):
        channel = self.open_channel()
        channel.confirm_delivery()
        channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
        properties = pika.BasicProperties(headers={"x-delay": 1000})
        self.assert_refused(channel.basic_publish, "later", "", TOO_LARGE, properties)

    def test_a_transaction_of_messages_that_would_each_fit(self):
        channel = self.open_channel()
        channel.tx_select()
        for _ in range(8):
            channel.basic_publish("", "jobs", bytes(DISK_BYTES // 8))
        self.assert_refused(channel.tx_commit)

    def test_rocketmq(self):
        producer = self.enterContext(Producer(self.broker.rocketmq_url, timeout=PATIENCE))
        self.assert_refused(producer.send, Message("orders", Random(1).randbytes(DISK_BYTES)))  # it can't be compressed

    def test_http(self):
        body = json.dumps({"routing_key": "jobs", "payload": TOO_LARGE, "payload_encoding": "string", "properties": {}})
        headers = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "Content-Type": "application/json"}
        request = Request(f"{self.broker.http_url}/api/exchanges/%2F/amq.default/publish", body.encode(), headers)
        with self.assertRaises(HTTPError, urlopen, request, timeout=PATIENCE) as response:
            self.assertRegex(response.read().decode(), REFUSAL)
        self.assert_goes_on()
