from datetime import UTC, datetime

from zope.interface.verify import verifyObject

from qmesh.broker import IQueue, ISubscription, NotSupportedError, PreconditionFailedError
from qmesh.broker.policies import Policy, PolicyKind
from tests.broker.harness import CODEC, Consumer, CoreTestCase, message, numbered
from tests.broker.store.test_repair import RepairTestCase


class Reader(Consumer):
    def __init__(self, case, offset, **options):
        self._offset, self._queue, self.offsets = offset, case.host.queues["s"], []
        super().__init__(self, **options)
        case.pump()

    def subscribe(self, consumer):
        return self._queue.subscribe_at(consumer, self._offset)

    def deliver(self, delivery):
        super().deliver(delivery)
        self.offsets.append(CODEC.decode(delivery.message).headers["x-stream-offset"])


class StreamTestCase(CoreTestCase):
    def fill(self, *bodies, **arguments):
        self.stream = self.declare("s", queue_type="stream", **arguments)
        self.publish(*bodies, key="s")

    def kept(self):
        return Reader(self, "first").offsets


class ReadingTests(StreamTestCase):
    def test_it_has_the_interfaces_of_a_queue(self):
        self.fill()
        verifyObject(IQueue, self.stream)
        verifyObject(ISubscription, Reader(self, "next").subscription)

    def test_each_kind_of_offset_from_memory_and_from_disk(self):
        for body in numbered(5):
            self.fill(body)
            self.advance(60)
        third = datetime.fromtimestamp(self.now() - 181, UTC)
        starts = [("first", 0), ("last", 4), ("next", 5), (3, 3), (-1, 0), (99, 5), (third, 2), ("130s", 3), ("9Y", 0)]
        for _ in range(2):
            for offset, start in starts:
                reader = Reader(self, offset)
                self.assertEqual((reader.offsets, reader.bodies), (list(range(start, 5)), numbered(5)[start:]), offset)
            self.crash()

    def test_an_empty_stream_gives_its_first_message_from_any_offset(self):
        self.fill()
        readers = [Reader(self, offset) for offset in ("first", "last", "next", 0, 99, "1h")]
        self.fill(b"a")
        self.assertEqual([reader.offsets for reader in readers], [[0]] * 6)

    def test_a_bad_offset_is_refused_and_leaves_no_consumer(self):
        self.fill()
        for offset in ("", "oldest", "0s", "5", True, 1.5, b"first", []):
            self.assertIn("x-stream-offset", str(self.assertRaises(PreconditionFailedError, Reader, self, offset)))
        self.assertEqual(self.stream.stats().consumers, 0)

    def test_a_slow_reader_misses_nothing_across_cache_sweeps_and_segments(self):
        self.restart(cache_bytes=50_000, segment_bytes=1 << 16)
        self.fill()
        slow, fast, bodies = Reader(self, "next", credit=0), Reader(self, "next"), numbered(600, size=500)
        for start in range(0, 600, 50):
            self.fill(*bodies[start : start + 50])
            slow.grant(7)
        slow.grant(600)
        self.pump()
        self.assertEqual((slow.bodies, fast.bodies), (bodies, bodies))

    def test_settling_in_any_way_changes_nothing_and_unsettled_deliveries_hold_no_payload(self):
        self.fill(*numbered(3))
        reader = Reader(self, "first")
        self.assertEqual({each.message.payload for each in reader.deliveries}, {b""})
        for settlement, delivery in zip(["settle", "requeue", "reject"], reader.deliveries, strict=True):
            getattr(self.stream, settlement)([delivery, delivery])
        self.pump()
        self.assertEqual((reader.offsets, reader.subscription.unsettled_count), ([0, 1, 2], 0))
        self.assertEqual((self.kept(), self.stream.stats().waiting), ([0, 1, 2], 3))

    def test_a_reader_that_never_settles_is_throttled_and_others_go_on(self):
        self.restart(unsettled_max=4)
        self.fill(*numbered(9))
        greedy, other = Reader(self, "first"), Reader(self, "first")
        self.assertEqual((greedy.offsets, other.offsets), ([0, 1, 2, 3], [0, 1]))
        self.assertEqual(self.stream.stats().throttled_consumers, 2)
        other.subscription.cancel()
        self.stream.settle(greedy.deliveries + other.deliveries)
        self.pump()
        self.assertEqual(greedy.offsets, list(range(8)))

    def test_a_declined_message_is_passed_over_for_that_reader_alone(self):
        self.fill(*numbered(3))
        self.assertEqual((Reader(self, "first", declines=[b"1"]).offsets, self.kept()), ([0, 2], [0, 1, 2]))

    def test_a_queue_that_shares_its_messages_gets_no_offsets_and_may_dead_letter_to_it(self):
        self.fill()
        queue = self.declare(dead_letter_exchange="", dead_letter_routing_key="s")
        for each in (queue, self.stream):
            self.host.topology.bind("amq.fanout", each, "", {})
        reader = Reader(self, "next")
        self.publish(b"a", exchange="amq.fanout")
        self.assertEqual(CODEC.decode((delivery := self.get()).message).headers, {})
        queue.reject([delivery])
        self.pump()
        self.assertEqual((reader.offsets, reader.bodies), ([0, 1], [b"a", b"a"]))

    def test_a_consumer_timeout_ends_only_a_reader_that_holds_a_message(self):
        self.fill(b"a", consumer_timeout=15_000)
        late, idle = Reader(self, "first"), Reader(self, "next")
        self.advance(10)
        self.assertIsNone(late.timeout_error)
        self.advance(10)
        self.assertEqual(("timed out" in str(late.timeout_error), idle.timeout_error), (True, None))

    def test_deleting_it_cancels_a_reader_in_the_middle_of_a_read(self):
        self.fill(*numbered(3))
        self.restart()
        reader = Reader(self, "first", credit=0)
        reader.grant(9)
        self.assertEqual(self.host.delete_queue("s", self), 3)
        self.pump()
        self.assertEqual((reader.was_cancelled, reader.offsets), (True, []))
        self.restart()
        self.assertEqual(self.host.queues, {})

    def test_refusals(self):
        self.fill(b"a")
        self.assertRaises(NotSupportedError, self.stream.purge)
        self.assertRaises(NotSupportedError, self.stream.browse, None)
        self.assertRaises(PreconditionFailedError, self.declare, "s", queue_type="stream", max_age="1D")
        for name, value in [("message_ttl", 1), ("expires", 1), ("max_length", 1), ("max_priority", 1)]:
            self.assertRaises(PreconditionFailedError, self.declare, "t", queue_type="stream", **{name: value})
        for flags in [{"durable": False}, {"exclusive": True}, {"auto_delete": True}]:
            arguments = {"x-queue-type": "stream"}
            self.assertRaises(PreconditionFailedError, self.host.declare_queue, "t", self, arguments=arguments, **flags)
        self.assertEqual((list(self.host.queues), self.kept()), (["s"], [0]))


