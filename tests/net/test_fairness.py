"""How a loop's time is shared, by a clock that each command moves on."""

from collections import deque

from qmesh import net
from qmesh.net.fairness import ROUND_SECONDS, SLICE_SECONDS
from tests.net.support import NetTestCase

COMMAND_SECONDS = 0.001


class Worker(net.InboundHandler):
    def __init__(self, done):
        self._done = done
        self._commands = deque()

    def handler_added(self, ctx):
        self._clock, self._slice = ctx.loop.clock, net.TimeSlice(ctx.channel, ctx.loop)

    def channel_read(self, ctx, commands):
        self._commands += commands
        self._slice.run(self._work)

    def _work(self):
        while self._commands:
            self._done.append(self._commands.popleft())
            self._clock.rightNow += COMMAND_SECONDS + len(self._done) * 1e-9  # no two take just the same time
            if self._commands and self._slice.is_over():
                return self._slice.defer(self._work)


class FairnessTests(NetTestCase):
    def setUp(self):
        self.loop, self.done = net.EmbeddedEventLoop(), []

    def connect(self):
        return net.EmbeddedChannel(Worker(self.done), loop=self.loop)

    def test_a_modest_channel_waits_for_one_round_however_many_flood(self):
        floods, modest = [self.connect() for _ in range(20)], self.connect()
        for channel in floods:
            channel.received(["flood"] * 100)

        def ask_when_all_are_under_way():
            if len(self.done) < 500:
                self.loop.execute(ask_when_all_are_under_way)
            else:
                self.done.append("asked")
                modest.received(["answered"])

        ask_when_all_are_under_way()
        self.loop.run_pending_tasks()
        waited = self.done.index("answered") - self.done.index("asked")
        self.assertLessEqual(waited * COMMAND_SECONDS, ROUND_SECONDS + SLICE_SECONDS)
        self.assertEqual(self.done.count("flood"), 2000)

    def test_nothing_is_read_until_the_last_read_is_through(self):
        channel = self.connect()
        channel.received(list(range(50)))
        self.assertEqual((len(self.done) < 10, channel.inbox.is_reading), (True, False))
        channel.write_inbound([50])
        self.assertEqual((self.done, channel.inbox.is_reading), (list(range(51)), True))

    def test_commands_still_count_after_their_peer_has_gone(self):
        channel = self.connect()
        channel.received(list(range(50)))
        channel.finish()
        self.assertEqual((self.done, channel.close_future.done()), (list(range(50)), True))
