from datetime import UTC, datetime
from random import Random

from zope.interface.verify import verifyObject

from qmesh.broker import Amendment, IAmendingCodec, Message, NeutralMessage, UnconvertibleError
from qmesh.protocols.amqp09.server.codec import AmqpCodec
from qmesh.protocols.amqp09.wire.payloads import build_payload
from qmesh.protocols.amqp09.wire.properties import Properties
from qmesh.testing import TestCase
from tests.protocols.amqp09.wire import samples
from tests.support.formats import Format

CODEC = AmqpCodec()


class CodecTests(TestCase):
    def test_interface(self):
        verifyObject(IAmendingCodec, CODEC)

    def test_round_trip(self):
        texts = "content_type content_encoding message_id correlation_id reply_to type user_id app_id"
        for seed in range(100):
            random = Random(seed)
            neutral = NeutralMessage(
                body=random.randbytes(random.randrange(5)),
                exchange=samples.text(random),
                routing_key=samples.text(random),
                headers=samples.table(random),
                persistent=random.random() < 0.5,
                priority=random.choice([None, 0, 255]),
                ttl_ms=random.choice([None, 0, 2**37]),
                timestamp=random.choice([None, datetime(2030, 1, 2, tzinfo=UTC)]),
                **{name: random.choice([None, samples.text(random)]) for name in texts.split()},
            )
            self.assertEqual(CODEC.decode(CODEC.encode(neutral)), neutral, f"seed {seed}")

    def test_whatever_a_client_may_send_decodes(self):
        payload = build_payload("", "", Properties(correlation_id="\udcff", timestamp=2**64 - 1), b"")
        neutral = CODEC.decode(Message(Format.AMQP_0_9_1, payload, 0))
        self.assertEqual((neutral.correlation_id, neutral.timestamp), ("\\xff", None))

    def test_what_amqp_cannot_carry_is_named(self):
        deep = {}
        for _ in range(40):
            deep = {"k": deep}
        for fields in ({"message_id": "m" * 256}, {"headers": {"k": 2**64}}, {"headers": deep}):
            self.assertRaises(UnconvertibleError, CODEC.encode, NeutralMessage(body=b"", **fields))

    def test_a_history_that_cannot_be_written_back_is_unconvertible(self):
        stored = CODEC.encode(NeutralMessage(body=b""))
        history = [{"\N{REPLACEMENT CHARACTER}" * 255: 1}]  # how a name of 255 bad bytes is read
        self.assertRaises(UnconvertibleError, CODEC.amend, stored, Amendment(headers={"x-death": history}))

    def test_a_new_key_ends_the_extra_keys(self):
        message = CODEC.encode(NeutralMessage(body=b"m", headers={"CC": ["copy"]}, ttl_ms=5, priority=3))
        self.assertEqual(CODEC.decode(CODEC.amend(message, Amendment(headers={}))).extra_keys, ("copy",))
        amended = CODEC.amend(message, Amendment(headers={"a": 1}, exchange="x", routing_key="k", clears_ttl=True))
        expected = NeutralMessage(body=b"m", exchange="x", routing_key="k", headers={"a": 1}, priority=3)
        self.assertEqual((CODEC.decode(amended), amended.priority), (expected, 3))
