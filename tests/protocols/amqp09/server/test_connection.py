from random import Random

from qmesh import __version__
from qmesh.broker import BrokerSettings
from qmesh.net import Address
from qmesh.protocols.amqp.connection import CLOSE_SECONDS
from qmesh.protocols.amqp.negotiation import LOGIN_SECONDS
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.dialects import AMQP_0_8, AMQP_0_9, AMQP_0_9_1
from qmesh.protocols.amqp09.wire.frames import HEARTBEAT_FRAME
from qmesh.protocols.amqp09.wire.tables import encode_table
from tests.protocols.amqp09.server.harness import CAPABILITIES, ServerTestCase, headers_of
from tests.protocols.amqp09.wire import samples


class HandshakeTests(ServerTestCase):
    settings = BrokerSettings(virtual_hosts=("shop",))

    def start_ok(self, mechanism, response, capabilities=CAPABILITIES, **options):
        peer = self.dial(**options)
        peer.link.write_inbound(AMQP_0_9_1.header)
        peer.heard()
        peer.send(m.ConnectionStartOk({"capabilities": capabilities}, mechanism, response), channel=0)
        return peer

    def test_a_whole_session_survives_any_split(self):
        peer = self.peer
        login = m.ConnectionStartOk(response=b"\0guest\0guest"), m.ConnectionTuneOk(), m.ConnectionOpen()
        data = AMQP_0_9_1.header + peer.frames(*login, channel=0) + peer.frames(m.ChannelOpen())
        data += (
            peer.message(b"hello") + peer.frames(m.BasicGet(0, "q", True)) + peer.frames(m.ConnectionClose(), channel=0)
        )
        for cut in range(1, len(data)):
            peer = self.dial()
            peer.link.write_inbound(data[:cut], data[cut:])
            *_, got, closed = peer.heard()
            self.loop.advance(CLOSE_SECONDS)
            self.assertEqual((got.body, closed, peer.link.is_active), (b"hello", m.ConnectionCloseOk(), False))

    def test_start_names_the_version_and_capabilities(self):
        for dialect, version in [(AMQP_0_9_1, (0, 9)), (AMQP_0_9, (0, 9)), (AMQP_0_8, (8, 0))]:
            peer = self.dial(dialect)
            peer.link.write_inbound(dialect.header)
            (start,) = peer.heard()
            self.assertEqual((start.version_major, start.version_minor), version)
            self.assertEqual("capabilities" in start.server_properties, dialect is AMQP_0_9_1)
            told = [start.server_properties[name] for name in ("version", "product_name", "product_version")]
            self.assertEqual(told, ["4.2.0", "qmesh", __version__])

    def test_amqplain(self):
        peer = self.start_ok("AMQPLAIN", encode_table({"LOGIN": "guest", "PASSWORD": "guest"}))
        self.assertEqual(peer.heard(), [m.ConnectionTune(2047, 131072, 60)])

    def test_refused_logins(self):
        stranger = {"remote_address": Address("tcp", "192.0.2.1", 9)}
        for mechanism, response, options in [
            ("PLAIN", b"\0guest\0wrong", {}),
            ("PLAIN", b"guest", {}),
            ("AMQPLAIN", b"\x05LOGIN?", {}),
            ("EXTERNAL", b"", {}),
            ("PLAIN", b"\0guest\0guest", stranger),
        ]:
            (close,) = self.start_ok(mechanism, response, **options).heard()
            self.assertEqual((type(close), close.reply_code), (m.ConnectionClose, 403))

    def test_a_client_that_cannot_be_told_of_a_refusal_is_dropped(self):
        peer = self.start_ok("PLAIN", b"\0guest\0wrong", capabilities={})
        self.assertEqual((peer.heard(), peer.link.is_active), ([], False))

    def test_no_step_can_be_skipped(self):
        peer = self.start_ok("PLAIN", b"\0guest\0wrong")
        peer.heard()
        peer.send(m.ConnectionTuneOk(), m.ConnectionOpen(), channel=0)
        self.assertEqual(peer.heard(), [])
        for channel, method in [(0, m.ConnectionOpen()), (1, m.ChannelOpen()), (1, m.BasicAck(1))]:
            peer = self.dial()
            peer.link.write_inbound(AMQP_0_9_1.header)
            peer.heard()
            peer.send(method, channel=channel)
            self.assert_closed(peer, 503 if channel else 504)

    def test_virtual_hosts(self):
        self.assertEqual(self.connect(host="shop").call(m.QueueDeclare(queue="q", passive=True)).reply_code, 404)
        for name in ("nowhere", "", "/shop"):
            self.assertEqual(self.dial().log_in(host=name).reply_code, 530)
        self.assertEqual(self.dial(AMQP_0_8).log_in(host="/shop"), m.ConnectionOpenOk())

    def test_frame_max_must_be_in_range(self):
        for frame_max in (4095, 131073):
            self.assertEqual(self.dial().log_in(frame_max=frame_max).reply_code, 530)

    def test_strangers_get_little_time_and_little_room(self):
        silent, slow, large = (
            self.dial(),
            self.start_ok("PLAIN", b"\0guest\0guest"),
            self.start_ok("PLAIN", bytes(20000)),
        )
        self.assert_closed(large, 501, "over the limit")
        self.loop.advance(LOGIN_SECONDS)
        self.assertEqual([each.link.is_active for each in (silent, slow, self.peer)], [False, False, True])


