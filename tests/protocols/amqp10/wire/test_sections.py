import random

import msgspec

from qmesh.protocols.amqp10.wire import sections as s
from qmesh.protocols.amqp10.wire.errors import AmqpError
from qmesh.protocols.amqp10.wire.sections import Header, Properties, Sections, encode_section, find_sections
from qmesh.protocols.amqp10.wire.values import Described, Symbol
from qmesh.testing import TestCase

HEADER, DATA, VALUE = Header(True).encode(), encode_section(s.DATA, b"d"), encode_section(s.VALUE, "v")
FOOTER = encode_section(s.FOOTER, {})


class SectionTests(TestCase):
    def test_legal_messages(self):
        named = encode_section(Symbol("amqp:data:binary"), b"d")
        described = encode_section(s.VALUE, Described(1, Described(2, bytes(1000))))
        for message, kinds in [
            (HEADER, [s.HEADER]),
            (HEADER + DATA + named + FOOTER, [s.HEADER, s.DATA, s.DATA, s.FOOTER]),
            (described + FOOTER, [s.VALUE, s.FOOTER]),
        ]:
            self.assertEqual([span[0] for span in find_sections(message)], kinds)

    def test_illegal_messages(self):
        for message, text in [
            (b"", "cut short"),
            (DATA[:-1], "cut short"),
            (b"text", "standard sections"),
            (encode_section(s.DATA, "text"), "standard sections"),
            (DATA + HEADER, "header can't follow its data"),
            (HEADER + HEADER, "can't follow"),
            (VALUE + VALUE, "can't follow"),
            (DATA + VALUE, "can't follow"),
            (FOOTER + DATA, "can't follow"),
            (DATA * (s.BODY_SECTIONS_MAX + 1), "65536 sections"),
        ]:
            self.assertIn(text, str(self.assertRaises(AmqpError, find_sections, message)))

    def test_damage_raises_nothing_else(self):
        rng = random.Random(1)
        for _ in range(3000):
            data = bytearray(HEADER + Properties("id", subject="s").encode() + VALUE)
            data[rng.randrange(len(data))] = rng.choice([0, rng.randrange(256)])
            try:
                Sections(bytes(data[: rng.randint(1, 2 * len(data))])).fields(Properties)
            except AmqpError as error:
                self.assertIn(error.condition, ("amqp:decode-error", "amqp:resource-limit-exceeded"))

    def test_replacing_inserts_in_order(self):
        annotations = encode_section(s.ANNOTATIONS, {})
        self.assertEqual(
            Sections(HEADER + DATA * 2).replacing(s.ANNOTATIONS, annotations), HEADER + annotations + DATA * 2
        )
        self.assertEqual(Sections(HEADER).replacing(s.ANNOTATIONS, annotations), HEADER + annotations)
        self.assertEqual(Sections(HEADER + DATA).replacing(s.HEADER, b""), DATA)

    def test_a_user_or_an_expiry_is_noticed(self):
        for properties, expected in [
            (Properties(), False),
            (Properties("i" * 300, None, "to", "s", "r", 1, "t", "e", None, 5, "g"), False),
            (Properties("id", b"me"), True),
            (Properties(subject="s" * 300, absolute_expiry_time=5), True),
        ]:
            message = properties.encode() + DATA
            _, _, value_at, _, end = find_sections(message)[0]
            self.assertEqual(s.has_user_or_expiry(message, value_at, end), expected)


class SymbolTests(TestCase):
    def test_a_symbol_in_a_field_of_text_is_read_as_plain_text(self):
        name = Symbol("a")
        properties = Sections(encode_section(s.PROPERTIES, [name, None, *[name] * 6])).fields(Properties)
        self.assertEqual([type(each) for each in msgspec.structs.astuple(properties) if each], [str] * 7)