class RetentionTests(StreamTestCase):
    def test_with_no_limit_nothing_goes(self):
        self.fill()
        self.host.publish("", "s", message(b"a", ttl_ms=1))
        self.stream.settle(Reader(self, "first").deliveries)
        self.jump(400 * 86_400)
        self.advance(10)
        self.assertEqual(self.kept(), [0])

    def test_old_messages_go_also_after_a_restart_and_offsets_go_on(self):
        self.fill(b"old", max_age="1h")
        self.jump(1800)
        self.fill(b"new", max_age="1h")
        self.restart()
        behind = Reader(self, "first", credit=0)
        self.jump(1800)
        self.advance(10)
        behind.grant(9)
        self.assertEqual((self.kept(), behind.offsets), ([1], [1]))
        self.jump(1800)
        self.advance(10)
        self.restart()
        self.fill(b"next", max_age="1h")
        self.assertEqual(self.kept(), [2])

    def test_a_size_limit_keeps_all_that_fits_however_sizes_vary(self):
        self.restart(segment_bytes=1 << 16)
        self.fill(b"x" * 50_000, *numbered(50), max_length_bytes=10_000)
        self.advance(10)
        self.assertEqual(self.kept(), list(range(1, 51)))
        for body in numbered(100, size=1000):
            self.publish(body, key="s")
        self.advance(10)
        self.assertEqual(self.kept(), list(range(142, 151)))
        self.publish(b"x" * 50_000, key="s")
        self.advance(10)
        self.assertEqual(self.kept(), [151])

    def test_a_policy_overrides_the_argument_until_it_is_deleted(self):
        self.fill(*numbered(3), max_length_bytes=1)
        self.host.put_policies([Policy("p", "^s$", {"max-length-bytes": 10_000}, apply_to="streams")])
        self.advance(10)
        self.assertEqual(self.kept(), [0, 1, 2])
        self.host.delete_policy(PolicyKind.POLICY, "p")
        self.advance(10)
        self.assertEqual(self.kept(), [2])

    def test_a_policy_limits_a_stream_that_had_no_limit(self):
        self.fill(b"a")
        self.host.put_policies([Policy("p", "", {"max-age": "5s"})])
        self.advance(10)
        self.assertEqual(self.kept(), [])

    def test_a_full_disk_names_the_cure_for_a_stream(self):
        self.fill(b"a")
        self.declare()
        self.assertEqual(
            {each.name: each.cure for each in self.broker.disk_usage() if each.name},
            {"s": "limit (with a max-age policy) or delete", "q": "consume or delete"},
        )


class RepairTests(RepairTestCase, StreamTestCase):
    def test_readers_cross_the_gaps_and_no_offset_is_used_twice(self):
        self.fill(b"first", b"damaged", b"third")
        self.stop()
        self.damage(b"damaged")
        self.assertIn("queue 's'", self.repair())
        readers = [Reader(self, offset) for offset in ("first", 1, "last", 3, "next")]
        self.fill(b"new")
        self.assertGreater(floor := self.broker.store.offset_floor, 2**32)
        self.assertEqual([each.offsets for each in readers], [[0, 2, floor], [2, floor], [2, floor], [floor], [floor]])
        self.assertEqual(self.stream.stats().waiting, 3)
