import random
from datetime import UTC, datetime
from uuid import UUID

import attrs
from zope.interface.verify import verifyObject

from qmesh.broker import IAmendingCodec, ImpersonationError, NeutralMessage, UnconvertibleError
from qmesh.broker.access import User
from qmesh.broker.access.rules import Access
from qmesh.protocols.amqp010.server.codec import Amqp010Codec
from qmesh.protocols.amqp010.server.payloads import MessageValidator, build_message, split
from qmesh.protocols.amqp010.wire.errors import ProtocolError, SessionError
from qmesh.protocols.amqp010.wire.properties import DeliveryProperties, Header, decode_header, encode_header
from qmesh.testing import TestCase
from tests.protocols.amqp010.wire import samples

CODEC = Amqp010Codec()
TEXTS = ("content_type", "content_encoding", "correlation_id", "type", "user_id", "app_id")


class CodecTests(TestCase):
    def test_interface(self):
        self.assertTrue(verifyObject(IAmendingCodec, CODEC))

    def test_round_trip(self):
        for seed in range(200):
            chance = random.Random(seed)
            neutral = NeutralMessage(
                body=chance.randbytes(chance.randrange(9)),
                exchange=samples.text(chance),
                routing_key=samples.text(chance),
                headers=samples.table(chance),
                persistent=chance.random() < 0.5,
                priority=chance.choice([None, 0, 9]),
                ttl_ms=chance.choice([None, 1, 10**10]),
                timestamp=chance.choice([None, datetime.fromtimestamp(chance.randrange(2**31), UTC)]),
                message_id=chance.choice([None, "order-1", str(UUID(int=seed))]),
                reply_to=chance.choice([None, "replies", "/exchange/amq.topic/a/b"]),
                **{name: chance.choice([None, samples.text(chance)]) for name in TEXTS},
            )
            self.assertEqual(CODEC.decode(CODEC.encode(neutral)), neutral, seed)

    def test_a_timestamp_is_read_in_either_unit(self):
        for timestamp in 1_800_000_000, 1_800_000_000_000:
            message = build_message(Header(DeliveryProperties(timestamp=timestamp)), b"")
            self.assertEqual(CODEC.decode(message).timestamp, datetime.fromtimestamp(1_800_000_000, UTC))

    def test_what_cannot_be_carried(self):
        for fields in {"routing_key": "k" * 256}, {"headers": {"n" * 256: 1}}, {"correlation_id": "c" * 65536}:
            self.assertRaises(UnconvertibleError, CODEC.encode, attrs.evolve(NeutralMessage(body=b""), **fields))


GUEST = User("guest")
GUEST.grant((), {}, unrestricted=True)


class IntakeTests(TestCase):
    intake = MessageValidator("there", Access(GUEST, "/"))

    def test_only_the_exchange_changes(self):
        for seed in range(500):
            header = samples.header(random.Random(seed))
            header.delivery.ttl = (None, 0, 60_000, 2**63)[seed % 4]
            admitted = self.intake.validate(encode_header(header), b"body")
            header.delivery.exchange = "there"
            self.assertEqual(admitted, (header.delivery.routing_key or "", build_message(header, b"body")), seed)

    def test_no_header_at_all(self):
        key, message = self.intake.validate(b"", b"")
        self.assertEqual((key, decode_header(split(message.payload)[0]).delivery.exchange), ("", "there"))

    def test_whatever_is_admitted_decodes(self):
        for seed in range(2000):
            chance = random.Random(seed)
            data = bytearray(encode_header(samples.header(chance)))
            data[chance.randrange(len(data))] = chance.getrandbits(8)
            try:
                key, message = self.intake.validate(bytes(data), b"body")
            except (ProtocolError, SessionError, ImpersonationError):
                continue
            neutral = CODEC.decode(message)
            self.assertEqual((neutral.exchange, neutral.routing_key, neutral.body), ("there", key, b"body"), seed)
