import gc
import weakref

from qmesh.broker import AccessRefusedError, BrokerSettings, LimitError, NotFoundError, TopicSettings
from tests.broker.harness import CoreTestCase, body_of, message, numbered

HOUR = 3600


class TopicTestCase(CoreTestCase):
    settings = BrokerSettings(cache_bytes=20_000, segment_bytes=30_000)

    def setUp(self):
        super().setUp()
        self.broker.topics.declare("t", TopicSettings(partition_count=2))

    @property
    def topic(self):
        return self.broker.topics.get("t")

    @property
    def partition(self):
        return self.topic.partitions[0]

    def send(self, *bodies):
        messages = [message(body) for body in bodies]
        for each in messages:
            self.topic.publish(0, each)
            self.pump()
        return messages

    def read_all(self):
        bodies, offset = [], 0
        while entries := self.result_of(self.partition.read, offset, 32, 10_000):
            bodies += [body_of(each) for _, each in entries]
            offset = entries[-1][0] + 1
        return bodies


class TopicTests(TopicTestCase):
    def test_readers_see_a_message_only_once_it_is_synced(self):
        woken = []
        self.partition.wait(lambda: woken.append(self.partition.end))
        self.assertEqual(self.topic.publish(0, message(b"a")), 0)
        self.assertEqual(self.result_of(self.partition.read, 0, 1, 1), [])
        self.assertEqual((woken, self.read_all()), ([1], [b"a"]))

    def test_messages_and_offsets_survive_a_crash(self):
        self.send(*numbered(500, size=100))
        self.topic.commit("g", 0, 7)
        self.pump()
        self.crash()
        self.assertEqual(self.read_all(), numbered(500, size=100))
        self.assertEqual((self.topic.committed("g", 0), self.topic.committed("g", 1)), (7, None))

    def test_look_up_by_position_and_time(self):
        first = self.send(*numbered(300, size=100))
        self.advance(5)
        self.send(*numbered(300, size=100))
        partition, (offset, found) = self.result_of(self.broker.topics.locate, first[17].position)
        self.assertEqual((partition, offset, found), (self.partition, 17, first[17]))
        for position in (-1, 0, first[17].position + 1, 2**63):
            self.assertIsNone(self.result_of(self.broker.topics.locate, position))
        self.assertEqual(self.result_of(self.partition.offset_at, first[0].time_ms + 1000), 300)

    def test_a_delayed_message_joins_when_it_is_due(self):
        self.topic.publish_at(self.broker.scheduler.now_ms() + 1000, 0, message(b"late"))
        self.send(b"prompt")
        self.advance(1)
        self.assertEqual(self.read_all(), [b"prompt", b"late"])

    def test_a_deleted_topic_leaves_nothing(self):
        self.send(b"a")
        self.topic.commit("g", 0, 1)
        old = self.topic
        self.broker.topics.delete("t")
        self.assertRaises(NotFoundError, old.publish, 0, message(b"b"))
        self.broker.topics.declare("t", TopicSettings())
        self.restart()
        self.assertEqual((self.read_all(), self.topic.cursors), ([], {}))

    def test_a_deleted_topic_is_freed_without_the_garbage_collector(self):
        gc.disable()
        self.addCleanup(gc.enable)
        self.send(b"a")
        topic = weakref.ref(self.topic)
        self.broker.topics.delete("t")
        self.pump()
        self.assertIsNone(topic())

    def test_partitions_are_bounded(self):
        self.assertRaises(LimitError, self.broker.topics.declare, "wide", TopicSettings(partition_count=10**6))


