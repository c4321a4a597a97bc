from qmesh.broker import BlockedError, BrokerSettings, LimitError, PublishAddress, TopicSettings
from qmesh.broker.store import reader
from qmesh.broker.store.housekeeping import Housekeeper
from tests.broker.harness import message, numbered
from tests.broker.store.support import StoreTestCase

RESERVE_BYTES = 100_000


class WatermarkTests(StoreTestCase):
    capacity_bytes = 500_000
    settings = BrokerSettings(disk_reserve_bytes=RESERVE_BYTES, cache_bytes=20_000)

    def setUp(self):
        super().setUp()
        self.declare()

    def publish_until_refused(self, publish):
        """Returns the bodies that were taken, and the refusal."""
        bodies = numbered(1000, size=1000)
        for count, body in enumerate(bodies):
            try:
                publish(body)
            except BlockedError as refusal:
                return bodies[:count], str(refusal)
            self.pump()
        self.fail("the broker took twice what its disk holds")

    def test_publishers_stop_at_the_reserve_and_go_on_once_consumers_have_freed_it(self):
        changes = []
        self.broker.alarm.watch(lambda: changes.append(self.broker.alarm.blocked_reason is None))
        self.declare("small")
        self.publish(b"a", key="small")
        bodies, refusal = self.publish_until_refused(self.publish)
        self.assertEqual(refusal, "the broker's disk is nearly full: see the broker's log or console")
        self.assertRegex(self.logged, r"nearly full: consume or delete queue 'q' in vhost '/' \(0.[34] MiB\)")
        self.assertApproximates(self.disk.space().free_bytes, RESERVE_BYTES, 5000)
        self.assertEqual(self.drain(), bodies)
        self.advance(3)
        self.assertEqual(changes, [False, True])
        self.publish(b"again")
        self.assertEqual(self.drain(), [b"again"])

    def test_read_topic_messages_go_early_and_the_slowest_group_is_named(self):
        topic = self.broker.topics.declare("t", TopicSettings(partition_count=1))
        topic.commit("slow", 0, 0)
        bodies, _ = self.publish_until_refused(lambda body: topic.publish(0, message(body)))
        topic.commit("quick", 0, len(bodies))
        self.advance(3)
        self.assertIn("topic 't', waiting for group 'slow'", self.broker.alarm.blocked_reason)
        self.assertEqual(topic.partitions[0].first, 0)
        topic.commit("slow", 0, 200)
        self.advance(4)
        self.assertEqual((self.broker.alarm.blocked_reason, topic.partitions[0].first), (None, 200))

    def test_a_broker_that_starts_below_the_reserve_refuses_at_once(self):
        bodies, _ = self.publish_until_refused(self.publish)
        self.stop()
        self.start()
        self.assertRaises(BlockedError, self.publish, b"a")
        self.assertEqual(self.drain(), bodies)

    def test_the_ballast_makes_room_to_drain_when_another_program_takes_every_byte(self):
        self.publish_singly(bodies := numbered(200, size=1000))
        self.disk.fill()
        self.advance(1)
        self.assertRaises(BlockedError, self.publish, b"a")
        consumer = self.consume()
        self.host.queues["q"].settle(consumer.deliveries)
        self.advance(4)
        self.assertEqual((consumer.bodies, self.broker.alarm.blocked_reason), (bodies, None))

    def test_a_write_that_does_not_fit_is_confirmed_only_once_it_does(self):
        confirms = []
        self.disk.fill(leaving_bytes=500)
        self.host.publish("", "q", message(body := bytes(1000)))
        self.broker.when_synced(lambda: confirms.append(1))
        self.advance(3)
        self.assertRaises(BlockedError, self.publish, b"a")
        self.assertEqual(confirms, [])
        self.disk.foreign_bytes = 0
        self.advance(1)
        self.assertEqual((confirms, self.broker.alarm.blocked_reason), ([1], None))
        self.cut_power()
        self.start()
        self.assertEqual(self.drain(), [body])

    def test_a_message_without_room_is_refused_and_acknowledgements_go_on(self):
        self.publish_singly(bodies := numbered(20, size=10_000))
        self.assertIn("has room for 0.2 MiB, not 0.3", str(self.assertRaises(LimitError, self.publish, bytes(300_000))))
        self.assertEqual(self.drain(), bodies)
        self.advance(20)
        self.publish(large := bytes(300_000))
        self.cut_power()
        self.start()
        self.assertEqual(self.drain(), [large])

    def test_a_delayed_message_needs_room_for_its_release_too(self):
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        self.host.topology.bind("later", self.host.queues["q"], "", {})
        delayed = {"exchange": "later", "headers": {"x-delay": 1000}}
        self.assertRaises(LimitError, self.publish, bytes(250_000), **delayed)
        self.assertRaises(LimitError, self.host.check_publish, "later", "", message(bytes(250_000), **delayed))
        self.publish(fitting := bytes(150_000), **delayed)
        self.advance(2)
        self.assertEqual(self.drain(), [fitting])

    def test_a_message_needs_room_for_the_dead_letters_of_the_queues_that_refuse_it(self):
        full = {"max_length": 0, "overflow": "reject-publish-dlx"}
        for name in "abcd":
            queue = self.declare(name, dead_letter_exchange="", dead_letter_routing_key="q", **full)
            self.host.topology.bind("amq.fanout", queue, "", {})
        self.assertRaises(LimitError, self.publish, bytes(150_000), exchange="amq.fanout")
        self.publish(b"small", exchange="amq.fanout")
        self.assertEqual(self.drain(), [b"small"] * 4)

    def test_messages_of_one_read_need_room_together(self):
        refused = []
        publishes = [(PublishAddress("", "q"), message(bytes(100_000))) for _ in range(5)]
        self.host.publish_many(publishes, lambda index, *_: refused.append(index))
        self.assertEqual(refused, [4])

    def test_a_delayed_message_without_room_to_move_waits_and_says_so(self):
        topic = self.broker.topics.declare("t", TopicSettings(partition_count=1))
        for size in (1, 250_000, 1):
            topic.publish_at(self.broker.scheduler.due_after(2000), 0, message(bytes(size)))
        self.advance(3)
        self.assertIn("no room to move one of 0.2 MiB", self.logged)
        self.publish(b"goes on")
        self.assertEqual((self.drain(), topic.message_count), ([b"goes on"], 1))
        self.disk.capacity_bytes *= 2
        self.advance(2)
        self.assertEqual(topic.message_count, 3)

    def test_checkpoints_do_not_eat_up_the_reserve_while_compaction_is_busy(self):
        self.publish_until_refused(self.publish)
        consumer, waiting = self.consume(), []
        self.patch(Housekeeper, "_compacted", lambda *args: waiting.append(args))  # a pass that takes long
        count = len(self.segments())
        for delivery in consumer.deliveries[::10]:
            self.host.queues["q"].settle([delivery])
            self.advance(1)
        self.assertEqual(len(waiting), 1)
        self.assertLessEqual(len(self.segments()), count + 1)

    def test_a_stop_does_not_wait_for_room(self):
        self.publish(b"kept")
        self.disk.fill()
        self.publish(b"never confirmed")
        self.stop()
        self.disk.foreign_bytes = 0
        self.start()
        self.assertEqual(self.drain(), [b"kept"])

    def test_few_indexes_stay_in_memory_when_none_can_be_saved(self):
        self.publish_singly(bodies := numbered(200, size=1000))
        self.restart()
        for name in self.disk.names("index"):
            self.disk.delete(name)
        self.disk.fill()
        self.assertEqual(self.consume().bodies, bodies)
        self.assertEqual(len(self.broker.store._reader._indexes), reader._UNSAVED_INDEXES_CACHED)

    def test_publishers_that_outrun_the_disk_are_slowed(self):
        changes = []
        self.broker.alarm.watch(lambda: changes.append(self.broker.alarm.congested))
        self.host.publish("", "q", message(b"a"))
        self.loop.execute(self.publish, *numbered(20, size=1000))
        self.pump()
        self.assertEqual(changes, [True, False])
