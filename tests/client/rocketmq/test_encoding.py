import enum
from datetime import UTC, datetime, timedelta

from qmesh.client import InvalidMessageError, Message
from qmesh.client.rocketmq.encoding import encode_message
from qmesh.protocols.rocketmq.wire.properties import decode_properties
from qmesh.testing import TestCase


def properties_of(**fields):
    properties = decode_properties(encode_message(Message("t", "x", **fields), "ID").properties)
    assert properties.pop("UNIQ_KEY") == "ID"
    return properties


class EncodingTests(TestCase):
    def test_fields_become_properties(self):
        kind = enum.Enum("Kind", {"PAID": "paid"}, type=str).PAID
        for fields, expected in [
            ({"tag": kind, "properties": {kind: kind}}, {"TAGS": "paid", "paid": "paid"}),
            ({"keys": "one"}, {"KEYS": "one"}),
            ({"keys": ["a", "b"]}, {"KEYS": "a b"}),
            ({"delay": 0.0001}, {"TIMER_DELAY_MS": "1"}),
            ({"delay": timedelta(minutes=1)}, {"TIMER_DELAY_MS": "60000"}),
            ({"deliver_at": datetime.fromtimestamp(5.25, UTC)}, {"TIMER_DELIVER_MS": "5250"}),
            ({"deliver_at": 5.25}, {"TIMER_DELIVER_MS": "5250"}),
            ({"delay_level": 18}, {"DELAY": "18"}),
        ]:
            self.assertEqual(properties_of(**fields), expected)

    def test_a_buffer_is_copied(self):
        body = bytearray(b"before")
        entry = encode_message(Message("t", body), "ID")
        body[:] = b"after"
        self.assertEqual(entry.body, b"before")

    def test_what_rocketmq_would_refuse_or_change_is_refused_with_its_cause(self):
        for fields, cause in [
            ({"topic": "a.b"}, "topic name 'a.b' is illegal"),
            ({"topic": None}, "not NoneType"),
            ({"body": b""}, "this one has 0"),
            ({"body": bytes(4 * 2**20 + 1)}, "this one has 4194305"),
            ({"body": {"a": 1}}, "serialise it first"),
            ({"body": "\ud800"}, "surrogates"),
            ({"tag": ""}, "the tag"),
            ({"keys": ["a b"]}, "holds a space"),
            ({"keys": [17]}, "a key must be a str"),
            ({"flag": 2**31}, "32-bit"),
            ({"properties": {"n": 1}}, "the property 'n' must be a str"),
            ({"properties": {"n": ""}}, "not empty"),
            ({"properties": {"n": "a\x02TAGS\x01b"}}, "U+0001"),
            ({"properties": {"n": "é" * 17000}}, "over the limit"),
            ({"properties": {"TRAN_MSG": "true"}}, "reserved"),
            ({"delay": -1}, "not negative"),
            ({"delay": float("nan")}, "not negative"),
            ({"delay": 1, "delay_level": 1}, "only one"),
            ({"delay_level": 19}, "1 to 18"),
        ]:
            message = Message(**{"topic": "t", "body": "x"} | fields)
            self.assertIn(cause, str(self.assertRaises(InvalidMessageError, encode_message, message, "ID")))