class ConnectionTests(ServerTestCase):
    def test_heartbeats(self):
        peer = self.connect(heartbeat=10)
        for _ in range(3):
            peer.link.advance(15)
            self.assertEqual(peer.link.read_outbound_bytes(), HEARTBEAT_FRAME * 3)
            peer.link.write_inbound(HEARTBEAT_FRAME)
        peer.link.advance(20)
        self.assertFalse(peer.link.is_active)

    def test_a_lost_connection_gives_everything_back(self):
        peer = self.connect()
        private = peer.call(m.QueueDeclare(exclusive=True)).queue
        peer.publish(b"1", b"2")
        self.assertEqual(peer.consume(), [b"1", b"2"])
        peer.link.finish()
        self.assertNotIn(private, self.host.queues)
        self.assertEqual(self.peer.consume(), [b"1", b"2"])

    def test_a_bad_frame_closes_only_that_connection(self):
        peer = self.connect()
        peer.link.write_inbound(peer.message(b"good") + peer.message(b"bad", headers=b"\x01kS\0\0\0\x09x"))
        self.assert_closed(peer, 502)
        peer.link.advance(CLOSE_SECONDS)
        self.assertFalse(peer.link.is_active)
        self.assertEqual(self.peer.consume(), [b"good"])

    def test_the_agreed_frame_size_is_enforced(self):
        peer = self.connect(frame_max=4096)
        peer.frame_bytes_max = 4097
        peer.publish(bytes(5000))
        self.assert_closed(peer, 501)

    def test_misplaced_methods(self):
        for channel, method, code in [
            (2, m.BasicQos(), 504),
            (1, m.ChannelOpen(), 504),
            (101, m.ChannelOpen(), 530),
            (0, m.BasicQos(), 504),
            (1, m.ConnectionOpen(), 503),
            (1, m.QueueBindOk(), 503),
        ]:
            peer = self.connect()
            peer.send(method, channel=channel)
            self.assert_closed(peer, code)
            peer.send(m.ConnectionCloseOk(), channel=0)
            self.assertFalse(peer.link.is_active)

    def test_a_failed_channel_ignores_all_until_the_close_is_answered(self):
        peer = self.peer
        peer.link.write_inbound(peer.frames(m.QueuePurge(queue="missing")) + peer.message())
        (close,) = peer.heard()
        self.assertEqual((close.reply_code, close.class_id, close.method_id), (404, 50, 30))
        self.assertEqual(peer.call(m.ChannelClose()), m.ChannelCloseOk())
        peer.reopen()
        self.assertEqual(peer.get(), m.BasicGetEmpty())

    def test_a_close_waits_for_the_commands_before_it(self):
        peer = self.peer
        self.syncs.hold()
        peer.send(m.QueueDeclare(queue="new", durable=True))
        peer.publish(b"1", key="new")
        peer.send(m.ConnectionClose(), channel=0)
        self.assertEqual(peer.heard(), [])
        self.syncs.release()
        self.assertEqual(peer.heard(), [m.QueueDeclareOk("new"), m.ConnectionCloseOk()])
        self.assertEqual(self.depth("new"), 1)

    def test_stopping_tells_clients_and_deletes_nothing(self):
        peer = self.peer
        peer.call(m.QueueDeclare(queue="temporary", durable=True, auto_delete=True))
        peer.publish(b"1", key="temporary")
        peer.consume("temporary")
        self.restart()
        self.assert_closed(peer, 320)
        self.assertEqual(self.depth("temporary"), 1)

    def test_random_methods_and_damage_never_harm_the_broker(self):
        """Any error that isn't a refusal is logged, which fails the test."""
        for seed in range(150):
            random, peer = Random(seed), self.connect()
            data = peer.message(b"m", headers={"a": [1, {"b": "c"}]}, expiration="9000")
            for method_type in random.choices([each for each, (kind, _) in AMQP_0_9_1.ids.items() if kind > 20], k=3):
                values = samples.field_values(random, method_type)
                data += peer.frames(method_type(**values | ({"queue": "other"} if "queue" in values else {})))
            peer.link.write_inbound(samples.damaged(random, data) if seed % 2 else data)
            peer.link.finish()
        self.peer.send(m.BasicConsume(0, "q", "c"))
        _, *deliveries = self.peer.heard()
        self.assertGreater(len([headers_of(each) for each in deliveries]), 75)
