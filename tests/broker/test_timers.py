import random

from qmesh.broker import BrokerSettings, PublishAddress
from qmesh.broker.runtime import timers
from qmesh.broker.runtime.timers import DELETIONS
from qmesh.broker.virtual_host import UNROUTABLE_QUEUE
from tests.broker.harness import Consumer, CoreTestCase, message, numbered


class TimerTests(CoreTestCase):
    settings = BrokerSettings(segment_bytes=1 << 20)

    def setUp(self):
        super().setUp()
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        self.host.topology.bind("later", self.declare(), "", {})

    def delay(self, body, delay_ms):
        self.host.publish("later", "", message(body, headers={"x-delay": delay_ms}))

    def test_a_deleted_virtual_host_leaves_nothing_to_the_next_of_its_name(self):
        for body in (b"the last tenant's", b"ours"):
            if "shop" in self.broker.virtual_hosts:
                self.broker.delete_virtual_host("shop")
            self.host = self.broker.add_virtual_host("shop")
            self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
            self.host.topology.bind("later", self.declare(), "", {})
            self.delay(body, 5000)
        self.restart()
        self.advance(6)
        self.host = self.broker.virtual_host("shop")
        self.assertEqual(self.drain(), [b"ours"])
        self.broker.delete_virtual_host("shop")
        self.assertEqual(self.broker.store.table(DELETIONS), {})

    def delay_each(self, **bodies_and_mandatory):
        publishes = [
            (PublishAddress("later", "", mandatory), message(body.encode(), headers={"x-delay": 5000}, ttl_ms=1))
            for body, mandatory in bodies_and_mandatory.items()
        ]
        self.host.publish_many(publishes, self.fail)

    def test_a_deleted_exchange_leaves_nothing_to_the_next_of_its_name(self):
        self.delay_each(wanted=True, optional=False)
        self.host.topology.delete_exchange("later")
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        self.host.topology.bind("later", self.declare(), "", {})
        self.delay(b"new", 5000)
        self.restart()
        self.advance(6)
        self.assertEqual((self.drain(), self.drain(UNROUTABLE_QUEUE)), ([b"new"], [b"wanted"]))

    def test_a_mandatory_message_that_nothing_takes_is_kept(self):
        self.delay_each(wanted=True, optional=False)
        self.host.delete_queue("q", self)
        self.declare()
        self.advance(6)
        self.crash()
        self.advance(1)
        (letter,) = self.drain_messages(UNROUTABLE_QUEUE)
        (death,) = letter.headers["x-death"]
        self.assertEqual((letter.body, death["reason"], death["exchange"]), (b"wanted", "unroutable", "later"))
        self.assertEqual((self.drain(), self.broker.timers.stream.live_count), ([], 0))

    def test_a_full_queue_takes_a_message_that_was_accepted_earlier(self):
        for name in ("reject-publish", "reject-publish-dlx"):
            queue = self.declare(name, max_length=1, overflow=name, dead_letter_exchange="amq.fanout")
            self.host.topology.bind("later", queue, "", {})
        self.delay(b"first", 5000)
        self.delay(b"second", 5000)
        self.advance(6)
        for name in ("reject-publish", "reject-publish-dlx"):
            self.assertEqual(self.drain(name), [b"first", b"second"])

    def test_short_delays_keep_their_order_among_far_off_ones(self):
        for number in range(100_000):
            self.broker.timers.add(self.broker.scheduler.now_ms() + 10**9 + number, [], message(b""))
            if number % 5000 == 0:
                self.pump()
        consumer = self.consume()
        for seconds in (3, 1, 2):
            self.delay(b"%d" % seconds, seconds * 1000)
        for count in range(3):
            self.advance(0.999 if count == 0 else 0.9978)
            self.assertEqual(consumer.bodies, numbered(count, start=1))
            self.advance(0.002)
            self.assertEqual(consumer.bodies, numbered(count + 1, start=1))

    def check_each_appears_once_and_none_early(self, interrupt):
        self.patch(timers, "_IN_MEMORY_MAX", 2000)
        self.patch(timers, "_LOAD_COUNT", 300)
        numbers = list(range(10_000))
        random.Random(1).shuffle(numbers)
        for count, number in enumerate(numbers):
            self.delay(b"%d" % number, 1000 + number // 10 * 10)
            if count % 500 == 0:
                self.pump()
        self.advance(5)
        self.assertEqual(self.host.queues["q"].message_count(), 4000)
        self.wall_offset += 1
        self.broker.scheduler.run_due()
        interrupt()
        self.start()
        self.assertEqual(self.host.queues["q"].message_count(), 5000)
        self.advance(6)
        arrived = [int(body) for body in self.consume().bodies]
        self.assertEqual(arrived, sorted(numbers, key=lambda number: number // 10))

    def test_a_stop_while_releasing(self):
        self.check_each_appears_once_and_none_early(self.stop)

    def test_a_kill_while_releasing(self):
        self.check_each_appears_once_and_none_early(self.kill)

    def test_a_delay_of_years(self):
        year = 365 * 86_400
        self.delay(b"a", 3 * year * 1000)
        self.restart()
        self.jump(3 * year - 2)
        self.assertEqual(self.drain(), [])
        self.advance(1.1)
        (released,) = self.drain_messages()
        self.assertEqual(released.headers, {"x-delay": -3 * year * 1000})

    def test_a_step_back_neither_repeats_nor_hastens(self):
        consumer = Consumer(self.host.queues["q"])
        self.delay(b"before", 1000)
        self.delay(b"across", 5000)
        self.advance(2)
        self.jump(-3600)
        self.delay(b"after", 1000)
        self.advance(10)
        self.assertEqual(consumer.bodies, [b"before", b"after"])
        self.jump(3600)
        self.assertEqual(consumer.bodies, [b"before", b"after", b"across"])

    def test_repeating_tasks_go_on_after_a_step_back(self):
        ticks = []
        self.broker.scheduler.call_every(1000, lambda: ticks.append(1))
        self.jump(-3600)
        self.advance(5)
        self.assertEqual(len(ticks), 6)
