from qmesh.net import Address
from qmesh.protocols.amqp.connection import CLOSE_SECONDS
from qmesh.protocols.amqp.negotiation import LOGIN_SECONDS
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.errors import DetachCode
from qmesh.protocols.amqp010.wire.frames import frame
from tests.protocols.amqp010.server.harness import HEADER, LOGIN, ServerTestCase, span, transfer


class ConnectionTests(ServerTestCase):
    def test_a_whole_conversation_survives_any_split(self):
        methods = [m.SessionAttach(b"s"), m.MessageSubscribe("q", "c", m.ACCEPT_NONE)]
        methods += [m.MessageFlow("c", m.BYTES, 99), m.MessageFlow("c", m.MESSAGES, 1)]
        opening = HEADER + b"".join(frame(0, each) for each in (LOGIN, m.ConnectionTuneOk(), m.ConnectionOpen()))
        data = b"".join(frame(1, each) for each in methods) + transfer(b"hello")
        for cut in range(1, len(data)):
            peer = self.dial()
            peer.link.write_inbound(opening[:cut], opening[cut:])
            peer.link.write_inbound(data[:cut], data[cut:])
            self.assertEqual((peer.heard()[-1], peer.complete_below), (b"hello", 4))
            self.assertEqual(peer.send(m.ConnectionClose()), [m.ConnectionCloseOk()])
            self.loop.advance(CLOSE_SECONDS)
            self.assertFalse(peer.link.is_active)

    def test_refused_openings(self):
        stranger = {"remote_address": Address("tcp", "192.0.2.1", 9)}
        for controls, options, code in [
            ([m.ConnectionStartOk(response=b"\0guest\0wrong")], {}, 320),
            ([m.ConnectionStartOk(mechanism="CRAM-MD5")], {}, 320),
            ([m.ConnectionStartOk(mechanism="ANONYMOUS")], stranger, 320),
            ([LOGIN], stranger, 320),
            ([m.ConnectionStartOk(response=bytes(20_000))], {}, 501),
            ([m.SessionAttach(b"s")], {}, 501),
            ([m.QueueDelete("q")], {}, 501),
            ([LOGIN, m.ConnectionTuneOk(max_frame_size=100)], {}, 501),
            ([LOGIN, m.ConnectionTuneOk(), m.ConnectionOpen("elsewhere")], {}, 402),
            ([LOGIN, m.ConnectionTuneOk(), m.ConnectionOpen(), m.SessionAttach(bytes(2000))], {}, 501),
        ]:
            peer = self.greet(**options)
            self.assertEqual(peer.send(*controls)[-1].reply_code, code)
            peer.link.advance(3)
            self.assertFalse(peer.link.is_active)

    def test_only_a_login_lifts_the_deadline(self):
        stranger = self.greet()
        self.loop.advance(LOGIN_SECONDS)
        self.assertEqual((stranger.link.is_active, self.peer.link.is_active), (False, True))

    def test_heartbeats(self):
        peer = self.connect(heartbeat=10)
        self.loop.advance(6)
        self.assertEqual(peer.heard(), [m.ConnectionHeartbeat()])
        self.loop.advance(15)
        self.assertFalse(peer.link.is_active)

    def test_a_stopping_broker_says_so_and_keeps_auto_delete_queues(self):
        self.peer.send(m.QueueDeclare("a", durable=True, auto_delete=True), transfer(b"m", "a"))
        self.peer.subscribe("a")
        peer = self.peer
        self.restart()
        self.assertEqual((peer.heard()[0].reply_code, self.depth("a")), (320, 1))


class SessionTests(ServerTestCase):
    def test_attaching_and_detaching(self):
        for method, channel, code in [
            (m.SessionAttach(b"s"), 2, DetachCode.SESSION_BUSY),
            (m.SessionAttach(b"t"), 1, DetachCode.TRANSPORT_BUSY),
            (m.QueuePurge("q"), 2, DetachCode.NOT_ATTACHED),
            (m.SessionDetach(b"s"), 1, DetachCode.NORMAL),
            (m.SessionFlush(), 1, DetachCode.NOT_ATTACHED),
        ]:
            self.assertEqual([each.code for each in self.peer.send(method, channel=channel)], [code])
        self.assertEqual(self.peer.send(m.SessionAttach(b"s"), channel=2048)[0].reply_code, 501)

    def test_controls(self):
        self.assertEqual(self.peer.send(m.SessionRequestTimeout(60)), [m.SessionTimeout(0)])
        self.assertEqual(self.peer.send(m.SessionCompleted(span(0), True)), [m.SessionKnownCompleted(span(0))])
        self.peer.send(m.ExecutionSync(), m.SessionKnownCompleted(span(0)))
        answers = self.peer.send(m.SessionFlush(expected=True, confirmed=True))
        self.assertEqual(answers, [m.SessionExpected(span(2)), m.SessionConfirmed(span(1))])

    def test_ids_wrap_around(self):
        peer = self.connect()
        heard = peer.send(m.SessionCommandPoint(2**32 - 1), *[transfer(b"m", accept_mode=m.ACCEPT_EXPLICIT)] * 3)
        self.assertEqual((heard, peer.complete_below), ([m.MessageAccept(span(2**32 - 1, 1))], 2))

    def test_what_is_not_built_is_refused_by_name(self):
        self.assert_refused(frame(1, m.TxSelect()).replace(b"\x05\x01", b"\x06\x01"), 540, "dtx")
        self.assert_refused(transfer(b"", "broker", "qmf.default.direct"), 540, "QMF")
        self.assert_refused(m.ExchangeBind("q", "qpid.management", "#"), 540, "QMF")
        self.assert_refused(m.SessionGap(span(0)), 540, "resuming")
        self.assert_refused(m.QueueDeclare("n", arguments={"qpid.last_value_queue_key": "k"}), 540, "last_value")
        self.assert_refused(m.MessageSubscribe("q", arguments={"x-filter-jms-selector": "a"}), 540, "selector")

    def test_a_failed_session_leaves_its_connection_and_channel_usable(self):
        self.assert_failed(self.peer.send(m.TxCommit(), m.QueueDelete("q")), 409, "tx.select")
        self.peer.send(m.SessionDetached(b"s"), m.SessionAttach(b"s"))
        self.assertEqual(self.peer.ask(m.QueueQuery("q")).queue, "q")
