from qmesh.admin.node import Node
from qmesh.net import EmbeddedChannel
from qmesh.protocols.amqp.connection import CLOSE_SECONDS
from qmesh.protocols.amqp.flow import PROBE_SECONDS
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.frames import HEARTBEAT_FRAME
from tests.admin.harness import HERE, NEARBY, ROUTES, request_bytes, responses_in, server_for
from tests.broker.harness import numbered
from tests.protocols.amqp09.server.harness import MIB, ServerTestCase

BODIES = numbered(400, size=20_000)


class SlowReaderTests(ServerTestCase):
    def test_deliveries_wait_for_a_slow_consumer(self):
        self.peer.publish(*BODIES)
        self.peer.link.stall()
        self.peer.send(m.BasicConsume(0, "q", "c", no_ack=True))
        self.assertLess(self.peer.link.buffered_bytes, MIB)
        self.assertTrue(self.peer.link.auto_read)
        self.peer.link.unstall()
        self.assertEqual(self.peer.bodies(), BODIES)

    def test_gets_wait_too(self):
        self.peer.publish(*BODIES)
        self.peer.link.stall()
        self.peer.send(*[m.BasicGet(0, "q", no_ack=True)] * len(BODIES))
        self.assertLess(self.peer.link.buffered_bytes, MIB)
        self.peer.link.unstall()
        self.assertEqual(self.peer.bodies(), BODIES)

    def test_a_publisher_that_does_not_read_its_returns_is_not_read(self):
        self.peer.link.stall()
        for body in BODIES:
            self.peer.publish(body, key="nowhere", mandatory=True)
        self.assertLess(self.peer.link.buffered_bytes, 5 * MIB)
        self.peer.link.unstall()
        self.assertEqual(self.peer.bodies(), BODIES)


class SlowDiskTests(ServerTestCase):
    def test_publishers_are_not_read_while_the_disk_is_behind(self):
        bystander = self.connect()
        self.syncs.hold()
        for _ in range(100):
            self.peer.publish(bytes(MIB))
        self.assertLess(self.depth(), 100)
        self.assertEqual(bystander.call(m.BasicQos()), m.BasicQosOk())
        self.assertTrue(bystander.link.auto_read)
        self.syncs.release()
        self.assertEqual(self.depth(), 100)


class FullDiskTests(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.peer.publish(b"old")
        self.disk.allocate("filler", self.disk.space().free_bytes - 40 * MIB)
        self.loop.advance(2)

    def free_space(self):
        self.disk.delete("filler")
        self.loop.advance(2)

    def blocked_publisher(self):
        peer = self.connect()
        peer.call(m.ConfirmSelect())
        peer.publish(b"1", b"2")
        (blocked,) = peer.heard()
        self.assertEqual(blocked.reason, "the broker's disk is nearly full: see the broker's log or console")
        return peer

    def test_the_http_api_shows_which_connection_is_blocked(self):
        def states():
            link = EmbeddedChannel(loop=self.loop, local_address=HERE, remote_address=NEARBY)
            server_for(Node(self.broker), ROUTES).initialize(link)
            link.write_inbound(request_bytes("GET", "/api/connections?sort=state"))
            self.loop.advance(0)
            [response] = responses_in(link.read_outbound_bytes())
            link.finish()
            return [each["state"] for each in response.json]

        self.blocked_publisher()
        self.assertEqual(states(), ["blocked", "blocking"])
        self.free_space()
        self.assertEqual(states(), ["running", "running"])

    def test_one_publisher_closes_politely_and_another_is_killed(self):
        polite, killed = self.blocked_publisher(), self.blocked_publisher()
        self.assertEqual(polite.call(m.ChannelClose()), m.ChannelCloseOk())
        self.assertEqual(polite.call(m.ConnectionClose(), 0), m.ConnectionCloseOk())
        killed.link.finish()
        self.loop.advance(CLOSE_SECONDS)
        self.assertEqual([each.link.close_future.done() for each in (polite, killed)], [True, True])
        self.free_space()
        self.assertEqual((polite.heard(), killed.heard(), self.depth()), ([], [], 1))

    def test_a_connection_may_close_without_closing_its_channels(self):
        self.assertEqual(self.blocked_publisher().call(m.ConnectionClose(), 0), m.ConnectionCloseOk())

    def test_held_messages_are_stored_in_order_once_there_is_room(self):
        peer = self.blocked_publisher()
        peer.publish(b"3")
        self.free_space()
        self.assertEqual(peer.heard(), [m.ConnectionUnblocked(), m.BasicAck(3, multiple=True)])
        self.assertEqual(peer.consume(), [b"old", b"1", b"2", b"3"])

    def test_a_blocked_channel_can_still_settle(self):
        self.assertEqual(self.peer.consume(), [b"old"])
        self.peer.publish(b"new")
        self.peer.send(m.BasicAck(1))
        self.assertEqual(self.host.queues["q"].unsettled_count, 0)

    def test_a_commit_waits_for_room(self):
        self.free_space()
        self.peer.call(m.TxSelect())
        self.peer.publish(b"new")
        self.disk.allocate("filler", self.disk.space().free_bytes - 40 * MIB)
        self.loop.advance(2)
        self.assertIsInstance(self.peer.call(m.TxCommit()), m.ConnectionBlocked)
        self.free_space()
        self.assertEqual((self.peer.heard(), self.depth()), ([m.ConnectionUnblocked(), m.TxCommitOk()], 2))

    def test_a_publisher_that_goes_on_is_no_longer_read_but_probed(self):
        peer = self.blocked_publisher()
        for body in BODIES:
            peer.publish(body)
        self.assertLess(peer.link.connection.bytes_read, 2 * MIB)
        peer.link.advance(PROBE_SECONDS)
        self.assertEqual(peer.link.read_outbound_bytes(), HEARTBEAT_FRAME)
        self.free_space()
        self.assertEqual(self.depth(), 3 + len(BODIES))
