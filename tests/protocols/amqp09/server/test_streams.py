from qmesh.net import ChannelOptions
from qmesh.protocols.amqp09.wire import methods as m
from tests.broker.harness import numbered
from tests.protocols.amqp09.server.harness import MIB, ServerTestCase, headers_of

FIRST = {"x-stream-offset": "first"}


class StreamTests(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.peer.declare("s", queue_type="stream")

    def test_acknowledgements_are_credit_in_either_scope(self):
        self.peer.publish(*numbered(5), key="s")
        for global_ in (False, True):
            peer = self.connect()
            peer.call(m.BasicQos(0, 2, global_))
            self.assertEqual(peer.consume("s", arguments=FIRST), [b"0", b"1"])
            peer.send(m.BasicAck(2, multiple=True))
            self.assertEqual([headers_of(each) for each in peer.heard()], [{"x-stream-offset": n} for n in (2, 3)])

    def test_a_message_is_delivered_only_once_it_is_synced(self):
        self.peer.call(m.BasicQos(0, 9))
        self.peer.consume("s")
        self.syncs.hold()
        self.peer.publish(b"a", key="s")
        late = self.connect()
        late.call(m.BasicQos(0, 9))
        self.assertEqual((self.peer.bodies(), late.consume("s", arguments=FIRST)), ([], []))
        self.syncs.release()
        self.assertEqual((self.peer.bodies(), late.bodies()), ([b"a"], [b"a"]))

    def test_large_messages_arrive_whole(self):
        self.peer.publish(*(bodies := numbered(3, size=2 * MIB)), key="s")
        self.peer.call(m.BasicQos(0, 9))
        got = self.peer.consume("s", arguments=FIRST)
        for _ in range(30):
            got += self.peer.bodies()
        self.assertTrue(got == bodies)

    def test_large_messages_wait_for_room_in_memory(self):
        self.peer.publish(b"x" * (2 * MIB), key="s")
        memory = self.broker.alarm.memory
        memory.limit_bytes = 5 * MIB
        peers = [self.dial(options=ChannelOptions(memory_budget=memory)) for _ in range(6)]
        for peer in peers:
            peer.log_in()
            peer.call(m.ChannelOpen())
            peer.call(m.BasicQos(0, 1))
            peer.link.stall()
            peer.send(m.BasicConsume(0, "s", nowait=True, arguments=FIRST))
        self.loop.advance(0)
        self.assertIn(self.host.queues["s"].stats().delivered, (1, 2))
        for peer in peers[:-1]:
            peer.link.finish()
        self.loop.advance(0)
        self.assertGreater(peers[-1].link.buffered_bytes, 0)

    def test_refusals(self):
        self.assert_refused(m.BasicConsume(0, "s"), 406, "prefetch count is not set")
        self.assert_refused(m.BasicConsume(0, "q", arguments=FIRST), 406, "only a stream")
        self.assert_refused(m.BasicGet(0, "s"), 540, "basic.get not supported")
        self.assert_refused(m.QueuePurge(0, "s"), 540, "queue.purge not supported")
        self.peer.call(m.BasicQos(0, 1))
        self.peer.send(m.BasicConsume(0, "s", no_ack=True))
        self.assert_closed(self.peer, 540, "automatic acknowledgement")

    def test_a_filter_passes_only_the_messages_with_its_values(self):
        for body, value in [(b"a", "red"), (b"b", "blue"), (b"c", None), (b"d", "green"), (b"e", 7), (b"f", "red")]:
            self.peer.publish(body, key="s", headers={} if value is None else {"x-stream-filter-value": value})
        for arguments, expected in [
            ({"x-stream-filter": "red"}, b"af"),
            ({"x-stream-filter": ["blue", "green"], "x-stream-match-unfiltered": False}, b"bd"),
            ({"x-stream-filter": "green", "x-stream-match-unfiltered": True}, b"cde"),
            ({"x-stream-filter": []}, b""),
            ({"x-stream-match-unfiltered": True}, b"abcdef"),
        ]:
            peer = self.connect()
            peer.call(m.BasicQos(0, 9))
            self.assertEqual(b"".join(peer.consume("s", arguments=FIRST | arguments)), expected)

    def test_what_a_filter_passes_over_takes_no_credit(self):
        self.peer.publish(*numbered(2000), key="s")
        self.peer.publish(b"wanted", key="s", headers={"x-stream-filter-value": "red"})
        self.peer.call(m.BasicQos(0, 1))
        self.assertEqual(self.peer.consume("s", arguments=FIRST | {"x-stream-filter": "red"}), [b"wanted"])

    def test_a_filter_that_would_be_ignored_is_refused(self):
        for queue, name, value in [
            ("q", "x-stream-filter", "red"),
            ("q", "x-stream-match-unfiltered", True),
            ("s", "x-stream-filter", ["red", 1]),
            ("s", "x-stream-match-unfiltered", "true"),
        ]:
            peer = self.connect()
            peer.call(m.BasicQos(0, 1))
            peer.send(m.BasicConsume(0, queue, arguments={name: value}))
            self.assert_closed(peer, 406, name)
