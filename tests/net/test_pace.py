import functools
import socket

from qmesh import net
from qmesh.net import pace
from qmesh.net.pace import QUANTUM_BYTES_FIRST, QUANTUM_BYTES_MAX, QUANTUM_BYTES_MIN, READ_SECONDS, Pace
from tests.net.support import PATIENCE, Echo, NetTestCase, Probe, certificates, pipeline_of, unique_name

DATA = bytes(range(256)) * 400


class PaceTests(NetTestCase):
    def settled(self, seconds_per_byte, found=None):
        found = found or Pace()
        for _ in range(10):
            found.note(found.quantum, found.quantum * seconds_per_byte)
        return found

    def test_the_quantum_follows_the_cost_of_a_byte(self):
        self.assertEqual(self.settled(0).quantum, QUANTUM_BYTES_MAX)
        self.assertAlmostEqual(self.settled(READ_SECONDS / 20_000).quantum, 20_000, delta=2)
        self.assertAlmostEqual(self.settled(READ_SECONDS / 2000, self.settled(0)).quantum, 2000, delta=2)
        self.assertEqual(self.settled(1).quantum, QUANTUM_BYTES_MIN)

    def test_quick_small_reads_say_nothing(self):
        found = Pace()
        found.note(10, READ_SECONDS / 2)
        self.assertEqual(found.quantum, QUANTUM_BYTES_FIRST)


class SplitReadTests(NetTestCase):
    """Every read seems to take a second, so that input goes on in the smallest parts."""

    def setUp(self):
        ticks = functools.partial(next, iter(range(10**9)))
        self.patch(pace, "monotonic", ticks)
        self.patch(pace, "thread_time", ticks)

    def test_other_work_comes_between_the_parts(self):
        order, loop, far = [], self.make_loop(), Probe()

        class Busy(net.InboundHandler):
            def channel_read(self, ctx, message):
                order.append(len(message))
                ctx.loop.execute(order.append, "other")
                ctx.fire_channel_read(message)

        server = net.ServerBootstrap(loop, child_handler=pipeline_of(Busy, lambda: far)).bind(f"vm://{unique_name()}")
        self.connect(Probe(), server.local_address).write_and_flush(DATA)
        self.assertEqual(far.read(len(DATA)), DATA)
        self.assertEqual(order[:5], [QUANTUM_BYTES_FIRST, "other", QUANTUM_BYTES_MIN, "other", QUANTUM_BYTES_MIN])

    def test_a_pinned_handler_gets_small_parts_too(self):
        far, other = Probe(), self.make_loop()
        initializer = net.ChannelInitializer(lambda channel: channel.pipeline.add_last(far, loop=other))
        self.connect(Probe(), self.listen(initializer).local_address).write_and_flush(DATA)
        self.assertEqual(far.read(len(DATA)), DATA)
        self.assertEqual(far.channel().inbox.pinned_pace.quantum, QUANTUM_BYTES_MIN)

    def test_a_close_right_behind_the_data_loses_none_of_it(self):
        files = certificates()
        for address, tls in [
            ("127.0.0.1:0", None),
            (f"vm://{unique_name()}", None),
            ("tcp:0:backlog=9:interface=127.0.0.1", None),
            (f"tls://127.0.0.1:0?cert={files.server}", net.TlsContext.client(files.ca)),
        ]:
            far = Probe()
            client = self.connect(Probe(), self.listen(far, address).local_address, tls=tls)
            client.write(DATA)
            client.close()
            self.assertEqual(far.read(len(DATA)), DATA)
            self.assertTrue(far.inactive.wait(PATIENCE))

    def test_a_peer_that_shuts_its_half_is_answered_in_full(self):
        with socket.create_connection(("127.0.0.1", self.listen(Echo()).port), PATIENCE) as peer:
            peer.sendall(DATA)
            peer.shutdown(socket.SHUT_WR)
            self.assertEqual(b"".join(iter(lambda: peer.recv(1 << 16), b"")), DATA)

    def test_the_rest_waits_while_reading_is_off(self):
        far = Probe()
        server = self.listen(far, f"vm://{unique_name()}", auto_read=False)
        self.connect(Probe(), server.local_address).send(DATA).result(PATIENCE)
        channel = far.channel()
        channel.read()
        first = far.message()
        for _ in range(3):
            channel.loop.submit(int).result(PATIENCE)
        self.assertEqual((len(first), far.messages.qsize()), (QUANTUM_BYTES_FIRST, 0))
        channel.auto_read = True
        self.assertEqual(first + far.read(len(DATA) - len(first)), DATA)
