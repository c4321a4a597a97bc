import random
from decimal import Decimal
from uuid import UUID

from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.ranges import ID_MASK, ids_in, ranges_of
from qmesh.protocols.amqp010.wire.values import NESTING_MAX, amend_map, check_map, decode_map, encode_map
from qmesh.testing import TestCase
from tests.protocols.amqp010.wire import samples

ONE_ENTRY = b"\0\0\0\1\1k"


class MapTests(TestCase):
    def test_round_trip(self):
        for seed in range(300):
            table = samples.table(random.Random(seed)) | {"id": UUID(int=seed)}
            self.assertEqual(decode_map(encode_map(table)), table, seed)

    def test_types_that_only_others_write(self):
        for data, value in [
            (b"\x01\xff", -1),
            (b"\x12\xff\xff", 65535),
            (b"\x04x", "x"),
            (b"\x23\x3f\x80\0\0", 1.0),
            (b"\x84\x01\xa4", "€"),
            (b"\x95\0\x01\xff", b"\xff"),
            (b"\xc8\x02\xff\xff\xff\xff", Decimal("-0.01")),
            (b"\xaa\0\0\0\x07\x02\0\0\0\x02\x05\x06", [5, 6]),
            (b"\xa8\0\0\0\0", {}),
            (b"\x1fab", b"ab"),
        ]:
            self.assertEqual(decode_map(ONE_ENTRY + data), {"k": value})

    def test_damage_is_refused_by_the_check_just_when_it_is_by_decoding(self):
        def refuses(read, data):
            try:
                read(data)
            except ProtocolError:
                return True
            return False

        for seed in range(1000):
            chance = random.Random(seed)
            data = bytearray(encode_map(samples.table(chance)))
            data[chance.randrange(len(data))] = chance.getrandbits(8)
            self.assertEqual(refuses(check_map, bytes(data)), refuses(decode_map, bytes(data)), seed)

    def test_bounds(self):
        table = {}
        for _ in range(NESTING_MAX - 1):
            table = {"k": table}
        check_map(encode_map(table))
        self.assertRaises(ProtocolError, check_map, encode_map({"k": table}))
        self.assertRaises(ProtocolError, decode_map, ONE_ENTRY + b"\xaa\0\0\0\x05\xf0\xff\xff\xff\xff")
        for unfit in "x" * 65536, 2**64, object():
            self.assertRaises(ValueError, encode_map, {"k": unfit})

    def test_amending_keeps_other_types(self):
        amended = amend_map(amend_map(ONE_ENTRY + b"\x01\x07", {"n": 1}), {"n": 2})
        self.assertEqual((decode_map(amended), amended[4:8]), ({"k": 7, "n": 2}, b"\1k\x01\x07"))


class RangeTests(TestCase):
    def test_sets_name_the_same_ids_across_the_wrap(self):
        for seed in range(300):
            chance = random.Random(seed)
            ids = range(2**32 - 20, 2**32 + 20)
            known = dict.fromkeys(sorted(chance.sample(ids, chance.randrange(40))))
            named = chance.sample(ids, chance.randrange(40))
            wire = tuple((first & ID_MASK, last & ID_MASK) for first, last in ranges_of(named))
            self.assertEqual(ids_in(wire, known, ids.stop), sorted(known.keys() & named), seed)

    def test_a_huge_range_is_not_walked(self):
        self.assertEqual(ids_in(((0, 2**32 - 2),), {2**32 - 9: None}, 2**32), [2**32 - 9])
