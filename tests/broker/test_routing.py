import re
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from qmesh.broker import AccessRefusedError, NotFoundError, Outcome, PreconditionFailedError, UnknownExchangeTypeError
from qmesh.broker.routing.exchange import Binding
from qmesh.broker.routing.exchange_types import TopicMatcher
from qmesh.testing import TestCase
from tests.broker.harness import CoreTestCase, message


class RoutingTests(CoreTestCase):
    def bind(self, source, name, key="", table=None):
        destination = self.host.topology.exchanges.get(name) or self.declare(name)
        self.host.topology.bind(source, destination, key, table or {})

    def reached(self, exchange, key="", **fields):
        self.publish(b"x", exchange=exchange, key=key, **fields)
        return [name for name in sorted(self.host.queues) for _ in self.drain(name)]

    def test_a_route_follows_changes(self):
        self.assertEqual(self.publish(b"x", exchange="amq.direct", key="k"), [Outcome.UNROUTABLE])
        self.bind("amq.direct", "a", "k")
        self.assertEqual(self.reached("amq.direct", "k"), ["a"])
        self.host.topology.unbind("amq.direct", self.host.queues["a"], "k", {})
        self.assertEqual(self.reached("amq.direct", "k"), [])

    def test_a_message_for_many_queues_is_stored_once(self):
        for name in "abc":
            self.bind("amq.fanout", name)
        before = self.disk.space().free_bytes
        self.publish(bytes(10_000), exchange="amq.fanout")
        self.assertLess(before - self.disk.space().free_bytes, 11_000)
        self.restart()
        self.assertEqual([self.drain(name) for name in "abc"], [[bytes(10_000)]] * 3)

    def test_headers(self):
        self.bind("amq.headers", "all", table={"a": 1, "b": None, "x-ignored": 1})
        self.bind("amq.headers", "any", table={"x-match": "any", "a": 1, "c": Decimal("1.5")})
        self.restart()
        self.assertEqual(self.reached("amq.headers", headers={"a": 1, "b": "present"}), ["all", "any"])
        self.assertEqual(self.reached("amq.headers", headers={"a": 1}), ["any"])
        self.assertEqual(self.reached("amq.headers", headers={"a": True}), [])
        [binding] = self.host.topology.bindings_to(self.host.queues["any"])
        self.assertEqual(repr(binding.table["c"]), "Decimal('1.5')")
        self.assertEqual(self.reached("amq.headers", headers={"a": 1.0, "c": 1.5}), [])
        self.assertRaises(PreconditionFailedError, self.bind, "amq.headers", "all", table={"x-match": "some"})

    def test_headers_match_text_with_its_bytes(self):
        self.bind("amq.headers", "text", table={"a": "é"})
        self.bind("amq.headers", "bytes", table={"a": "é".encode()})
        self.bind("amq.headers", "list", table={"a": ["x", b"y"]})
        self.restart()
        for value in "é", "é".encode():
            self.assertEqual(self.reached("amq.headers", headers={"a": value}), ["bytes", "text"])
        self.assertEqual(self.reached("amq.headers", headers={"a": [b"x", "y"]}), ["list"])
        self.assertEqual(self.reached("amq.headers", headers={"a": "é".encode("latin-1")}), [])

    def test_a_cycle_of_exchanges_delivers_once(self):
        self.exchange("one", "fanout"), self.exchange("two", "fanout", internal=True)
        for source, name in [("one", "two"), ("two", "one"), ("one", "q"), ("two", "q")]:
            self.bind(source, name)
        self.restart()
        self.assertEqual(self.reached("one"), ["q"])
        self.assertRaises(AccessRefusedError, self.reached, "two")

    def test_an_alternate_exchange_gets_what_matches_nothing(self):
        self.exchange("main", table={"alternate-exchange": "amq.fanout"})
        self.bind("main", "wanted", "k")
        self.bind("amq.fanout", "rest")
        self.assertEqual((self.reached("main", "k"), self.reached("main", "other")), (["wanted"], ["rest"]))

    def test_extra_keys(self):
        self.declare("a"), self.declare("b")
        self.publish(b"x", key="a")
        self.host.publish("", "a", replace(message(b"y"), extra_keys=("b", "a")))
        self.assertEqual((self.drain("a"), self.drain("b")), ([b"x", b"y"], [b"y"]))

    def test_auto_delete_exchanges_go_with_their_last_binding(self):
        self.exchange("outer", auto_delete=True), self.exchange("inner", auto_delete=True)
        self.bind("outer", "inner")
        self.bind("inner", "q")
        self.host.delete_queue("q", self)
        self.restart()
        self.assertRaises(NotFoundError, self.host.topology.exchange, "outer")

    def test_refusals(self):
        self.assertRaises(UnknownExchangeTypeError, self.exchange, "x", "nonsense")
        self.assertRaises(AccessRefusedError, self.exchange, "amq.mine")
        self.assertRaises(PreconditionFailedError, self.exchange, "amq.direct", "topic")
        self.assertRaises(AccessRefusedError, self.bind, "", "q")
        self.assertRaises(NotFoundError, self.publish, b"x", exchange="missing")


class TopicMatcherTests(TestCase):
    def test_it_agrees_with_a_regular_expression(self):
        def dotted(*words):
            return st.lists(st.sampled_from(words), max_size=5).map(".".join)

        def fits(pattern, key):
            parts = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
            expression = "".join(parts.get(word, r"\." + word) for word in pattern.split(".") if pattern)
            return re.fullmatch(expression, "." + key if key else "") is not None

        @settings(derandomize=True, database=None, deadline=None, max_examples=200)
        @given(st.lists(dotted("a", "b", "*", "#"), unique=True), dotted("a", "b", "*", "#"))
        def check(patterns, key):
            matcher = TopicMatcher()
            bindings = [Binding(None, None, pattern, {}) for pattern in patterns]
            for binding in bindings:
                matcher.add(binding)
            for binding in bindings[::3]:
                matcher.remove(binding)
            expected = [pattern for at, pattern in enumerate(patterns) if at % 3 and fits(pattern, key)]
            self.assertCountEqual([binding.key for binding in matcher.match(key, dict)], expected)

        check()

    def test_a_run_of_hashes_does_not_backtrack(self):
        matcher = TopicMatcher()
        matcher.add(Binding(None, None, "#.a." * 50 + "b", {}))
        self.assertEqual(matcher.match("a." * 120 + "c", dict), [])
