from qmesh.broker import BrokerSettings
from qmesh.net import Address
from qmesh.protocols.amqp.connection import CLOSE_SECONDS
from qmesh.protocols.amqp10.server import session
from qmesh.protocols.amqp10.server.handshake import IDLE_SECONDS, our_open
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.decoder import ProtocolHeader
from qmesh.protocols.amqp10.wire.frames import AMQP_HEADER, HEARTBEAT_FRAME, SASL_HEADER, encode_frame
from tests.protocols.amqp10.server.harness import ServerTestCase, accepted, message

STRANGER = Address.parse("tcp://192.0.2.1:5000")  # only a label on an embedded channel
BEGIN = p.Begin(next_outgoing_id=0, incoming_window=1, outgoing_window=1)


class LoginTests(ServerTestCase):
    settings = BrokerSettings(virtual_hosts=("shop",))

    def sasl(self, init, **options):
        peer = self.dial(**options)
        peer.link.write_inbound(SASL_HEADER)
        self.assertEqual(peer.heard(), [ProtocolHeader(SASL_HEADER), p.SaslMechanisms(("PLAIN", "ANONYMOUS"))])
        return peer, peer.call(init)

    def test_a_whole_conversation_survives_any_split(self):
        attach = p.Attach("s", 0, p.SENDER, target=p.Target("q"), initial_delivery_count=0)
        data = SASL_HEADER + encode_frame(0, p.SaslInit("PLAIN", b"\0guest\0guest")) + AMQP_HEADER
        data += b"".join(encode_frame(0, each) for each in (p.Open("c"), BEGIN, attach))
        data += self.dial().transfers(message())
        for cut in range(1, len(data)):
            peer = self.dial()
            peer.link.write_inbound(data[:cut], data[cut:])
            heard = peer.heard()
            self.assertEqual(heard[2:5], [p.SaslOutcome(p.SASL_OK), ProtocolHeader(AMQP_HEADER), our_open(2047)])
            self.assertEqual((heard[-1], self.depth()), (accepted(0), cut))

    def test_plain_may_wait_for_a_challenge(self):
        peer, heard = self.sasl(p.SaslInit("PLAIN"))
        self.assertEqual(heard, [p.SaslChallenge(b"")])
        self.assertEqual(peer.call(p.SaslResponse(b"\0guest\0guest")), [p.SaslOutcome(p.SASL_OK)])

    def test_refused_logins(self):
        for init, options in [
            (p.SaslInit("PLAIN", b"\0guest\0wrong"), {}),
            (p.SaslInit("PLAIN", b"guest"), {}),
            (p.SaslInit("EXTERNAL"), {}),
            (p.SaslInit("ANONYMOUS"), {"remote_address": STRANGER}),
            (p.SaslInit("PLAIN", b"\0guest\0guest"), {"remote_address": STRANGER}),
        ]:
            peer, heard = self.sasl(init, **options)
            self.assertEqual((heard, peer.link.is_active), ([p.SaslOutcome(p.SASL_REFUSED)], False))

    def test_a_stranger_cannot_skip_sasl(self):
        peer = self.dial(remote_address=STRANGER)
        peer.link.write_inbound(AMQP_HEADER + encode_frame(0, p.Open("c")))
        self.assertEqual((peer.heard(), peer.link.is_active), ([ProtocolHeader(SASL_HEADER)], False))
        for skipping in (AMQP_HEADER, encode_frame(0, p.Open("c"))):
            peer = self.dial(remote_address=STRANGER)
            peer.link.write_inbound(SASL_HEADER + skipping)
            self.assertEqual((peer.heard()[2:], peer.link.is_active), ([], False))

    def test_only_an_open_lifts_the_deadline(self):
        peer, _ = self.sasl(p.SaslInit("ANONYMOUS"))
        self.loop.advance(11)
        self.assertEqual((peer.link.is_active, self.peer.link.is_active), (False, True))

    def test_the_hostname_may_name_a_virtual_host(self):
        self.connect(hostname="vhost:shop").sender("there")
        self.assertEqual(list(self.broker.virtual_host("shop").queues), ["there"])
        self.assert_error(self.dial().open(hostname="vhost:none"), p.Close, "not-found", "'none'")

    def test_impossible_terms(self):
        self.assert_error(self.dial().open(max_frame_size=511), p.Close, "invalid-field", "max-frame-size")
        self.assert_error(self.dial().open(idle_time_out=1), p.Close, "invalid-field", "idle-time-out")


