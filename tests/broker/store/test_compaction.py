import contextlib
from itertools import product

from qmesh.broker import TopicSettings
from qmesh.broker.store import compaction
from qmesh.broker.store.segments import HEADER_BYTES, Segment, read_header, segment_names
from tests.broker.harness import body_of, message, numbered
from tests.broker.store.simulation.audit import audit, copy_log
from tests.broker.store.simulation.machine import Crash
from tests.broker.store.support import StoreTestCase, crashing


class CompactionTests(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.declare()
        self.declare("idle")

    def churn(self, count=30):
        self.publish_singly(numbered(count, size=1000))
        self.drain()

    def test_old_messages_and_a_far_timer_pin_nothing_else(self):
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        self.host.topology.bind("later", self.host.queues["q"], "", {})
        self.publish(b"next year", exchange="later", headers={"x-delay": 365 * 86_400_000})
        for body in numbered(20):
            self.publish(body, key="idle")
            self.churn()
        self.advance(15)
        self.assertLess(self.log_bytes(), 10_000)
        self.assertLess(len(self.segments()), 6)
        self.cut_power()
        self.start()
        self.jump(365 * 86_400)
        self.assertEqual((self.drain("idle"), self.drain()), (numbered(20), [b"next year"]))

    def test_positions_stay_the_same(self):
        topic = self.broker.topics.declare("t", TopicSettings(partition_count=1))
        self.host.topology.bind("qmesh.topic.t", self.host.queues["idle"], "#", {})
        sent = [message(body) for body in numbered(5)]
        for each in sent:
            topic.publish(0, each)
            self.churn()
        self.advance(15)
        self.restart()
        self.assertTrue(read_header(self.disk, self.segments()[0]).packed)
        for each in sent:
            _, (_, found) = self.result_of(self.broker.topics.locate, each.position)
            self.assertEqual((body_of(found), found.position), (body_of(each), each.position))
            self.assertIsNone(self.result_of(self.broker.topics.locate, each.position + 1))

    def test_a_shared_message_stays_until_its_last_queue_is_done(self):
        for queue in self.host.queues.values():
            self.host.topology.bind("amq.fanout", queue, "", {})
        self.publish_singly(bodies := numbered(60, size=1000), exchange="amq.fanout")
        self.drain()
        self.advance(15)
        self.assertEqual(self.drain("idle"), bodies)
        self.advance(15)
        self.assertLess(self.log_bytes(), 5000)

    def test_what_died_before_a_restart_is_freed_after_it(self):
        self.churn(100)
        self.assertGreater(self.log_bytes(), 100_000)
        self.advance(0.1)
        self.crash()
        self.advance(15)
        self.assertLess(self.log_bytes(), 5000)

    def test_restarts_do_not_pile_up_files(self):
        for body in numbered(30):
            self.publish(body)
            self.restart()
        self.advance(15)
        self.assertLess(len(self.segments()), 5)
        self.assertEqual(self.drain(), numbered(30))

    def test_a_packed_segment_keeps_no_index_of_what_it_dropped(self):
        self.publish(b"old", key="idle")
        self.publish(*numbered(300))
        self.restart()
        self.drain()
        self.advance(15)
        self.assertLess(sum(len(self.disk.contents()[name]) for name in self.disk.names("index")), 1000)

    def test_a_crash_anywhere_in_packing_loses_nothing(self):
        for body in numbered(4):
            self.publish(body, key="idle")
            self.restart()
        self.stop()
        unpacked, expected = self.disk, audit(copy_log(self.disk))
        for changes_allowed, seed in product(range(4, 14), range(20)):
            self.kill()
            self.disk = copy_log(unpacked, seed)
            self.start()
            crashing(self.disk, changes_allowed, Segment(0).draft_name)
            with contextlib.suppress(Crash):
                self.advance(5)
            if seed % 2:  # a kill first, and the power cut while the next start is tidying up
                self.disk = crashing(self.disk.kill(), 3)
                with contextlib.suppress(Crash):
                    audit(self.disk)
            self.assertEqual(audit(self.disk.cut_power()), expected)
        self.assertLess(len(self.segments()), len(segment_names(unpacked)))

    def test_a_damaged_segment_is_left_as_it_is_and_the_rest_is_freed(self):
        self.publish(b"damaged", key="idle")
        self.publish_singly(numbered(100, size=1000))
        name, place = self.damage(b"damaged")
        before = self.disk.contents()[name]
        self.drain()
        self.advance(15)
        self.assertEqual(self.disk.contents()[name], before)
        self.assertIn(f"{name} is damaged at byte {place}", self.logged)
        self.assertLess(self.log_bytes(), len(before) + 5000)

    def test_each_checkpoint_is_parsed_once(self):
        parsed, load = [], compaction.load_page
        self.patch(compaction, "load_page", lambda body: parsed.append(bytes(body)) or load(body))
        self.publish_singly(numbered(200, size=1000))
        self.assertGreater(len(parsed), 3)
        self.assertEqual(len(parsed), len(set(parsed)))

    def test_nothing_is_dropped_on_the_word_of_a_checkpoint_damaged_since_it_was_parsed(self):
        self.churn(100)
        self.publish_until_a_new_segment()
        before = self.segments()
        self.flip(before[-1], HEADER_BYTES)
        self.publish_until_a_new_segment()
        self.assertEqual(self.segments()[:-1], before)
        self.assertIn("Compaction failed", self.logged)

    def test_a_large_checkpoint_doubles_the_segment_at_most(self):
        for number in range(30):
            self.declare(f"q{number}")
        self.publish_until_a_new_segment()
        self.assertAlmostEqual(self.publish_until_a_new_segment(), 2 * self.settings.segment_bytes, delta=6000)

    def publish_until_a_new_segment(self):
        newest, published_bytes = self.segments()[-1], 0
        while self.segments()[-1] == newest:
            self.publish(bytes(2000), key="idle")
            published_bytes += 2000
        return published_bytes
