import threading

from zope.interface.verify import verifyObject

from qmesh import net
from tests.net.support import PATIENCE, Echo, NetTestCase, Probe, Recorder, eventually, unique_name
from tests.support.logs import capture_log


class Tag(net.DuplexHandler):
    def __init__(self, tag):
        self.tag = tag

    def channel_read(self, ctx, message):
        ctx.fire_channel_read(message + self.tag)

    def write(self, ctx, message):
        ctx.write(message + self.tag)


class Faulty(net.InboundHandler):
    def channel_read(self, ctx, message):
        raise KeyError(message)


class PipelineTests(NetTestCase):
    def test_interfaces(self):
        handler = net.DuplexHandler()
        channel = net.EmbeddedChannel(handler)
        verifyObject(net.IChannel, channel)
        verifyObject(net.IEventLoop, channel.loop)
        verifyObject(net.INetworkConnection, channel.connection)
        verifyObject(net.IChannelPipeline, channel.pipeline)
        verifyObject(net.IHandlerContext, channel.pipeline.context(handler))
        verifyObject(net.IInboundHandler, handler)
        verifyObject(net.IOutboundHandler, handler)

    def test_reads_go_to_the_tail_and_writes_to_the_head(self):
        channel = net.EmbeddedChannel(Tag(b"a"), net.DuplexHandler(), Tag(b"b"))
        channel.write_inbound(b">")
        channel.write_outbound(b"<")
        channel.pipeline.context("Tag#1").write_and_flush(b"mid")
        self.assertEqual((channel.inbound, channel.outbound), ([b">ab"], [b"<ba", b"mida"]))

    def test_an_inbound_handler_may_have_a_close_method_of_its_own(self):
        class Session(net.InboundHandler):
            def close(self):
                raise AssertionError("this is no outbound operation")

        channel = net.EmbeddedChannel(Session())
        channel.close()
        self.assertFalse(channel.is_active)

    def test_nothing_leaves_before_a_flush(self):
        channel = net.EmbeddedChannel()
        buffer = bytearray(b"b")
        for message in (b"a", buffer, [b"c", memoryview(b"d")]):
            channel.write(message)
        buffer[0] = 0
        self.assertEqual(channel.outbound, [])
        channel.flush()
        self.assertEqual(channel.read_outbound_bytes(), b"abcd")

    def test_changes_by_name_while_running(self):
        channel = net.EmbeddedChannel()
        pipeline = channel.pipeline
        pipeline.add_last(Tag(b"c"), "c").add_first(Tag(b"a"), "a")
        pipeline.add_before("c", Tag(b"b"), "b").add_after("c", Tag(b"d"), "d")
        channel.write_inbound(b"")
        self.assertEqual(pipeline.remove("b").tag, b"b")
        self.assertEqual(pipeline.replace("c", Tag(b"C"), "c").tag, b"c")
        channel.write_inbound(b"")
        self.assertEqual(channel.inbound, [b"abcd", b"aCd"])
        self.assertEqual((pipeline.names, pipeline.get("b")), (["a", "c", "d"], None))

    def test_mistakes_are_refused(self):
        decoder = net.DelimiterBasedFrameDecoder(10)
        pipeline = net.EmbeddedChannel(decoder).pipeline.add_last(Echo(), "echo")
        self.assert_refused(ValueError, "already has", pipeline.add_last, Echo(), "echo")
        self.assert_refused(KeyError, "no handler 'nope'", pipeline.remove, "nope")
        self.assert_refused(TypeError, "instance", pipeline.add_last, Echo)
        self.assert_refused(ValueError, "one channel's state", net.EmbeddedChannel, decoder)
        self.assert_refused(ValueError, "ChannelInitializer", net.ServerBootstrap, self.group, child_handler=decoder)

    def test_a_removed_handler_hears_nothing_more(self):
        recorder = Recorder()
        channel = net.EmbeddedChannel(recorder)
        channel.pipeline.remove(recorder)
        channel.write_inbound(b"x")
        channel.finish()
        self.assertEqual(recorder.methods, ["handler_added", "channel_registered", "channel_active", "handler_removed"])

    def test_an_initializer_leaves_and_its_handlers_see_the_whole_lifecycle(self):
        recorder = Recorder()
        channel = net.EmbeddedChannel(net.ChannelInitializer(lambda new: new.pipeline.add_last(recorder)))
        self.assertEqual(channel.pipeline.names, ["Recorder"])
        self.assertEqual(recorder.methods, ["handler_added", "channel_registered", "channel_active"])

    def test_a_failing_initializer_closes_its_channel_only(self):
        outcomes = iter([lambda: 1 / 0, Echo])
        server = self.listen(net.ChannelInitializer(lambda channel: channel.pipeline.add_last(next(outcomes)())))
        self.connect(Probe(), server.local_address).close_future.result(PATIENCE)
        self.assert_echoes(server.local_address)
        self.assertEqual(len(self.flushLoggedErrors(ZeroDivisionError)), 1)

    def test_an_error_goes_to_its_own_handler_and_then_onward(self):
        before, after = Probe(), Probe()
        before.channel_read = lambda ctx, message: ctx.fire_channel_read(message)
        net.EmbeddedChannel(before, Faulty(), after).write_inbound(b"x")
        self.assertEqual((before.errors.qsize(), type(after.error())), (0, KeyError))
        self.assertRaises(KeyError, net.EmbeddedChannel(Faulty()).write_inbound, b"x")

    def test_failing_to_handle_an_error_closes_the_channel(self):
        class Worse(Faulty):
            def exception_caught(self, ctx, error):
                raise OverflowError

        channel = net.EmbeddedChannel(Worse())
        channel.write_inbound(b"x")
        self.assertTrue(channel.close_future.done())
        self.assertEqual(len(self.flushLoggedErrors(OverflowError)), 1)

    def test_the_tail_logs_what_nobody_handled(self):
        log = capture_log(self)
        self.connect(Probe(), self.listen(net.InboundHandler()).local_address).write_and_flush(b"x")
        eventually(lambda: any("took a message of type bytes" in line for line in log))
        client = self.connect(Probe(), self.listen(Faulty()).local_address)
        client.write_and_flush(b"x")
        client.close_future.result(PATIENCE)
        self.assertEqual(len(self.flushLoggedErrors(KeyError)), 1)

    def test_an_object_with_no_encoder_is_refused(self):
        near = Probe()
        client = self.connect(near, self.listen(Echo()).local_address)
        self.assertIn("add an encoder", str(client.send({"a": 1}).exception(PATIENCE)))
        client.write("text")
        self.assertIsInstance(near.error(), TypeError)
        client.send(b"fine").result(PATIENCE)

    def test_a_typed_handler_passes_other_types_on(self):
        class Doubler(net.TypedHandler):
            message_type = int

            def message_received(self, ctx, message):
                ctx.write_and_flush(message * 2)

        channel = net.EmbeddedChannel(Doubler())
        channel.write_inbound(2, "two")
        self.assertEqual((channel.outbound, channel.inbound), ([4], ["two"]))

    def test_user_events_and_attributes(self):
        class Marker(net.InboundHandler):
            def user_event_triggered(self, ctx, event):
                ctx.channel.attributes["seen"] = event
                ctx.fire_user_event_triggered(event)

        channel = net.EmbeddedChannel(Marker())
        channel.pipeline.fire_user_event_triggered("hello")
        self.assertEqual((channel.attributes, channel.events), ({"seen": "hello"}, ["hello"]))

    def test_a_handler_added_from_another_thread_is_introduced_first(self):
        recorder, near = Recorder(), Probe()
        client = self.connect(near, self.listen(Echo()).local_address)
        client.pipeline.add_first(recorder)
        client.write_and_flush(b"x")
        near.message()
        self.assertEqual(recorder.methods[:4], ["handler_added", "write", "flush", "channel_read"])