class ConnectionTests(ServerTestCase):
    def test_heartbeats_come_at_half_the_clients_timeout(self):
        peer = self.connect(idle_time_out=2000)
        for _ in range(3):
            self.loop.advance(1)
        self.assertEqual(peer.link.read_outbound_bytes(), HEARTBEAT_FRAME * 3)
        self.assertEqual(self.peer.link.read_outbound_bytes(), b"")

    def test_a_silent_client_is_closed_and_its_messages_return(self):
        silent = self.connect()
        self.peer.publish(b"a")
        silent.consume()
        for _ in range(2):
            self.peer.link.write_inbound(HEARTBEAT_FRAME)
            self.loop.advance(IDLE_SECONDS)
        self.assert_error(silent.heard(), p.Close, "resource-limit-exceeded", "no heartbeat")
        self.assertEqual((silent.link.is_active, self.peer.link.is_active, self.depth()), (False, True, 1))

    def test_polite_endings(self):
        self.assertEqual(self.peer.call(p.Detach(0, closed=True)), [p.Detach(0, closed=True)])
        self.assertEqual(self.peer.call(p.End()), [p.End()])
        self.assertEqual(self.peer.call(p.Close()), [p.Close()])
        self.loop.advance(CLOSE_SECONDS)
        self.assertFalse(self.peer.link.is_active)

    def test_a_stopping_broker_says_so_and_costs_no_message(self):
        self.host.declare_queue("auto", None, auto_delete=True, arguments={"x-delivery-limit": 0})
        old = self.connect()
        old.sender("auto")
        old.publish(b"a")
        old.consume("auto")
        self.restart()
        self.assert_error(old.heard(), p.Close, "forced", "stopping")
        self.assertEqual(self.depth("auto"), 1)

    def test_violations_close_the_connection(self):
        for frame, condition in [
            (encode_frame(0, p.Open("again")), "illegal-state"),
            (encode_frame(0, BEGIN), "illegal-state"),
            (encode_frame(1, p.End()), "illegal-state"),
            (encode_frame(3000, BEGIN), "framing-error"),
            (encode_frame(0, p.Detach(9)), "unattached-handle"),
            (encode_frame(0, p.Attach("again", 0, p.SENDER)), "handle-in-use"),
            (encode_frame(0, p.Attach("high", 2**20, p.SENDER)), "framing-error"),
            (encode_frame(0, p.Transfer(0)), "invalid-field"),
            (AMQP_HEADER, "framing-error"),
            (b"\xff" * 8, "framing-error"),
        ]:
            peer = self.connect()
            peer.sender()
            peer.link.write_inbound(frame)
            self.assert_error(peer.heard(), p.Close, condition)
            self.loop.advance(3)
            self.assertFalse(peer.link.is_active)

    def test_links_are_bounded(self):
        self.limit(consumers_max=2)
        self.peer.sender(handle=1)
        self.peer.call(p.Detach(1))
        self.assertIsInstance(self.peer.sender(handle=2)[0], p.Attach)
        self.assert_error(self.peer.sender(handle=3), p.Close, "resource-limit-exceeded", "2 links")

    def test_no_frame_exceeds_the_clients_limit(self):
        heard = self.connect(max_frame_size=512).call(p.Attach("n" * 600, 0, p.SENDER, target=p.Target("q")))
        self.assert_error(heard, p.Close, "frame-size-too-small")

    def test_the_incoming_window_is_renewed(self):
        self.patch(session, "WINDOW", 4)
        renewal = self.peer.publish(b"a", b"b", b"c")[0]
        self.assertEqual((renewal.next_incoming_id, renewal.incoming_window, renewal.handle), (3, 4, None))
