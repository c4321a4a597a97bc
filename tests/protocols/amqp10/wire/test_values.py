import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

from qmesh.protocols.amqp10.wire.errors import AmqpError
from qmesh.protocols.amqp10.wire.values import NESTING_MAX, Described, Reader, Symbol, encode, split_items
from qmesh.testing import TestCase


def random_scalar(rng):
    return rng.choice(
        [
            None,
            rng.random() < 0.5,
            rng.randrange(-(2**63), 2**64) >> rng.randrange(64),
            rng.uniform(-1e9, 1e9),
            "é" * rng.randrange(200),
            Symbol("s" * rng.randrange(300)),
            rng.randbytes(rng.randrange(300)),
            datetime(2020, 1, 1, tzinfo=UTC) + timedelta(milliseconds=rng.randrange(-(10**13), 10**13)),
            UUID(int=rng.getrandbits(128)),
            Decimal(f"{rng.randrange(-(10**33), 10**33)}E{rng.randrange(-6000, 6000)}"),
        ]
    )


def random_value(rng, depth=0):
    kind = rng.randrange(6) if depth < 3 else None
    if kind == 0:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(6))]
    if kind == 1:
        return {random_scalar(rng): random_value(rng, depth + 1) for _ in range(rng.randrange(6))}
    if kind == 2:
        return Described(rng.choice([Symbol("a:b"), rng.getrandbits(40)]), random_value(rng, depth + 1))
    return random_scalar(rng)


def read(hex_digits):
    return Reader(bytes.fromhex(hex_digits)).value()


class ValueTests(TestCase):
    def test_round_trip(self):
        for seed in range(500):
            value = random_value(random.Random(seed))
            reader = Reader(data := encode(value))
            self.assertEqual((repr(reader.value()), reader.at), (repr(value), len(data)), seed)

    def test_encodings_that_we_read_and_never_write(self):
        for hex_digits, expected in [
            ("5601", True),
            ("5600", False),
            ("43", 0),
            ("44", 0),
            ("50ff", 255),
            ("51ff", -1),
            ("54fe", -2),
            ("55fd", -3),
            ("61fffe", -2),
            ("71fffffffe", -2),
            ("723fc00000", 1.5),
            ("730001f600", "😀"),
            ("743200000f", Decimal("1.5")),
            ("746cb8967f", Decimal(9999999)),
            ("84b1a000000000000f", Decimal("-1.5")),
            ("7478000000", Decimal("Infinity")),
            ("837fffffffffffffff", 2**63 - 1),
            ("e0040254ff01", [-1, 1]),
            ("e0020341", [True] * 3),
            ("e00100", []),
            ("f00000000a00000002005307500102", [Described(7, 1), Described(7, 2)]),
        ]:
            self.assertEqual(repr(read(hex_digits)), repr(expected))

    def test_bad_input_is_a_decode_error(self):
        for hex_digits in ["", "01", "5f00", "a1", "a102ff", "a101ff", "a301e9", "c000", "c0020240", "c1020140"]:
            self.assertRaises(AmqpError, read, hex_digits)
        self.assertRaises(AmqpError, read, "c103024540")  # a list as a key

    def test_damage_raises_nothing_else(self):
        for seed in range(2000):
            rng = random.Random(seed)
            data = bytearray(encode([random_value(rng, 2), 1]))
            data[rng.randrange(min(len(data), 24))] = rng.randrange(256)
            try:
                Reader(bytes(data)).value()
            except AmqpError as error:
                self.assertEqual(error.condition, "amqp:decode-error")

    def test_small_input_cannot_expand(self):
        self.assertIn("out of proportion", str(self.assertRaises(AmqpError, read, "f0000000053b9aca0040")))
        arrays_of_255_nulls = "e0" + f"{2 + 3 * 50:02x}" + "32e0" + "02ff40" * 50
        self.assertIn("out of proportion", str(self.assertRaises(AmqpError, read, arrays_of_255_nulls)))

    def test_an_array_cannot_multiply_a_large_descriptor(self):
        def array(descriptor):
            return Reader(b"\xe0%c\x02\0%b\x40" % (len(descriptor) + 3, descriptor)).value()

        self.assertEqual(array(encode(Symbol("a" * 128))), [Described("a" * 128, None)] * 2)
        for descriptor in Symbol("a" * 129), [1], Described(1, 2):
            self.assertIn("descriptor", str(self.assertRaises(AmqpError, array, encode(descriptor))))

    def test_keys_whose_hashes_a_peer_can_choose_are_few(self):
        for make_key in int, Decimal, lambda number: UUID(int=number), lambda number: Described(1, number):
            entries = dict.fromkeys([*map(make_key, range(256)), *map(str, range(300))])
            self.assertEqual(Reader(encode(entries)).value(), entries)
            one_more = Reader(encode(entries | {make_key(256): None}))
            self.assertIn("256 keys", str(self.assertRaises(AmqpError, one_more.value)))

    def test_nesting_is_bounded(self):
        value = None
        for _ in range(NESTING_MAX):
            value = [value]
        self.assertEqual(Reader(encode(value)).value(), value)
        self.assertRaises(ValueError, encode, [value])
        self.assertIn("nest", str(self.assertRaises(AmqpError, read, "0040" * 5000)))
        self.assertIn("nest", str(self.assertRaises(AmqpError, read, "00" * 5000)))

    def test_what_has_no_type_is_refused(self):
        for value in [2**64, -(2**63) - 1, Symbol("é"), Decimal("1" * 35), Decimal("1E7000"), object()]:
            self.assertRaises(ValueError, encode, value)

    def test_items_keep_their_bytes(self):
        self.assertEqual(split_items(bytes.fromhex("c10602a301615107")), [b"\xa3\x01a", b"\x51\x07"])
