from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.sections import Properties
from qmesh.protocols.amqp10.wire.values import Described, Symbol
from tests.protocols.amqp10.server.harness import RECEIVING, ServerTestCase, accepted, bodies, message


class NodeTests(ServerTestCase):
    def test_every_form_of_target(self):
        queue = self.declare("a/b")
        self.host.topology.bind("amq.topic", queue, "k/1", {})
        self.host.topology.bind("amq.direct", queue, "", {})
        targets = [
            *[(each, Properties()) for each in ("a/b", "/queue/a%2Fb", "/queues/a%2Fb", "/amq/queue/a%2Fb")],
            *[(each + "/k%2F1", Properties()) for each in ("/exchange/amq.topic", "/exchanges/amq.topic", "/topic")],
            ("/exchanges/amq.direct", Properties(subject="not the key")),
            ("/exchange/amq.topic", Properties(subject="k/1")),
            ("/queue", Properties(subject="a/b")),
            (None, Properties(to="/queues/a%2Fb")),
            (None, Properties(to="/exchange/amq.topic", subject="k/1")),
        ]
        for number, (address, properties) in enumerate(targets):
            self.assertEqual(self.peer.sender(address, handle=10 + number)[0].target.address, address)
            self.assertEqual(self.peer.transfer(message(b"m", properties), handle=10 + number), [accepted(number)])
        self.assertEqual(self.depth("a/b"), len(targets))

    def test_a_relayed_message_needs_somewhere_to_go(self):
        self.peer.sender(None, handle=5)
        for to, condition in [(None, "invalid-field"), ("/what", "invalid-field"), ("/exchanges/none", "not-found")]:
            self.assert_error(self.peer.transfer(message(b"m", Properties(to=to)), handle=5), p.Rejected, condition)
        self.assertEqual(self.peer.transfer(message(b"m", Properties(to="none")), handle=5)[0].state, p.Released())

    def test_an_exchange_as_source_subscribes_for_as_long_as_the_link(self):
        self.peer.consume("/topic/eu.*")
        self.peer.sender("/exchange/amq.topic", handle=5)
        heard = self.peer.transfer(
            *(message(key, Properties(subject=key.decode())) for key in (b"eu.a", b"us.a")), handle=5
        )
        self.assertEqual(bodies(heard), [b"eu.a"])
        self.peer.send(p.Detach(RECEIVING))
        self.assertEqual(list(self.host.queues), ["q"])

    def test_a_dynamic_node_takes_replies_from_others_and_ends_with_its_link(self):
        source = p.Source(dynamic=True, dynamic_node_properties={Symbol("lifetime-policy"): Described(0x2B, [])})
        address = self.peer.receiver(source)[0].source.address
        self.peer.flow(1)
        other = self.connect()
        other.sender(address)
        other.publish(b"reply")
        self.assertEqual(bodies(self.peer.heard()), [b"reply"])
        self.assert_error(other.receiver(address), p.Detach, "resource-locked")
        self.peer.send(p.Detach(RECEIVING, True))
        self.assert_error(other.sender(address, handle=5), p.Detach, "not-found")

    def test_copy_mode_browses(self):
        self.peer.publish(b"a", b"b")
        self.assertEqual(
            self.peer.receiver(p.Source("q", distribution_mode="copy"))[0].source.distribution_mode, "copy"
        )
        heard = self.peer.flow(5, drain=True)
        self.loop.advance(1)
        self.assertEqual((bodies(heard), self.peer.heard()[-1].delivery_count), ([b"a", b"b"], 5))
        self.peer.settle(0, p.Accepted(), last=1)
        self.assertEqual(self.depth(), 2)

    def test_a_dynamic_target(self):
        address = self.peer.sender(p.Target(dynamic=True), handle=5)[0].target.address
        self.peer.publish(b"a", handle=5)
        self.assertEqual(bodies(self.peer.consume(address)), [b"a"])
        self.peer.link.finish()
        self.assertEqual(list(self.host.queues), ["q"])

    def test_refusals_leave_nothing_behind_and_the_session_usable(self):
        selector = {Symbol("jms-selector"): Described(Symbol("apache.org:selector-filter:string"), "a = 1")}
        lasting = {Symbol("lifetime-policy"): Described(0x2D, [])}
        sender, receiver = self.peer.sender, self.peer.receiver
        for attach, terminus, condition, text in [
            (sender, p.Coordinator(), "not-implemented", "transactions"),
            (sender, "/queues/none", "not-found", "'none'"),
            (sender, "/exchanges/none/key", "not-found", "'none'"),
            (sender, "/a/b/c/d", "invalid-field", "/queues/NAME"),
            (sender, "n" * 256, "invalid-field", "255 bytes"),
            (sender, p.Target("new", capabilities=("topic",)), "not-implemented", "/topic/KEY"),
            (receiver, None, "not-found", "source"),
            (receiver, "/topic/a/b", "invalid-field", "%2F"),
            (receiver, "/exchanges/none/key", "not-found", "'none'"),
            (receiver, p.Source("new", filter=selector), "not-implemented", "jms-selector"),
            (receiver, p.Source("new", distribution_mode="odd"), "not-implemented", "distribution-mode"),
            (receiver, p.Source("/topic/a", durable=2), "not-implemented", "durable"),
            (receiver, p.Source(dynamic=True, dynamic_node_properties=lasting), "not-implemented", "lifetime-policy"),
        ]:
            heard = attach(terminus, handle=5)
            self.assertEqual((heard[0].source, heard[0].target), (None, None))
            self.assert_error(heard, p.Detach, condition, text)
            self.assertEqual(self.peer.call(p.Detach(5, True)), [])
        self.assert_error(receiver(unsettled={b"tag": None}), p.Detach, "not-implemented", "link recovery")
        self.assertEqual((list(self.host.queues), self.peer.publish(b"a")), (["q"], [accepted(0)]))
