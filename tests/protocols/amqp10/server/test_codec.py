import random
from datetime import UTC, datetime
from uuid import UUID

import attrs
from zope.interface.verify import verifyObject

from qmesh.broker import NO_TTL, Amendment, IAmendingCodec, Message, NeutralMessage, UnconvertibleError
from qmesh.protocols.amqp10.server.codec import Amqp10Codec
from qmesh.protocols.amqp10.server.payloads import FORMAT, route_prefix, sections_of
from qmesh.protocols.amqp10.wire import sections as s
from qmesh.protocols.amqp10.wire.sections import Header, Properties, Sections, encode_section
from qmesh.protocols.amqp10.wire.values import Described, Symbol
from qmesh.testing import TestCase
from tests.protocols.conversion_samples import random_neutral

CODEC = Amqp10Codec()


def stored(*sections, ttl_ms=NO_TTL):
    return Message(FORMAT, route_prefix("x", "k") + b"".join(sections), 0, ttl_ms)


class CodecTests(TestCase):
    def test_interface(self):
        verifyObject(IAmendingCodec, CODEC)

    def test_round_trip(self):
        for seed in range(300):
            neutral = random_neutral(random.Random(seed))
            has_subject = neutral.exchange and neutral.routing_key
            headers = neutral.headers | ({"x-amqp-subject": neutral.routing_key} if has_subject else {})
            self.assertEqual(CODEC.decode(CODEC.encode(neutral)), attrs.evolve(neutral, headers=headers), seed)

    def test_bodies(self):
        data, sequence = encode_section(s.DATA, b"ab"), encode_section(s.SEQUENCE, [1])
        a_map = encode_section(s.VALUE, {"a": 1})
        for body, expected in [
            (b"", (b"", None, None)),
            (data * 2, (b"abab", None, None)),
            (encode_section(s.VALUE, None), (b"", None, None)),
            (encode_section(s.VALUE, b"raw"), (b"raw", None, None)),
            (encode_section(s.VALUE, "é"), ("é".encode(), "text/plain", None)),
            (a_map, (a_map, None, "amqp-1.0")),
            (sequence * 2, (sequence * 2, None, "amqp-1.0")),
        ]:
            neutral = CODEC.decode(stored(Header().encode(), body, encode_section(s.FOOTER, {})))
            self.assertEqual((neutral.body, neutral.content_type, neutral.type), expected)

    def test_what_only_amqp_1_0_has_becomes_plain(self):
        properties = Properties(UUID(int=1), to="t", reply_to="/queues/a%2Fb", correlation_id=b"\xff", group_sequence=3)
        values = encode_section(s.APPLICATION_PROPERTIES, {"s": Symbol("s"), "d": Described(1, UUID(int=1))})
        neutral = CODEC.decode(stored(properties.encode(), values))
        uuid = "00000000-0000-0000-0000-000000000001"
        self.assertEqual((neutral.message_id, neutral.correlation_id, neutral.reply_to), (uuid, "ff", "a/b"))
        self.assertEqual(neutral.headers, {"s": "s", "d": uuid, "x-amqp-to": "t", "x-amqp-group-sequence": 3})
        self.assertIs(type(neutral.headers["s"]), str)

    def test_application_properties_stay_simple(self):
        message = CODEC.encode(NeutralMessage(body=b"", headers={"a": 1, "list": [1], "x-death": [{}]}))
        sections = Sections(sections_of(message.payload))
        self.assertEqual(sections.map(s.APPLICATION_PROPERTIES), {"a": 1})
        self.assertEqual(
            sections.map(s.ANNOTATIONS),
            {"x-death": [{}], "x-exchange": "", "x-routing-key": "", "x-opt-headers": {"list": [1]}},
        )

    def test_refusals(self):
        self.assertRaises(UnconvertibleError, CODEC.encode, NeutralMessage(body=b"", content_type="é"))
        self.assertRaises(UnconvertibleError, CODEC.decode, stored(b"\x00\x53\x74\xc1\x02\x09\x40"))

    def test_what_can_be_read_of_a_malformed_message_is_salvaged(self):
        sound = {
            s.ANNOTATIONS: encode_section(s.ANNOTATIONS, {Symbol("x-a"): 1}),
            s.PROPERTIES: Properties("id").encode(),
            s.APPLICATION_PROPERTIES: encode_section(s.APPLICATION_PROPERTIES, {"b": 2}),
        }
        for kind, code, expected in [
            (s.ANNOTATIONS, 0xC1, ({"b": 2}, "id")),
            (s.PROPERTIES, 0xC0, ({"x-a": 1, "b": 2}, None)),
            (s.APPLICATION_PROPERTIES, 0xC1, ({"x-a": 1}, "id")),
        ]:
            message = stored(*(sound | {kind: bytes((0, 0x53, kind, code, 2, 9, 0x40))}).values())
            self.assertRaises(UnconvertibleError, CODEC.decode, message)
            neutral = CODEC.salvage(CODEC.amend(message, Amendment(headers={"x-death": 3})))
            self.assertEqual((neutral.routing_key, neutral.headers.pop("x-death")), ("k", 3))
            self.assertEqual((neutral.headers, neutral.message_id), expected)

    def test_an_id_may_not_be_a_collection(self):
        """An array repeats its descriptor for free, so the text of a small one could take gigabytes."""
        for name in ("message_id", "correlation_id"):
            section = encode_section(
                s.PROPERTIES, [[1] if each == name else None for each in Properties.__match_args__]
            )
            self.assertRaises(UnconvertibleError, CODEC.decode, stored(section))

    def test_amending_keeps_all_other_bytes(self):
        a_short = b"\xa3\x03x-a\x61\x00\x07"
        annotations = b"\x00\x53\x72\xc1\x0f\x04" + a_short + b"\xa3\x03x-b\x40"
        bare = Properties(1).encode() + encode_section(s.APPLICATION_PROPERTIES, {"x-b": "old"})
        moment = datetime.fromtimestamp(5, UTC)
        amendment = Amendment(headers={"x-b": moment}, routing_key="new", clears_ttl=True)
        amended = CODEC.amend(stored(Header(True, ttl=5).encode(), annotations, bare, ttl_ms=5), amendment)
        self.assertIn(a_short, amended.payload)
        self.assertTrue(amended.payload.endswith(bare))
        neutral = CODEC.decode(amended)
        self.assertEqual(
            (neutral.exchange, neutral.routing_key, neutral.ttl_ms, neutral.headers),
            ("x", "new", None, {"x-a": 7, "x-b": moment}),
        )
