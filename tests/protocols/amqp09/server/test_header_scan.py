from itertools import product

from msgspec.structs import asdict

from qmesh.protocols.amqp09.server.header_scan import expiration_and_user_id
from qmesh.protocols.amqp09.wire.properties import Properties, encode_header
from qmesh.protocols.amqp09.wire.tables import encode_table
from qmesh.testing import TestCase


class HeaderScanTests(TestCase):
    def test_the_two_are_found_among_any_others(self):
        values = {name: name + "\udcff" for name in asdict(Properties())}
        values |= {"headers": encode_table({"a": "b" * 300}), "delivery_mode": 2, "priority": 7, "timestamp": 2**40}
        for mask in product([False, True], repeat=12):
            given = {name: values[name] for name, is_set in zip(values, [*mask, True, True], strict=True) if is_set}
            header = encode_header(Properties(**given), 0)
            self.assertEqual(expiration_and_user_id(header), (given.get("expiration"), given.get("user_id")))
