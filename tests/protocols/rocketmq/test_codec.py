from datetime import UTC, datetime
from decimal import Decimal

from zope.interface.verify import verifyObject

from qmesh.broker import ICodec, NeutralMessage, UnconvertibleError
from qmesh.protocols.rocketmq.server.codec import RocketMQCodec
from qmesh.protocols.rocketmq.server.payload import to_message, to_record
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.compression import Codec, compress
from qmesh.protocols.rocketmq.wire.records import Record
from qmesh.testing import TestCase
from tests.broker.harness import PlainCodec, message
from tests.protocols.rocketmq.harness import TRACING, FrontTestCase
from tests.support.formats import Format

CODEC = RocketMQCodec()
WHEN = datetime(2030, 1, 2, tzinfo=UTC)


class CodecTests(TestCase):
    def test_interface(self):
        self.assertTrue(verifyObject(ICodec, CODEC))

    def test_to_neutral(self):
        properties = {"TAGS": "paid", "KEYS": "a b", "UNIQ_KEY": "u", "WAIT": "true", "type": "x", "user_id": "root"}
        record = Record("t", compress(b"hi", Codec.ZSTD), properties, sys_flag=Codec.ZSTD, born_time=1893542400000)
        expected = NeutralMessage(
            body=b"hi",
            exchange="qmesh.topic.t",
            routing_key="paid",
            message_id="u",
            timestamp=WHEN,
            type="x",
            headers={"KEYS": "a b", "type": "x", "user_id": "root"},
        )
        self.assertEqual(CODEC.decode(to_message(record)), expected)

    def test_from_neutral(self):
        headers = {"n": 1, "ok": True, "d": Decimal("1.5"), "raw": b"x", "at": WHEN, "list": [1, "a"], "none": None}
        neutral = NeutralMessage(
            body=b"hi", exchange="qmesh.topic.t", routing_key="paid", message_id="u", priority=3, headers=headers
        )
        record = to_record(CODEC.encode(neutral))
        self.assertEqual((record.topic, record.body), ("t", b"hi"))
        self.assertEqual(
            record.properties,
            {"n": "1", "ok": "true", "d": "1.5", "raw": "x", "at": "2030-01-02T00:00:00Z", "list": '[1,"a"]'}
            | {"TAGS": "paid", "UNIQ_KEY": "u", "priority": "3"},
        )

    def test_what_cannot_be_carried_is_named(self):
        for fields, cause in (
            ({"body": b""}, "body"),
            ({"headers": {"raw": b"\xff"}}, "'raw' is binary"),
            ({"headers": {"odd": "a\x01b"}}, "'odd'"),
            ({"headers": {"long": "x" * 40_000}}, "properties"),
        ):
            error = self.assertRaises(UnconvertibleError, CODEC.encode, NeutralMessage(**{"body": b"x"} | fields))
            self.assertIn(cause, str(error))
        damaged = to_message(Record("t", b"not zlib", sys_flag=Codec.ZLIB))
        self.assertRaises(UnconvertibleError, CODEC.decode, damaged)


class CrossingTests(FrontTestCase):
    def load_codec(self, format):
        return CODEC if format is Format.ROCKETMQ else PlainCodec()

    def test_another_protocols_message_is_filtered_pulled_alike_each_time_and_retried(self):
        self.client.update_topic(queues=1)
        for key in ("new", "paid"):
            foreign = message(key.encode(), exchange="qmesh.topic.t", routing_key=key, headers={"n": 1})
            self.broker.virtual_host("/").publish("qmesh.topic.t", key, foreign)
        self.pump()
        [record] = self.client.records(expression="paid")
        self.assertEqual(
            (record.body, record.properties), (b"paid", {"TAGS": "paid", "n": "1", "priority": "0"} | TRACING)
        )
        self.advance(1)
        self.assertEqual(self.client.records(1), [record])
        self.client.ask(Request.CONSUMER_SEND_MSG_BACK, group="g", offset=record.position, delayLevel=-1)
        self.assertEqual(self.client.records(topic="%DLQ%g")[0].body, b"paid")
