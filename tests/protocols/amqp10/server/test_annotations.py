"""Annotations that a receiver adds by the modified outcome, and those that RabbitMQ's clients expect."""

from qmesh.broker import Session
from qmesh.broker.queues import annotations as limits
from qmesh.broker.session.consumer import LARGE_BYTES, Consumer
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.sections import ANNOTATIONS, Sections, encode_section
from qmesh.protocols.amqp10.wire.values import Symbol
from tests.protocols.amqp10.server.harness import ServerTestCase, bodies, message


def modified(discard=False, **annotations):
    return p.Modified(True, discard, {Symbol(name.replace("_", "-")): value for name, value in annotations.items()})


def annotations_of(got):
    return Sections(got.message).map(ANNOTATIONS)


class AnnotationTests(ServerTestCase):
    def rows(self):
        self.loop.advance(0)
        return self.broker.store.table(limits.ANNOTATIONS)

    def receive_from_queue_with_dead_letters(self, **arguments):
        self.declare("work", dead_letter_exchange="", dead_letter_routing_key="q", **arguments)
        self.peer.sender("work", handle=5)
        self.peer.publish(b"a", handle=5)
        self.peer.consume("work")

    def test_they_add_up_survive_a_restart_and_go_with_their_message(self):
        self.peer.transfer(message(b"a", encode_section(ANNOTATIONS, {Symbol("x-own"): 1, Symbol("x-try"): 0})))
        self.peer.consume()
        [got] = self.peer.settle(0, modified(x_try=1, x_why=Symbol("busy")))
        self.assertEqual(annotations_of(got), {"x-own": 1, "x-try": 1, "x-why": "busy"})
        self.peer.settle(1, modified(x_try=2))
        self.restart()
        [got] = self.peer.consume()
        self.assertEqual((got.body, annotations_of(got)), (b"a", {"x-own": 1, "x-try": 2, "x-why": "busy"}))
        self.peer.settle(0, p.Accepted())
        self.assertEqual(self.rows(), {})

    def test_other_protocols_get_them_as_headers(self):
        self.peer.publish(bytes(LARGE_BYTES + 1), bytes(LARGE_BYTES + 2))
        self.peer.consume()
        self.peer.flow(0, count=2)
        self.peer.settle(0, modified(x_try=1), last=1)
        got = []

        class Collector(Consumer):
            def send(self, delivery_tag, message, redelivered):
                got.append((len(message.body) - LARGE_BYTES, message.headers, message))

            def stopped(self, error):
                raise error

        [connection, *_] = self.broker.connections
        Session(self.broker, connection.user).consume("q", Collector(self.new_link(), "tag"))
        self.loop.advance(0)
        self.assertEqual([each[:2] for each in got], [(1, {"x-try": 1}), (2, {"x-try": 1})])

    def test_with_undeliverable_here_the_message_is_dead_lettered(self):
        self.receive_from_queue_with_dead_letters()
        self.assertEqual(self.peer.settle(0, modified(discard=True, x_why="bad")), [])
        found = annotations_of(*self.connect().consume())
        self.assertEqual((found["x-why"], found["x-first-death-reason"], self.rows()), ("bad", "rejected", {}))

    def test_a_message_past_its_delivery_limit_keeps_them(self):
        self.receive_from_queue_with_dead_letters(delivery_limit=0)
        self.peer.settle(0, modified(x_why="bad"))
        found = annotations_of(*self.connect().consume())
        self.assertEqual((found["x-why"], found["x-first-death-reason"]), ("bad", "delivery_limit"))

    def test_refused_ones_end_the_link_and_lose_no_message(self):
        self.peer.publish(b"a")
        for outcome, condition, text in [
            (modified(discard=True, why=1), "invalid-field", "'why'"),
            (modified(discard=True, x_why=bytes(limits.MESSAGE_BYTES_MAX)), "resource-limit-exceeded", "smaller"),
        ]:
            peer = self.connect()
            peer.consume()
            self.assert_error(peer.settle(0, outcome), p.Detach, condition, text)
            self.assertEqual((self.depth(), self.rows()), (1, {}))

    def test_a_queue_has_a_limit_that_holds_over_a_restart_and_that_settling_frees(self):
        self.patch(limits, "QUEUE_BYTES_MAX", 3000)
        large = modified(x_why=bytes(2000))
        self.peer.publish(b"a", b"b")
        self.peer.consume()
        self.peer.settle(0, large)
        self.restart()
        self.peer.consume()
        self.assert_error(self.peer.settle(1, large), p.Detach, "resource-limit-exceeded")
        peer = self.connect()
        peer.consume()
        peer.settle(0, p.Accepted())
        self.assertEqual(bodies(peer.settle(1, large)), [b"b"])
        self.host.delete_queue("q", None)
        self.assertEqual(self.rows(), {})

    def test_rabbitmq_clients_are_told_the_route(self):
        self.peer.publish(b"a", b"b", b"c")
        route = {"x-exchange": "", "x-routing-key": "q"}
        java = self.connect(properties={Symbol("product"): "RabbitMQ AMQP Client"})
        self.assertEqual(annotations_of(*java.consume(credit=1)), route)
        self.assertEqual(annotations_of(*self.connect().consume(credit=1, properties={Symbol("paired"): True})), route)
        self.assertEqual(annotations_of(*self.peer.consume(credit=1)), {})
