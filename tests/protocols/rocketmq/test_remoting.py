from qmesh.net import ChannelInitializer, ClosedChannelError, EmbeddedChannel
from qmesh.protocols.rocketmq.remoting import Remoting
from qmesh.protocols.rocketmq.wire.frames import ONEWAY, Command, decode_commands, encode_command
from qmesh.testing import TestCase


class RemotingTests(TestCase):
    def setUp(self):
        self.seen, self.closed = [], []
        self.remoting = Remoting({1: self.echo}, self.closed.append, server=True)
        self.channel = EmbeddedChannel(ChannelInitializer(self.remoting.install))

    def echo(self, remoting, request):
        self.seen.append(request.opaque)
        return request.reply(body=b"x" * request.integer("size"))

    def receive(self, *commands):
        self.channel.write_inbound(b"".join(map(encode_command, commands)))

    def sent(self):
        commands = []
        decode_commands(self.channel.read_outbound_bytes(), commands)
        return commands

    def test_a_request_survives_any_split(self):
        request = Command(1, {"size": "2"}, b"body", opaque=9, binary=True)
        frame = encode_command(request)
        for cut in range(1, len(frame)):
            self.channel.write_inbound(frame[:cut], frame[cut:])
            self.assertEqual(self.sent(), [request.reply(body=b"xx")])

    def test_the_responses_to_one_read_leave_in_one_write(self):
        self.receive(Command(1, {"size": "1"}), Command(1), Command(2), Command(1, {"size": "1"}, flag=ONEWAY))
        self.assertEqual(len(self.channel.outbound), 1)
        self.assertEqual([response.code for response in self.sent()], [0, 1, 3])

    def test_calls_are_answered_in_any_order_or_time_out(self):
        outcomes = {}
        for name, timeout in (("slow", 5), ("lost", 1), ("quick", 5)):
            self.remoting.call(Command(7), lambda outcome, name=name: outcomes.update({name: outcome}), timeout)
        slow, lost, quick = self.sent()
        self.receive(quick.reply(body=b"quick"))
        self.channel.advance(1)
        self.receive(lost.reply(), slow.reply(body=b"slow"))
        self.assertEqual((outcomes["slow"].body, outcomes["quick"].body), (b"slow", b"quick"))
        self.assertIsInstance(outcomes["lost"], TimeoutError)

    def test_closing_fails_calls_old_and_new(self):
        before = self.remoting.request(Command(7), 5)
        self.channel.run_pending_tasks()
        self.channel.finish()
        after = self.remoting.request(Command(7), 5)
        self.channel.run_pending_tasks()
        self.assertIsInstance(before.exception(), ClosedChannelError)
        self.assertIsInstance(after.exception(), ClosedChannelError)
        self.assertEqual(self.closed, [self.remoting])

    def test_a_peer_that_stops_reading_is_not_served_until_it_reads(self):
        self.channel.stall()
        self.receive(*(Command(1, {"size": "1000000"}, opaque=n) for n in range(5)))
        self.assertEqual((self.seen, self.channel.auto_read), ([0], False))
        self.channel.unstall()
        self.assertEqual([response.opaque for response in self.sent()], [0, 1, 2, 3, 4])
        self.assertTrue(self.channel.auto_read)

    def test_a_malformed_frame_is_explained_and_ends_the_connection(self):
        self.channel.write_inbound(b"GET / HTTP/1.1\r\n")
        self.assertIn("over the limit", self.sent()[0].remark)
        self.assertTrue(self.remoting.is_closed)

    def test_a_quiet_connection_is_closed(self):
        self.channel.advance(119)
        self.assertFalse(self.remoting.is_closed)
        self.channel.advance(1)
        self.assertTrue(self.remoting.is_closed)

    def test_the_channel_can_be_flushed_and_closed_from_outside(self):
        self.channel.flush()
        self.channel.close()
        self.channel.run_pending_tasks()
        self.assertEqual(self.closed, [self.remoting])
