"""The four codecs together. tests/interop/test_conversion.py does the like with real clients."""

import itertools
import math
import random
from datetime import UTC, datetime
from decimal import Decimal

import attrs

from qmesh.broker import Amendment, Codecs, NeutralMessage, UnconvertibleError
from qmesh.protocols.amqp010.server.codec import Amqp010Codec
from qmesh.protocols.amqp09.server.codec import AmqpCodec
from qmesh.protocols.amqp10.server.codec import Amqp10Codec
from qmesh.protocols.rocketmq.server.codec import RocketMQCodec
from qmesh.protocols.rocketmq.server.payload import to_message
from qmesh.protocols.rocketmq.wire.codes import SysFlag
from qmesh.protocols.rocketmq.wire.records import Record
from qmesh.testing import TestCase
from tests.protocols.conversion_samples import random_neutral
from tests.support.formats import Format, with_codecs

AMQP = (Format.AMQP_0_9_1, Format.AMQP_0_10, Format.AMQP_1_0)
KINDS = dict(zip((*AMQP, Format.ROCKETMQ), (AmqpCodec, Amqp010Codec, Amqp10Codec, RocketMQCodec), strict=True))
CODECS = Codecs(with_codecs(lambda format: KINDS[format]()))


def nested(depth):
    return {"n": nested(depth - 1)} if depth else 1


EARLIEST, LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
AWKWARD_VALUES = [
    *(2**64 - 1, -(2**63), math.nan, math.inf, "\x01", "x" * 70_000, b"\xff", EARLIEST, LATEST, nested(40)),
    *map(Decimal, ("NaN", "-Infinity", "1E+6000", "1E-6000", "1." + "1" * 33, "-0")),
]
AWKWARD_FIELDS = [
    *({"headers": {name: value}} for name in ("a", "x-a") for value in AWKWARD_VALUES),
    *({"headers": {name: 1}} for name in ("", "x-é", "n" * 300, "x-opt-headers", "x-message-id", "x-death", "CC")),
    *({name: text} for name in ("message_id", "reply_to", "content_type", "user_id") for text in ("", "é" * 200)),
    *({"timestamp": each} for each in (EARLIEST, LATEST)),
    *({"ttl_ms": each} for each in (0, 315_360_000_000)),
    {"headers": {str(number): number for number in range(12_000)}},
    {"routing_key": "k" * 300},
    {"priority": 255},
    {"body": b""},
]


class ConversionTests(TestCase):
    def test_amqp_versions_agree(self):
        for seed, (source, target) in itertools.product(range(100), itertools.permutations(AMQP, 2)):
            sent = random_neutral(random.Random(seed))
            got = CODECS.decode(CODECS.convert(CODECS[source].encode(sent), target))
            got.headers.pop("x-amqp-subject", None)
            self.assertEqual(got, sent, (seed, source, target))

    def test_rocketmq_keeps_text(self):
        for seed, format in itertools.product(range(100), AMQP):
            sent = attrs.evolve(random_neutral(random.Random(seed)), exchange="qmesh.topic.t", headers={"a": "é"})
            got = CODECS.decode(CODECS.convert(CODECS[format].encode(sent), Format.ROCKETMQ))
            for name in ("body", "exchange", "routing_key", "message_id", "correlation_id", "reply_to", "type"):
                self.assertEqual(getattr(got, name), getattr(sent, name), (seed, format, name))
            self.assertEqual((got.headers["a"], got.user_id, got.ttl_ms), ("é", None, None))

    def test_an_awkward_message_is_converted_or_refused_and_nothing_else(self):
        converted = refused = 0
        for fields, source in itertools.product(AWKWARD_FIELDS, Format):
            neutral = NeutralMessage(**{"body": b"m"} | fields)
            try:
                message = CODECS[source].encode(neutral)
            except UnconvertibleError:
                continue
            if source in AMQP:
                amended = CODECS.amend(message, Amendment(headers={"x-n": 1}))
                self.assertEqual((amended.format, CODECS.decode(amended).headers["x-n"]), (source, 1))
            for target in Format:
                try:
                    self.assertEqual(CODECS.decode(CODECS.convert(message, target)).body, neutral.body)
                    converted += 1
                except UnconvertibleError as error:
                    self.assertIn("can't carry", str(error))
                    refused += 1
        self.assertTrue(converted > 400 and refused > 50, (converted, refused))

    def test_a_rocketmq_message_is_amended_in_a_format_that_can_carry_it(self):
        for tag, format in [("short", Format.AMQP_0_9_1), ("long" * 100, Format.AMQP_1_0)]:
            message = RocketMQCodec().encode(NeutralMessage(body=b"m", routing_key=tag))
            amended = CODECS.amend(message, Amendment(headers={"x-n": 1}))
            self.assertEqual((amended.format, CODECS.decode(amended).routing_key), (format, tag))

    def test_a_body_that_will_not_decompress_is_still_routed_by_its_tag(self):
        damaged = to_message(Record("t", b"not zlib", {"TAGS": "paid"}, sys_flag=SysFlag.COMPRESSED))
        self.assertRaises(UnconvertibleError, CODECS.decode, damaged)
        self.assertEqual(CODECS.routing_key(damaged), "paid")

    def test_properties_that_fit_no_frame_are_refused(self):
        """Offered to a consumer, they would cut it off, and each one after it."""
        for codec, size in (AmqpCodec(), 2**17), (Amqp010Codec(), 2**18):
            self.assertRaises(UnconvertibleError, codec.encode, NeutralMessage(body=b"m", headers={"a": bytes(size)}))
        nearly_full = Amqp010Codec().encode(NeutralMessage(body=b"m", headers={"a": bytes(2**18 - 100)}))
        amended = CODECS.amend(nearly_full, Amendment(headers={"x-n": bytes(100)}))
        self.assertEqual((amended.format, CODECS.decode(amended).headers.keys()), (Format.AMQP_1_0, {"a", "x-n"}))

    def test_a_history_that_will_not_encode_again_moves_to_another_format(self):
        """A name that isn't UTF-8 grows when it is decoded."""
        for format in Format.AMQP_0_9_1, Format.AMQP_0_10:
            message = CODECS[format].encode(NeutralMessage(body=b"m", headers={"x-death": [{"n" * 200: 1}]}))
            message.payload = message.payload.replace(b"n" * 200, b"\xff" * 200)
            amended = CODECS.amend(message, Amendment(headers=CODECS.decode(message).headers))
            self.assertEqual(amended.format, Format.AMQP_1_0)