class FlowTests(NetTestCase):
    def test_watermarks(self):
        recorder = Recorder()
        options = net.ChannelOptions(write_high_watermark=10, write_low_watermark=4)
        channel = net.EmbeddedChannel(recorder, options=options)
        channel.stall()
        channel.write_outbound(bytes(10))
        self.assertTrue(channel.is_writable)
        channel.write_and_flush(b"x")
        self.assertFalse(channel.is_writable)
        self.assertNotIn("channel_writability_changed", recorder.methods)
        channel.run_pending_tasks()
        channel.trickle(6)
        self.assertFalse(channel.is_writable)
        channel.trickle(1)
        self.assertTrue(channel.is_writable)
        self.assertEqual(recorder.methods.count("channel_writability_changed"), 2)

    def test_writes_from_another_thread_count_at_once(self):
        recorder = Recorder()
        client = self.connect(recorder, self.listen(Probe()).local_address, write_high_watermark=1000)
        release = self.block(client.loop)
        client.write_and_flush(bytes(2000))
        self.assertFalse(client.is_writable)
        release.set()
        eventually(lambda: client.is_writable and "channel_writability_changed" in recorder.methods)

    def test_send_completes_with_its_last_byte(self):
        channel = net.EmbeddedChannel()
        channel.stall()
        first, second = channel.send(b"abc"), channel.send(b"def")
        channel.trickle(2)
        self.assertFalse(first.done())
        channel.trickle(3)
        self.assertEqual((first.done(), second.done()), (True, False))
        channel.finish()
        self.assertIsInstance(second.exception(), net.ClosedChannelError)

    def test_close_waits_while_the_peer_keeps_reading(self):
        channel = net.EmbeddedChannel(options=net.ChannelOptions(close_timeout=5))
        channel.stall()
        channel.write(bytes(10))
        closed = channel.close()
        for _ in range(5):
            channel.trickle(1)
            channel.advance(5)
        self.assertFalse(closed.done())
        channel.advance(5)
        self.assertTrue(closed.done())

    def test_auto_read_and_single_reads(self):
        channel = net.EmbeddedChannel(options=net.ChannelOptions(auto_read=False))
        channel.write_inbound(b"a", b"b", b"c")
        self.assertEqual(channel.inbound, [])
        channel.read()
        channel.run_pending_tasks()
        self.assertEqual(channel.inbound, [b"a"])
        channel.auto_read = True
        channel.run_pending_tasks()
        self.assertEqual(channel.inbound, [b"a", b"b", b"c"])


