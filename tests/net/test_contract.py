"""One suite, run on every stream transport with every kind of loop."""

import importlib
import random
import threading

from zope.interface.verify import verifyObject

from qmesh import net
from tests.net.support import PATIENCE, Echo, NetTestCase, Probe, Recorder, certificates, eventually, unique_name
from tests.support.platforms import IS_WINDOWS

CHUNK = bytes(64 * 1024)
FLOOD_BYTES_MAX = 64 * 1024 * 1024


class Flood(Probe):
    """Writes whenever it may, until it is told to stop."""

    written = 0
    stopped = False

    def channel_active(self, ctx):
        super().channel_active(ctx)
        self.channel_writability_changed(ctx)

    def channel_writability_changed(self, ctx):
        if self.stopped:
            self.events.put(ctx.channel.is_writable)
        while ctx.channel.is_writable and not self.stopped and self.written < FLOOD_BYTES_MAX:
            self.written += len(CHUNK)
            ctx.write_and_flush(CHUNK)


class Contract:
    transport = kind = None

    def setUp(self):
        self.boss, self.workers, self.clients = (self.group_of_kind() for _ in range(3))

    def group_of_kind(self):
        if self.kind == "thread_per_channel":
            group = net.ThreadPerChannelGroup()
            self.addCleanup(group.shutdown, 0.1)
            return group
        return self.loop_on_stock_reactor() if self.kind == "borrowed" else self.make_group(kind=self.kind)

    def loop_on_stock_reactor(self):
        reactor = importlib.import_module("twisted.internet.selectreactor").SelectReactor()
        reactor._registerAsIOThread = False
        made = net.ChannelFuture()
        reactor.callWhenRunning(made.complete_with, net.ReactorEventLoop, reactor)
        thread = threading.Thread(target=reactor.run, args=(False,), daemon=True)
        thread.start()
        loop = made.result(PATIENCE)

        def stop():
            loop.shutdown_gracefully(0.1).result(PATIENCE)
            reactor.callFromThread(reactor.stop)
            thread.join()
            reactor.waker.connectionLost(None)

        self.addCleanup(stop)
        return loop

    def listen_address(self):
        return {
            "tcp": lambda: "127.0.0.1:0",
            "tls": lambda: f"tls://127.0.0.1:0?cert={certificates().server}",
            "unix": lambda: f"unix://{self.make_folder()}/socket",
            "vm": lambda: f"vm://{unique_name()}",
            "endpoint": lambda: "tcp:0:interface=127.0.0.1:backlog=10",
        }[self.transport]()

    def dial_address(self, bound):
        if self.transport == "endpoint":
            return f"tcp:127.0.0.1:{bound.port}"
        return f"{bound}?ca={certificates().ca}" if self.transport == "tls" else bound

    def serve(self, handler, **options):
        options = net.ChannelOptions(**options)
        bootstrap = net.ServerBootstrap(self.boss, self.workers, child_handler=handler, child_options=options)
        self.server = bootstrap.bind(self.listen_address())

    def dial(self, handler, **options):
        bootstrap = net.Bootstrap(self.clients, handler=handler, options=net.ChannelOptions(**options))
        return bootstrap.connect(self.dial_address(self.server.local_address)).result(PATIENCE)

    def test_objects_keep_their_interfaces(self):
        far = Probe()
        self.serve(far)
        for channel in (self.dial(Probe()), far.channel()):
            verifyObject(net.IChannel, channel)
            verifyObject(net.IReceiver, channel)
            verifyObject(net.IEventLoop, channel.loop)
            verifyObject(net.INetworkConnection, channel.connection)
            verifyObject(net.ISender, channel.connection.sender)
            self.assertTrue(channel.remote_address.is_loopback)
        verifyObject(net.IEventLoopGroup, self.workers)
        incoming = net.incoming_transport(self.listen_address())
        outgoing = net.outgoing_transport(self.dial_address(self.server.local_address))
        verifyObject(net.IIncomingNetworkTransport, incoming)
        verifyObject(net.IOutgoingNetworkTransport, outgoing)
        self.assertTrue(incoming.is_compatible(net.Framing.STREAM))
        self.assertFalse(outgoing.is_compatible(net.Framing.DATAGRAM))

    def test_bytes_arrive_whole_and_are_counted_in_each_direction(self):
        near, far = Probe(), Probe()
        self.serve(far)
        client, accepted = self.dial(near), far.channel()
        data = random.Random(1).randbytes(1_500_000)
        client.send(data).result(PATIENCE)
        accepted.send(b"thanks").result(PATIENCE)
        self.assertTrue(far.read(len(data)) == data)
        self.assertEqual(near.read(6), b"thanks")
        self.assertEqual((client.connection.bytes_written, client.connection.bytes_read), (len(data), 6))
        self.assertEqual((accepted.connection.bytes_written, accepted.connection.bytes_read), (6, len(data)))
        self.assertEqual(client.local_address, accepted.remote_address)

    def test_lifecycle(self):
        recorder = Recorder()
        self.serve(net.ChannelInitializer(lambda channel: channel.pipeline.add_last(recorder).add_last(Probe())))
        client = self.dial(Probe())
        client.write(b"x")
        client.close()
        eventually(lambda: "handler_removed" in recorder.methods)
        expected = ["registered", "active", "read", "read_complete", "inactive", "unregistered"]
        self.assertEqual(recorder.methods, ["handler_added", *(f"channel_{e}" for e in expected), "handler_removed"])

    def test_close_follows_the_data(self):
        class Farewell(net.InboundHandler):
            def channel_active(self, ctx):
                ctx.write(CHUNK * 32)
                ctx.close()

        self.serve(Farewell(), close_timeout=PATIENCE)
        near = Probe()
        self.dial(near).close_future.result(PATIENCE)
        self.assertEqual(sum(map(len, near.messages.queue)), len(CHUNK) * 32)

    def test_writes_from_many_threads_keep_each_thread_s_order(self):
        self.serve(Echo())
        near = Probe()
        client = self.dial(near)

        def write(writer):
            for number in range(50):
                client.write_and_flush(bytes([writer, number]))

        for writer in range(3):
            threading.Thread(target=write, args=(writer,)).start()
        data = near.read(300)
        for writer in range(3):
            self.assertEqual([data[at + 1] for at in range(0, 300, 2) if data[at] == writer], list(range(50)))

    def test_a_peer_that_does_not_read_stops_the_writer(self):
        far, near = Flood(), Probe()
        self.serve(far)
        client, accepted = self.dial(near, auto_read=False), far.channel()

        def stop_if_held_up():
            far.stopped = not accepted.is_writable
            return far.stopped

        eventually(lambda: accepted.loop.submit(stop_if_held_up).result(PATIENCE))
        self.assertLess(far.written, FLOOD_BYTES_MAX)
        self.assertLessEqual(accepted.buffered_bytes, accepted.options.write_high_watermark + 2 * len(CHUNK))
        self.assertTrue(near.messages.empty())
        client.auto_read = True
        self.assertEqual(len(near.read(far.written)), far.written)
        eventually(lambda: True in far.events.queue)

    def test_closing_gives_up_on_a_peer_that_does_not_read(self):
        far = Probe()
        self.serve(far, close_timeout=0.01)
        self.dial(Probe(), auto_read=False)
        accepted = far.channel()
        sent = accepted.send(CHUNK * 128)
        accepted.close().result(PATIENCE)
        self.assertIsInstance(sent.exception(PATIENCE), net.ClosedChannelError)
        self.assertIsInstance(accepted.send(b"late").exception(PATIENCE), net.ClosedChannelError)

    def test_a_peer_that_vanishes_is_noticed_while_both_directions_are_full(self):
        far = Flood()
        self.serve(far, auto_read=False)
        near = Flood()
        client, accepted = self.dial(near, auto_read=False), far.channel()
        eventually(lambda: not client.is_writable and not accepted.is_writable)
        client.abort()
        accepted.close_future.result(PATIENCE)

    def test_abort_reaches_the_peer(self):
        far = Probe()
        self.serve(far)
        client = self.dial(Probe())
        accepted = far.channel()
        client.abort().result(PATIENCE)
        accepted.close_future.result(PATIENCE)
        self.assertFalse(accepted.is_active or accepted.is_writable)

    def test_listener_and_children_close_separately(self):
        self.serve(Echo())
        near = Probe()
        client = self.dial(near)
        eventually(lambda: self.server.children)
        self.server.close().result(PATIENCE)
        self.assertRaises(net.ConnectError, self.dial, Probe())
        client.write_and_flush(b"still here")
        self.assertEqual(near.read(10), b"still here")
        self.server.close_children().result(PATIENCE)
        client.close_future.result(PATIENCE)
        self.assertEqual(self.server.children, [])

    def test_shutdown_closes_channels(self):
        far = Probe()
        self.serve(far)
        client = self.dial(Probe())
        far.channel()
        self.workers.shutdown_gracefully().result(PATIENCE)
        self.assertTrue(far.inactive.is_set())
        client.close_future.result(PATIENCE)


for _transport in ("tcp", "tls", "unix", "vm", "endpoint"):
    for _kind in (*net.LOOP_KINDS, "thread_per_channel", "borrowed"):
        if (_kind != "tasks" or _transport == "vm") and not (IS_WINDOWS and _transport == "unix"):
            _name = f"{_transport}_on_{_kind}_tests".title().replace("_", "")
            globals()[_name] = type(_name, (Contract, NetTestCase), {"transport": _transport, "kind": _kind})