class RetentionTests(TopicTestCase):
    def age(self, hours):
        self.jump(hours * HOUR)
        self.advance(10)

    def test_nothing_unread_is_deleted(self):
        self.send(b"a")
        self.age(1000)
        self.assertEqual(self.read_all(), [b"a"])

    def test_a_message_goes_when_it_is_old_and_every_group_has_passed_it(self):
        self.send(b"a", b"b", b"c")
        self.topic.commit("fast", 0, 3)
        self.topic.commit("slow", 0, 1)
        self.age(71)
        self.send(b"d")
        self.assertEqual(self.partition.first, 0)
        self.age(2)
        self.assertEqual(self.partition.first, 1)
        self.topic.commit("fast", 0, 4)
        self.topic.forget_group("slow")
        self.age(0)
        self.restart()
        self.assertEqual(self.read_all(), [b"d"])

    def test_a_group_holds_a_partition_that_it_has_not_reached(self):
        self.send(b"a")
        self.topic.commit("here", 0, 1)
        self.topic.commit("elsewhere", 1, 0)
        self.age(100)
        self.assertEqual(self.read_all(), [b"a"])

    def test_a_reader_without_offsets_counts(self):
        self.send(b"a", b"b")
        self.partition.mark_read(1)
        self.age(0)
        self.restart()
        self.age(100)
        self.assertEqual(self.read_all(), [b"b"])

    def test_hard_limits(self):
        self.broker.topics.declare("t", TopicSettings(age_ms_max=HOUR * 1000, bytes_max=20_000))
        self.send(*numbered(500, size=100))
        self.age(0)
        self.assertTrue(19_000 < self.topic.stored_bytes <= 20_000)
        self.age(1)
        self.assertEqual(self.read_all(), [])


class HalfMessageTests(TopicTestCase):
    def prepare(self, body):
        return self.broker.half_messages.prepare(message(body), "producers", "t", 0)

    def commit(self, half):
        self.broker.half_messages.commit(half, lambda each: self.topic.republish(0, each), self.fail)

    def test_only_the_first_verdict_counts(self):
        kept, dropped = self.prepare(b"kept"), self.prepare(b"dropped")
        self.commit(kept)
        self.commit(kept)
        self.broker.half_messages.roll_back(kept)
        self.broker.half_messages.roll_back(dropped)
        self.commit(dropped)
        self.pump()
        self.crash()
        self.commit(kept)
        self.assertEqual((self.read_all(), self.broker.half_messages.pending), ([b"kept"], {}))

    def test_an_open_transaction_survives_with_its_checks(self):
        self.broker.half_messages.count_check(self.prepare(b"a"))
        self.restart()
        (half,) = self.broker.half_messages.pending.values()
        self.assertEqual((half.check_count, self.read_all()), (1, []))
        self.commit(half)
        self.pump()
        self.assertEqual(self.read_all(), [b"a"])


class TopicExchangeTests(TopicTestCase):
    def setUp(self):
        super().setUp()
        self.broker.topics.declare("t", TopicSettings(partition_count=2))
        self.host.topology.bind("qmesh.topic.t", self.declare(), "paid", {})

    def test_bound_queues_get_messages_by_tag_when_they_become_visible(self):
        self.topic.publish_at(self.broker.scheduler.now_ms() + 1000, 0, message(b"late", routing_key="paid"))
        self.topic.publish(0, message(b"other", routing_key="sent"))
        self.topic.publish(0, message(b"prompt", routing_key="paid"))
        self.restart()
        self.assertEqual(self.drain(), [b"prompt"])
        self.advance(1)
        self.assertEqual((self.drain(), self.read_all()), ([b"late"], [b"other", b"prompt", b"late"]))

    def test_publishing_to_the_exchange_keeps_a_key_in_one_partition(self):
        self.publish(b"a", b"b", exchange="qmesh.topic.t", key="paid")
        self.assertEqual(sorted(each.end for each in self.topic.partitions), [0, 2])
        self.assertEqual(self.drain(), [b"a", b"b"])

    def test_a_bound_queue_counts_as_a_reader(self):
        self.topic.publish(0, message(b"had", routing_key="paid"))
        self.topic.publish(0, message(b"unread", routing_key="sent"))
        self.topic.publish(0, message(b"behind it", routing_key="paid"))
        self.jump(100 * HOUR)
        self.advance(10)
        self.assertEqual(self.read_all(), [b"unread", b"behind it"])

    def test_the_exchange_comes_and_goes_with_its_topic(self):
        self.exchange("qmesh.topic.new", "topic")
        self.assertRaises(AccessRefusedError, self.exchange, "qmesh.topic.other", "fanout")
        self.assertRaises(AccessRefusedError, self.host.topology.delete_exchange, "qmesh.topic.t")
        self.broker.topics.delete("t")
        self.restart()
        self.assertEqual([topic.name for topic in self.broker.topics], ["new"])
        self.assertRaises(NotFoundError, self.host.topology.exchange, "qmesh.topic.t")
