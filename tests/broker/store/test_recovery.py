from qmesh.broker import BlockedError, BrokerError
from qmesh.broker.deferreds import synced
from qmesh.broker.queues.queue import DELIVERY_COUNTS
from qmesh.broker.store import DamageError, FormatError, LockedError, StoreError, appender, segments
from qmesh.broker.store.segments import HEADER_BYTES
from tests.broker.harness import message, numbered
from tests.broker.store.support import StoreTestCase


class RecoveryTests(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.declare()

    def assert_refused(self, name, place):
        before = self.disk.contents()
        error = self.assertRaises(DamageError, self.start)
        self.assertIn(f"{name} is damaged at byte {place}", str(error))
        self.assertIn("qmesh repair", str(error))
        self.assertEqual(self.disk.contents(), before)

    def test_a_tail_torn_anywhere_is_cut_kept_aside_and_logged(self):
        self.publish(b"kept")
        (name,) = self.segments()
        synced_bytes = len(self.disk.contents()[name])
        with self.broker.atomic():
            for body in (b"both", b"or neither"):
                self.host.publish("", "q", message(body))
        self.pump()
        data = self.disk.contents()[name]
        for size in range(synced_bytes, len(data)):
            self.kill()
            self.disk = self.make_disk()
            self.disk.plant(name, data[:size])
            self.start()
            self.assertEqual(self.drain(), [b"kept"])
        (aside,) = [each for each in self.disk.names("aside") if each.endswith(".torn")]
        files = self.disk.cut_power().contents()
        self.assertEqual(files[name] + files[aside], data[:-1])
        self.assertRegex(self.logged, f"Cut {len(files[aside])} bytes .*{name} at byte {len(files[name])}.*{aside}")

    def test_a_hole_in_the_last_write_is_a_torn_tail(self):
        self.publish(b"kept")
        self.publish(b"first", b"hole", b"beyond")
        self.kill()
        self.damage(b"hole")
        self.start()
        self.assertEqual(self.drain(), [b"kept", b"first"])

    def test_damage_before_a_later_write_is_named(self):
        self.publish_singly([b"damaged", b"later"])
        self.kill()
        self.assert_refused(*self.damage(b"damaged"))

    def test_damage_to_the_last_write_is_named_after_a_second(self):
        self.publish(b"damaged")
        self.advance(1)
        self.kill()
        self.assert_refused(*self.damage(b"damaged"))

    def test_damage_to_the_last_write_is_named_after_a_clean_stop(self):
        self.publish(b"damaged")
        self.stop()
        self.assert_refused(*self.damage(b"damaged"))

    def test_a_damaged_checkpoint_is_named(self):
        self.stop()
        self.flip(self.segments()[-1], HEADER_BYTES + 20)
        self.assert_refused(self.segments()[-1], HEADER_BYTES)

    def test_damage_to_any_byte_of_a_header_is_not_taken_for_a_newer_format(self):
        self.stop()
        (name,) = self.segments()
        for place in range(HEADER_BYTES):
            self.flip(name, place)
            self.assert_refused(name, 0)
            self.flip(name, place)

    def test_a_missing_segment_is_named(self):
        self.publish(b"a")
        self.restart()
        self.stop()
        name = self.segments()[0]
        self.disk.delete(name)
        self.disk.delete(self.disk.names("index")[0])
        self.assert_refused(name, 0)

    def test_a_missing_segment_of_transient_messages_is_no_loss(self):
        self.host.declare_queue("transient", self, durable=False)
        self.publish_singly(numbered(30, size=1000), key="transient")
        self.stop()
        self.disk.delete(self.segments()[0])
        self.start()
        self.assertEqual(list(self.host.queues), ["q"])

    def test_damage_found_by_a_read_stops_that_queue_there_and_is_named(self):
        self.declare("other")
        self.publish(b"before", b"damaged", b"after")
        self.publish(b"elsewhere", key="other")
        self.restart()
        name, place = self.damage(b"damaged")
        self.restart()
        self.assertEqual(self.consume().bodies, [b"before"])
        self.assertIn(f"{name} is damaged at byte {place}", self.logged)
        errors = []
        self.host.queues["q"].get(self.fail, errors.append)
        self.assertIsInstance(errors[0], BrokerError)
        self.assertIn(name, str(errors[0]))
        self.assertEqual(self.drain("other"), [b"elsewhere"])

    def test_a_newer_format_is_refused_by_name(self):
        newer = self.patch(segments, "FORMAT_VERSION", 7)
        self.disk = self.make_disk()
        self.start()
        self.stop()
        newer.restore()
        self.assertRegex(str(self.assertRaises(FormatError, self.start)), "in store format 7.*upgrade qmesh")

    def test_a_second_broker_is_refused(self):
        self.assertRaises(LockedError, self.start)

    def test_indexes_are_rebuilt_even_if_they_are_spoiled_as_they_are_saved(self):
        self.publish_singly(bodies := numbered(50, size=1000))
        self.restart()

        def spoil(operation, name):
            if operation == "open" and name.startswith("index/"):
                self.disk.plant(name, b"spoiled")

        self.disk.before_operation = spoil
        self.assertEqual(self.drain(), bodies)

    def test_extra_keys_are_stored_beside_the_payload(self):
        self.declare("other")
        sent = message(b"a")
        sent.extra_keys = ("other", "nowhere")
        self.broker.store.append([queue.backlogs[0].stream for queue in self.host.queues.values()], sent, 0)
        self.restart()
        self.assertEqual([self.get(name).message for name in self.host.queues], [sent, sent])

    def test_a_delivery_count_does_not_outlive_its_message(self):
        queue = self.declare("counted", delivery_limit=5)
        self.publish(b"a", key="counted")
        queue.requeue([self.get("counted")])
        queue.settle([self.get("counted")])
        self.pump()
        self.kill()
        (name,) = self.segments()
        self.disk.plant(name, self.disk.contents()[name][:-1])
        self.start()
        self.assertEqual((self.drain("counted"), self.broker.store.table(DELIVERY_COUNTS)), ([], {}))


class SyncTests(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.declare()
        self.publish(b"kept")

    def test_no_callback_comes_before_its_sync_returns(self):
        events = []
        self.disk.before_operation = lambda operation, name: events.append(operation)
        for body in (b"a", b"b"):
            self.host.publish("", "q", message(body))
            self.broker.when_synced(lambda: events.append("confirm"))
        self.pump()
        self.assertEqual(events, ["write", "sync", "confirm", "confirm"])

    def test_large_messages_are_written_uncopied_under_one_sync(self):
        self.patch(appender, "LARGE_CHUNK_BYTES", 1000)
        events, bodies = [], [b"a", b"b" * 1000, b"c", b"d", b"e" * 2000]
        self.disk.before_operation = lambda operation, name: name.endswith(".log") and events.append(operation)
        for body in bodies:
            self.host.publish("", "q", message(body))
        self.pump()
        self.assertEqual(events, ["write"] * 4 + ["sync"])
        self.cut_power()
        self.start()
        self.assertEqual(self.drain(), [b"kept", *bodies])

    def test_nothing_is_acknowledged_after_a_failed_sync(self):
        failures, confirms = [], []
        self.broker.on_failure = failures.append
        self.disk.fails_syncs = True
        self.host.publish("", "q", message(b"unsure"))
        self.broker.when_synced(lambda: confirms.append(1))
        waiting = [synced(self.broker)]
        self.pump()
        self.disk.fails_syncs = False
        self.broker.when_synced(lambda: confirms.append(2))
        waiting.append(synced(self.broker))
        self.advance(10)
        for each in waiting:
            self.assertIn("disk failed", self.failureResultOf(each, BlockedError).getErrorMessage())
        self.assertIn("disk failed", str(self.assertRaises(BlockedError, self.publish, b"refused")))
        self.restart()
        self.assertEqual((len(failures), confirms, self.drain()), (1, [], [b"kept"]))

    def test_a_start_does_not_trust_pages_that_an_earlier_start_failed_to_sync(self):
        def kill_at_sync(operation, name):
            if operation == "sync":
                revived.append(self.disk.kill())

        def fail_segment_syncs(operation, name):
            self.disk.fails_syncs = name.endswith(".log")

        revived = []
        self.disk.before_operation = kill_at_sync
        self.publish(b"in the page cache")
        self.kill()
        (self.disk,) = revived
        self.disk.before_operation = fail_segment_syncs
        self.assertRaises(OSError, self.start)
        self.disk = self.disk.kill()
        self.start()
        self.cut_power()
        self.start()
        self.assertEqual(self.drain(), [b"kept", b"in the page cache"])

    def test_a_start_with_no_room_at_all_says_so(self):
        self.stop()
        self.disk.fill()
        self.assertIn("is full: free a little space", str(self.assertRaises(StoreError, self.start)))
        self.disk.foreign_bytes = 0
        self.start()
        self.assertEqual(self.drain(), [b"kept"])
