"""Exchange types as an outside package would add them."""

from collections import deque

from zope.interface import implementer
from zope.interface.verify import verifyObject

from qmesh.broker import UnknownExchangeTypeError
from qmesh.broker.routing.exchange_types import BUILT_IN_TYPES
from qmesh.broker.virtual_host import UNROUTABLE_QUEUE
from qmesh.plugin import ExchangeType, IExchangeType, IMatcher, PreconditionFailedError
from tests.broker.harness import CoreTestCase, message, numbered


@implementer(IMatcher)
class InTurn:
    cacheable = False

    def __init__(self, arguments, find_type):
        self.bindings = deque()

    def add(self, binding):
        if binding.key == "refused":
            raise PreconditionFailedError("not that key")
        self.bindings.append(binding)

    def remove(self, binding):
        self.bindings.remove(binding)

    def match(self, routing_key, message):
        self.bindings.rotate(-1)
        return list(self.bindings)[-1:]


IN_TURN = ExchangeType("x-in-turn", InTurn, compared_arguments=["size"])


class ExchangeTypeTests(CoreTestCase):
    plugins = (IN_TURN,)

    def deal(self, type="x-in-turn", **table):
        exchange = self.exchange("x", type, table=table)
        for name in "ab":
            self.host.topology.bind("x", self.declare(name), "", {})
        return exchange

    def test_the_built_in_types_keep_the_same_contract(self):
        for each in BUILT_IN_TYPES.values():
            verifyObject(IExchangeType, each)
            verifyObject(IMatcher, each.matcher({"x-delayed-type": "direct"}, BUILT_IN_TYPES.get))

    def test_a_matcher_that_is_not_cacheable_is_asked_once_for_each_message(self):
        self.deal()
        self.restart()
        for body in numbered(10):
            self.host.check_publish("x", "", message(body))
            self.publish(body, exchange="x")
        self.assertEqual((self.drain("a"), self.drain("b")), (numbered(10)[::2], numbered(10)[1::2]))

    def test_a_cacheable_one_is_asked_again_only_when_bindings_change(self):
        self.patch(InTurn, "cacheable", True)
        self.deal()
        self.publish(b"1", b"2", exchange="x")
        self.host.topology.bind("x", self.declare("c"), "", {})
        self.publish(b"3", exchange="x")
        self.assertEqual((self.drain("a"), self.drain("b")), ([b"1", b"2"], [b"3"]))

    def test_the_delayed_type_wraps_it(self):
        self.deal("x-delayed-message", **{"x-delayed-type": "x-in-turn"})
        self.publish(b"1", b"2", exchange="x", headers={"x-delay": 500})
        self.assertEqual(self.drain("a"), [])
        self.advance(1)
        self.assertEqual((self.drain("a"), self.drain("b")), ([b"1"], [b"2"]))

    def test_it_may_refuse_a_binding_and_compare_arguments(self):
        exchange = self.deal(size=1)
        self.assertRaises(PreconditionFailedError, self.host.topology.bind, "x", self.declare(), "refused", {})
        self.assertEqual(len(exchange.bindings), 2)
        self.assertIs(self.deal(size=1, other=2), exchange)
        self.assertRaises(PreconditionFailedError, self.deal, size=2)

    def test_a_binding_that_a_matcher_fails_to_forget_is_not_followed(self):
        self.patch(InTurn, "remove", lambda *_: 1 / 0)
        self.deal()
        self.host.delete_queue("a", self)
        self.publish(b"1", b"2", exchange="x")
        self.restart()
        self.assertEqual((self.drain("b"), len(self.flushLoggedErrors(ZeroDivisionError))), ([b"2"], 1))

    def test_without_its_plugin_an_exchange_refuses_work_and_keeps_its_bindings(self):
        self.deal()
        self.publish(b"1", exchange="x")
        self.plugins = ()
        self.restart()
        self.assertEqual(self.drain("a"), [b"1"])
        for attempt in (
            lambda: self.publish(b"2", exchange="x"),
            lambda: self.host.check_publish("x", "", message(b"2")),
            lambda: self.host.topology.bind("x", self.declare(), "", {}),
        ):
            self.assertIn("'x-in-turn': install its plugin", str(self.assertRaises(PreconditionFailedError, attempt)))
        self.assertRaises(UnknownExchangeTypeError, self.exchange, "y", "x-in-turn")
        self.plugins = (IN_TURN,)
        self.restart()
        self.publish(b"3", b"4", exchange="x")
        self.assertEqual((self.drain("a"), self.drain("b")), ([b"3"], [b"4"]))

    def test_without_its_plugin_an_exchange_loses_no_delayed_message_and_can_be_deleted(self):
        self.deal("x-delayed-message", **{"x-delayed-type": "x-in-turn"})
        self.publish(b"1", exchange="x", headers={"x-delay": 500})
        self.plugins = ()
        self.restart()
        self.advance(1)
        self.assertEqual(self.drain(UNROUTABLE_QUEUE), [b"1"])
        self.host.topology.delete_exchange("x")
        self.restart()
        self.assertNotIn("x", self.host.topology.exchanges)
