"""The bounds on a connection, in each wire format."""

from qmesh.broker import BrokerSettings
from qmesh.broker.session import transaction
from qmesh.protocols.amqp.connection import CLOSE_SECONDS
from qmesh.protocols.amqp.flow import PROBE_SECONDS, STALL_SECONDS
from qmesh.protocols.amqp.negotiation import LOGIN_BYTES_MAX, LOGIN_SECONDS
from qmesh.protocols.amqp010.wire import frames as frames010
from qmesh.protocols.amqp010.wire import methods as m010
from qmesh.protocols.amqp09.wire import frames as frames09
from qmesh.protocols.amqp09.wire import methods as m09
from qmesh.protocols.amqp09.wire.dialects import AMQP_0_9_1
from qmesh.protocols.amqp09.wire.tables import encode_table
from qmesh.protocols.amqp10.wire import frames as frames10
from qmesh.protocols.amqp10.wire import performatives as p
from tests.protocols.amqp.clients import ClientTestCase, On, Publish, plain

MIB = 2**20


class LimitCases:
    """A subclass gives its `heartbeat`, its `close`, the start of a `huge_frame` and a `request` with a long answer."""

    settings = BrokerSettings(message_bytes_max=MIB, channels_max=9, consumers_max=9)

    def logged_in(self):
        client = self.dial()
        client.link.write_inbound(client.header + client.login(*plain("ann")))
        return client

    def test_time_to_log_in(self):
        mute, slow, opened = self.dial(), self.logged_in(), self.connect()
        self.loop.advance(LOGIN_SECONDS - 1)
        slow.link.write_inbound(self.heartbeat)
        self.loop.advance(1)
        self.assertEqual([each.link.is_active for each in (mute, slow, opened)], [False, False, True])
        if self.version != "1.0":  # which has no frame for an error at that point
            self.assert_refused(slow, slow.FORCED, "10 seconds")

    def test_a_client_has_time_to_finish_writing_after_its_close(self):
        client = self.connect()
        client.send(*client.prepare_to_publish())
        client.link.write_inbound(self.close)
        answered = list(client.heard)
        self.loop.advance(CLOSE_SECONDS - 1)
        client.link.write_inbound(client.frames(Publish(body=b"overtaken")))
        self.assertEqual((client.link.is_active, client.heard, self.depth()), (True, answered, 0))
        self.assertIsInstance(answered[-1], m09.ConnectionCloseOk | m010.ConnectionCloseOk | p.Close)
        self.loop.advance(1)
        self.assertFalse(client.link.is_active)

    def test_bytes_before_login(self):
        client = self.dial()
        client.link.write_inbound(client.header)
        client.link.write_inbound(self.heartbeat * ((LOGIN_BYTES_MAX - 8) // len(self.heartbeat)))
        self.assertTrue(client.link.is_active)
        client.link.write_inbound(self.heartbeat)
        self.assertFalse(client.link.is_active)
        if self.version != "1.0":
            self.assert_refused(client, client.FORCED, "65536 bytes")

    def test_one_read_may_go_on_past_a_login_that_needs_no_wait(self):
        self.connect()
        client = self.dial()
        steps = [*client.prepare_to_publish(), *[Publish(body=bytes(1024))] * 200]
        data = client.header + client.login(*plain("ann")) + client.opening("/") + client.frames(*steps)
        client.link.write_inbound(data)
        self.assertEqual((client.refusals, self.depth()), ([], 200))

    def test_a_frame_is_judged_by_its_declared_size(self):
        client = self.connect()
        client.link.write_inbound(self.huge_frame)
        self.assert_refused(client, client.BAD_FRAME)

    def test_message_size(self):
        client = self.connect()
        client.send(*client.prepare_to_publish(), Publish(body=bytes(MIB - 100)), Publish(body=bytes(MIB + 1)))
        self.assert_refused(client, client.TOO_LARGE, str(MIB))
        self.assertEqual(self.depth(), 1)

    def test_channels(self):
        client = self.connect()
        self.assertEqual(client.send(*map(client.new_channel, range(2, 10))).refusals, [])
        self.assert_refused(client.send(client.new_channel(10)), client.TOO_MANY_CHANNELS, "9")

    def test_consumers(self):
        client = self.connect()
        for number in range(9):
            client.send(*client.consume(number=number))
        self.assertEqual(client.refusals, [])
        self.assert_refused(client.send(*client.consume(number=9)), client.TOO_MANY_CONSUMERS, "raise consumers_max")

    def test_unfinished_messages_on_many_channels(self):
        client = self.connect()
        for number in range(2, 6):
            self.begin_message(client, number)
            if number == 2:
                self.assertEqual(client.refusals, [])
        self.assert_refused(client, client.TOO_MUCH_UNFINISHED, "unfinished")

    def begin_message(self, client, number):
        client.send(client.new_channel(number))
        frames = client.frames(On(number, Publish(body=bytes(MIB))))
        client.link.write_inbound(frames[: -self.last_frame_bytes])

    def test_a_client_that_reads_no_replies_is_not_read_and_then_dropped(self):
        client = self.connect()
        client.link.stall()
        for _ in range(300):
            client.link.write_inbound(self.request(client))
        self.assertFalse(client.link.auto_read)
        self.assertLess(client.link.buffered_bytes, 5 * MIB)
        self.loop.advance(STALL_SECONDS - PROBE_SECONDS)
        client.link.trickle(1000)
        self.loop.advance(STALL_SECONDS - PROBE_SECONDS)
        self.assertTrue(client.link.is_active)
        self.loop.advance(2 * PROBE_SECONDS)
        self.assertFalse(client.link.is_active)

    def test_a_pause_is_never_taken_for_silence(self):
        """Not even if the client has output waiting that it doesn't read."""
        client = self.connect(heartbeat=10)
        client.send(*client.prepare_to_publish())
        client.link.stall()
        self.syncs.hold()
        while client.link.auto_read:
            client.send(Publish(body=bytes(MIB - 100)))
        self.loop.advance(600)
        self.syncs.release()
        client.link.unstall()
        self.loop.advance(15)
        self.assertEqual((client.link.is_active, client.link.auto_read), (True, True))
        self.loop.advance(120)
        self.assertFalse(client.link.is_active)


class TransactionCases:
    def test_open_transactions_share_one_bound(self):
        self.patch(transaction, "UNCOMMITTED_BYTES_MAX", 3000)
        client, steps = self.connect(), [self.methods.TxSelect(), Publish(body=bytes(1500))]
        self.assertEqual(client.send(*steps, client.new_channel(2)).refusals, [])
        self.assert_refused(client.send(*(On(2, step) for step in steps)), client.TOO_LARGE, "commit more often")
        client.send(self.methods.TxCommit())
        self.assertEqual(self.depth(), 1)


class Amqp091Tests(LimitCases, TransactionCases, ClientTestCase):
    version, methods, heartbeat, huge_frame = "0-9-1", m09, frames09.HEARTBEAT_FRAME, b"\x01\0\x01\0\x02\0\0"
    close = AMQP_0_9_1.frame(0, m09.ConnectionClose(200, "bye"))
    last_frame_bytes = MIB % (frames09.FRAME_BYTES_MAX - 8) + 8

    def request(self, client):
        return client.peer.message(bytes(30_000), "nowhere", mandatory=True)

    def test_hidden_keys_count_against_a_transaction(self):
        self.patch(transaction, "UNCOMMITTED_BYTES_MAX", 100_000)
        client = self.connect().send(m09.TxSelect())
        headers = encode_table({"BCC": [str(number) for number in range(1000)]})
        client.link.write_inbound(client.peer.message(b"", "q", headers=headers) * 2)
        self.assert_refused(client, client.TOO_LARGE, "commit more often")

    def test_a_violation_is_refused_while_its_channel_waits(self):
        client = self.connect()
        self.syncs.hold()
        client.send(m09.QueueDeclare(0, "new", durable=True), m09.ConnectionSecureOk(bytes(100_000)))
        self.assert_refused(client, 503)


class Amqp010Tests(LimitCases, TransactionCases, ClientTestCase):
    version, methods, heartbeat = "0-10", m010, frames010.HEARTBEAT_FRAME
    close = frames010.frame(0, m010.ConnectionClose())
    huge_frame = b"\x0f\x01\xff\xff\0\x01\0\x01\0\0\0\0"
    last_frame_bytes = MIB % (frames010.FRAME_BYTES_MAX - 12) + 12

    def test_a_frame_is_judged_by_its_declared_size(self):
        """Only before login, since a size has 16 bits."""
        client = self.dial()
        client.link.write_inbound(client.header + self.huge_frame)
        self.assert_refused(client, 501, "beyond the limit")

    def request(self, client):
        return client.frames(On(2, m010.SessionDetach(bytes(30_000))))

    def test_short_questions_with_long_answers_wait_for_the_reader(self):
        self.host.declare_queue("wordy", None, arguments={"note": "n" * 50_000})
        client = self.connect()
        client.link.stall()
        client.link.write_inbound(client.frames(*[m010.QueueQuery("wordy")] * 200))
        self.assertLess(client.link.buffered_bytes, MIB)
        client.link.unstall()
        self.assertEqual(sum(isinstance(each, m010.ExecutionResult) for each in client.heard), 200)


class Amqp10Tests(LimitCases, ClientTestCase):
    version, heartbeat, huge_frame = "1.0", frames10.HEARTBEAT_FRAME, b"\0\x02\0\x01\x02\0\0\0"
    close = frames10.encode_frame(0, p.Close())

    def begin_message(self, client, number):
        client.send(client.new_channel(number), On(number, *client.prepare_to_publish()))
        for _ in range(10):
            client.peer.send(p.Transfer(0, 0, b"t", more=True), channel=number, payload=bytes(100_000))

    def request(self, client):
        return client.frames(p.Attach("n" * 30_000, 0, p.SENDER, target=p.Target("q")), p.Detach(0))

    def test_little_is_kept_of_a_long_link_name(self):
        self.connect().send(p.Attach("n" * 100_000, 0, p.RECEIVER, source=p.Source("q")))
        (connection,) = self.broker.connections
        self.assertEqual([len(each.tag) for each in connection.channels()[0]], [255])