class PinningTests(NetTestCase):
    """Two embedded loops, so that the test chooses which one runs."""

    def setUp(self):
        self.other = net.EmbeddedEventLoop()
        self.channel = net.EmbeddedChannel(options=net.ChannelOptions(handover_bytes_max=10_000))

    def settle(self):
        for _ in range(50):
            self.other.run_pending_tasks()
            self.channel.run_pending_tasks()

    def test_pinned_to_its_own_loop_is_a_plain_call(self):
        self.channel.pipeline.add_last(Echo(), loop=self.channel.loop)
        self.channel.received(b"x")
        self.assertEqual(self.channel.outbound, [b"x"])

    def test_reading_stops_while_the_handler_is_behind(self):
        self.channel.pipeline.add_last(Tag(b""), loop=self.other)
        messages = [bytes([number]) * 1000 for number in range(100)]
        self.channel.write_inbound(*messages)
        self.assertEqual(self.channel.connection.bytes_read, 10_000)
        self.settle()
        self.assertEqual(self.channel.inbound, messages)

    def test_decoded_objects_weigh_what_was_read_for_them(self):
        class Opaque(net.InboundHandler):
            def channel_read(self, ctx, message):
                ctx.fire_channel_read(object())

        self.channel.pipeline.add_last(Opaque()).add_last(Probe(), loop=self.other)
        self.channel.write_inbound(*[bytes(4000)] * 10)
        self.assertEqual(self.channel.connection.bytes_read, 12_000)

    def test_the_close_comes_behind_the_data_for_every_handler(self):
        calls = []
        self.channel.pipeline.add_last(Recorder(calls, "pinned"), loop=self.other).add_last(Recorder(calls, "after"))
        self.channel.write_inbound(b"x")
        self.channel.finish()
        self.assertFalse(self.channel.close_future.done())
        self.settle()
        expected = ["channel_read", "channel_read_complete", "channel_inactive", "channel_unregistered"]
        for label in ("pinned", "after"):
            seen = [method for who, method in calls if who == label]
            self.assertEqual(seen, ["handler_added", *expected, "handler_removed"])
        self.assertTrue(self.channel.close_future.done())

    def test_removing_a_pinned_handler_lets_nothing_overtake(self):
        self.channel.pipeline.add_last(Tag(b"!"), "tag", self.other)
        self.channel.write_inbound(b"a")
        self.other.execute(self.channel.pipeline.remove, "tag")
        self.channel.write_inbound(b"b")
        self.other.run_pending_tasks()
        self.channel.write_inbound(b"c")
        self.settle()
        self.assertEqual((self.channel.inbound, self.channel.pipeline.names), ([b"a!", b"b", b"c"], []))

    def test_a_pinned_encoder_s_failure_fails_the_send(self):
        self.channel.pipeline.add_last(Tag(b"!"), loop=self.other).add_last(Probe())
        bad, good = self.channel.send(7), self.channel.send(b"a")
        self.settle()
        self.assertIsInstance(bad.exception(), TypeError)
        self.assertEqual((good.result(), self.channel.outbound), (None, [b"a!"]))

    def test_on_real_threads(self):
        pinned, threads = self.make_loop(kind="tasks"), set()

        class Noting(Echo):
            def channel_read(self, ctx, message):
                threads.add(threading.get_ident())
                super().channel_read(ctx, message)

        initializer = net.ChannelInitializer(lambda channel: channel.pipeline.add_last(Noting(), loop=pinned))
        server, near = self.listen(initializer, f"vm://{unique_name()}", handover_bytes_max=1000), Probe()
        client = self.connect(near, server.local_address)
        data = bytes(range(256)) * 8000
        client.write_and_flush(data)
        self.assertTrue(near.read(len(data)) == data)
        self.assertEqual(threads, {pinned.thread_id})
        pinned.shutdown()
        client.write_and_flush(b"nobody is left to handle this")
        client.close_future.result(PATIENCE)
