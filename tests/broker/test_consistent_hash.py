from collections import Counter
from math import log1p
from unittest.mock import patch

from qmesh.broker import PreconditionFailedError
from qmesh.broker.routing import consistent_hash
from tests.broker.harness import CoreTestCase, message

KEYS = [f"customer-{number}" for number in range(600)]


class ConsistentHashTests(CoreTestCase):
    def bind(self, **weights):
        for name, weight in weights.items():
            self.host.topology.bind("x", self.declare(name), str(weight), {})

    def deal(self, queues):
        """The queue that each key reaches."""
        for key in KEYS:
            self.publish(key.encode(), exchange="x", key=key)
        found = [(body.decode(), name) for name in queues for body in self.drain(name)]
        self.assertCountEqual([key for key, _ in found], KEYS)
        return dict(found)

    def test_each_queue_gets_a_share_by_its_weight(self):
        self.exchange("x", "x-consistent-hash")
        self.bind(a=1, b=2, c=3)
        shares = Counter(self.deal("abc").values())
        for name, expected in {"a": 100, "b": 200, "c": 300}.items():
            self.assertLess(abs(shares[name] - expected), 35, name)

    def test_a_restart_moves_no_key_and_a_new_queue_moves_keys_only_to_itself(self):
        self.exchange("x", "x-consistent-hash")
        self.bind(c=1, a=1, b=1)
        before = self.deal("abc")
        self.restart()
        self.assertEqual(self.deal("abc"), before)
        self.bind(d=1)
        self.assertEqual({name for key, name in self.deal("abcd").items() if name != before[key]}, {"d"})

    def test_keys_depend_only_on_the_bindings_that_there_are(self):
        self.exchange("x", "x-consistent-hash")
        self.bind(a=2, b=3, c=5)
        before = self.deal("abc")
        self.bind(d=3, e=9)
        for name, weight in ("a", "2"), ("d", "3"), ("e", "9"):
            self.host.topology.unbind("x", self.host.queues[name], weight, {})
        self.assertEqual({before[key] for key, name in self.deal("bc").items() if name != before[key]}, {"a"})
        self.bind(a=2)
        self.assertEqual(self.deal("abc"), before)

    def test_a_new_key_costs_no_more_among_many_bindings(self):
        self.exchange("x", "x-consistent-hash")
        counts = []
        for numbers in range(20), range(20, 1000):
            self.bind(**{f"q{number}": number % 3 + 1 for number in numbers})
            with patch.object(consistent_hash, "log1p", wraps=log1p) as measure_distance:
                for key in KEYS[:50]:
                    self.publish(b"", exchange="x", key=key)
            counts.append(measure_distance.call_count)
        self.assertLess(counts[1], 1.2 * counts[0])

    def test_a_message_with_cc_keys_still_reaches_one_queue(self):
        for type in "x-consistent-hash", "x-delayed-message":
            self.exchange(type, type, table={"x-delayed-type": "x-consistent-hash"})
            for name in "abc":
                self.host.topology.bind(type, self.declare(name), "1", {})
            copied = message(b"once", exchange=type, routing_key="k")
            copied.extra_keys = tuple(KEYS)
            self.host.publish(type, "k", copied)
            self.pump()
            self.assertEqual([body for name in "abc" for body in self.drain(name)], [b"once"])

    def test_a_header_can_stand_in_for_the_routing_key(self):
        self.exchange("x", "x-consistent-hash", table={"hash-header": "customer"})
        self.bind(a=1, b=1)
        for key in KEYS[:20]:
            for value, routing_key in [(key, "one"), (key.encode(), "another")]:
                self.publish(key.encode(), exchange="x", key=routing_key, headers={"customer": value})
        for name in "ab":
            self.assertEqual(set(Counter(self.drain(name)).values()), {2})

    def test_bad_weights_and_arguments_are_refused_by_name(self):
        self.exchange("x", "x-consistent-hash")
        for weight in ["", "0", "-1", "1.5", "orders", "9" * 200]:
            self.assertIn("weight", str(self.assertRaises(PreconditionFailedError, self.bind, a=weight)))
        for table in [
            {"hash-header": 1},
            {"hash-property": "type"},
            {"hash-header": "h", "hash-property": "timestamp"},
        ]:
            error = self.assertRaises(PreconditionFailedError, self.exchange, "y", "x-consistent-hash", table=table)
            self.assertIn(next(iter(table)), str(error))
