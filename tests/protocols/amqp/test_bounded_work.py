"""No client holds the loop or the memory of the others, in each wire format."""

import gc
import weakref

from qmesh.broker import BrokerSettings, NeutralMessage
from qmesh.broker.routing import publisher
from qmesh.net.fairness import SLICE_SECONDS
from qmesh.protocols.amqp010.wire import methods as m010
from qmesh.protocols.amqp09.wire import methods as m09
from qmesh.protocols.amqp10.wire import performatives as p
from tests.protocols.amqp.clients import ClientTestCase, Publish
from tests.support.logs import capture_log

KIB, MIB = 2**10, 2**20
READ_BYTES = 128 * KIB


class BoundedWorkCases:
    """A subclass gives what a client sends to `declare` a queue, to `browse`, and to be `answered` for its messages."""

    settings = BrokerSettings(memory_budget_bytes=4 * MIB)

    def setUp(self):
        super().setUp()
        self.budget = self.broker.alarm.memory

    def subscribers(self, count):
        names = [f"q{number}" for number in range(count)]
        for name in names:
            self.host.topology.bind("amq.fanout", self.host.declare_queue(name, None), "", {})
        return names

    def publisher(self):
        client = self.connect()
        return client.send(*client.prepare_to_publish(), *self.answered)

    def stalled_consumer(self, queue="q", steps=None):
        client = self.connect()
        client.link.stall()
        return client.send(*steps or client.consume(queue))

    def read_at_once(self, client, steps):
        """Give the broker one read, and run none of the tasks that follow."""
        client.link.received(client.frames(*steps))

    def test_a_burst_to_a_wide_fan_out_is_routed_over_many_turns_and_in_order(self):
        self.patch(publisher, "_WORK_MAX", 100)
        self.subscribers(10)
        client, bodies = self.publisher(), [b"%d" % number for number in range(50)]
        self.read_at_once(client, [*(Publish("amq.fanout", "", body) for body in bodies), Publish("", "q0", b"last")])
        self.assertLess(self.broker.traffic.enqueued, 100)
        self.loop.advance(0)
        consumer = self.connect()
        self.assertEqual(consumer.send(*consumer.consume("q0")).bodies, [*bodies, b"last"])
        self.assertEqual((client.refusals, self.depth("q9"), self.answered_count(client)), ([], 50, 51))

    def test_the_rest_of_a_fan_out_waits_for_a_disk_that_is_behind(self):
        self.patch(publisher, "_WORK_MAX", 1)
        self.patch(self.broker.store._log, "_unsynced_bytes_max", 2000)
        self.tick_with_each("publish_many")
        self.subscribers(10)
        client = self.publisher()
        self.syncs.hold()
        client.link.write_inbound(client.frames(*[Publish("amq.fanout", "")] * 100))
        self.assertLess(self.depth("q0"), 20)
        self.syncs.release()
        self.assertEqual((self.depth("q0"), self.answered_count(client)), (100, 100))

    def tick_with_each(self, name):
        """Make each call of a virtual host's method use up a slice of the loop's time."""
        method = getattr(self.host, name)

        def slow(*arguments, **options):
            self.loop.clock.rightNow += 1.1 * SLICE_SECONDS
            return method(*arguments, **options)

        self.patch(self.host, name, slow)

    def test_pipelined_declarations_take_turns_with_other_clients(self):
        flood, bystander = self.connect(), self.publisher()
        self.tick_with_each("declare_queue")
        self.read_at_once(flood, map(self.declare, range(50)))
        self.read_at_once(bystander, [Publish()])
        counts = []
        self.broker.when_synced(lambda: counts.append(len(self.host.queues)))
        self.loop.advance(0)
        self.assertLess(counts[0], 10)
        self.assertEqual((len(self.host.queues), self.depth()), (51, 1))

    def test_senders_of_large_messages_take_turns(self):
        log, senders = capture_log(self), [self.publisher() for _ in range(12)]
        for client in senders:
            data = client.frames(Publish(body=bytes(MIB)))
            *reads, client.last_read = [data[at : at + READ_BYTES] for at in range(0, len(data), READ_BYTES)]
            client.link.write_inbound(*reads)
        self.assertTrue(3 * MIB < self.budget.used_bytes < 6.5 * MIB, self.budget.used_bytes)
        self.assertEqual(self.answered_count(self.publisher().send(Publish())), 1)
        self.loop.advance(2)
        self.assertIn("unfinished messages: raise memory_budget_bytes", self.broker.alarm.reason)
        self.assertEqual(sum("Large messages wait" in line for line in log), 1)
        for client in senders:
            client.link.write_inbound(client.last_read)
        self.loop.advance(1)
        self.assertEqual(list(map(self.answered_count, senders)), [1] * 12)
        self.assertEqual((self.budget.used_bytes, self.broker.alarm.reason), (0, None))

    def test_consumers_of_one_large_message_share_it(self):
        consumers = [self.stalled_consumer(name) for name in self.subscribers(10)]
        self.publisher().send(Publish("amq.fanout", "", b"x" * MIB))
        self.assertTrue(all(each.link.buffered_bytes > MIB for each in consumers))
        self.assertLess(self.budget.used_bytes, 2.5 * MIB)
        self.assert_each_gets_one(consumers)

    def test_they_share_it_even_if_each_queue_reads_it_from_disk(self):
        names = self.subscribers(100)[:10]  # So wide a fan-out is left on disk for queues that have no consumer.
        self.publisher().send(Publish("amq.fanout", "", b"x" * MIB))
        consumers = list(map(self.stalled_consumer, names))
        self.assertTrue(all(each.link.buffered_bytes > MIB for each in consumers))
        self.assert_each_gets_one(consumers)

    def test_large_deliveries_wait_for_memory_and_small_ones_pass(self):
        consumers, client = [self.stalled_consumer(name) for name in self.subscribers(10)], self.publisher()
        client.send(*(Publish("", f"q{number}", b"x" * MIB) for number in range(10)))
        self.assertLessEqual(self.budget.used_bytes, 4 * MIB)
        self.assertEqual(client.send(Publish(), *client.consume()).bodies, [b"m"])
        self.assert_each_gets_one(consumers)

    def test_conversions_of_a_large_message_wait_for_memory(self):
        consumers = [self.stalled_consumer(name) for name in self.subscribers(10)]
        other_format = next(codec for codec in self.codecs.values() if codec.__module__.split(".")[2] != self.package)
        self.host.publish("amq.fanout", "", other_format.encode(NeutralMessage(body=b"x" * MIB)))
        self.loop.advance(0)
        self.assertLessEqual(self.budget.used_bytes, 4 * MIB)
        self.assert_each_gets_one(consumers)

    def assert_each_gets_one(self, consumers):
        for consumer in consumers:
            consumer.link.unstall()
        self.loop.advance(0)
        self.assertEqual({each.link.read_outbound_bytes().count(b"x" * KIB) // 1000 for each in consumers}, {1})
        self.assertEqual(self.budget.used_bytes, 0)

    def test_a_closed_connection_is_freed_without_the_garbage_collector(self):
        gc.disable()
        self.addCleanup(gc.enable)
        client = self.publisher()
        client.send(*client.consume(), Publish())
        handler = weakref.ref(client.link.pipeline.get("Connection"))
        client.link.finish()
        self.assertIsNone(handler())


class BrowserCases:
    def test_browsers_of_a_large_message_wait_for_memory(self):
        self.publisher().send(Publish(body=b"x" * MIB))
        browsers = [self.stalled_consumer(steps=self.kind.consume(**self.browse)) for _ in range(10)]
        self.assertLessEqual(self.budget.used_bytes, 4 * MIB)
        self.assert_each_gets_one(browsers)

    def test_a_browser_that_leaves_waits_for_memory_no_longer(self):
        self.publisher().send(Publish(body=b"x" * MIB))
        browsers = [self.stalled_consumer(steps=self.kind.consume(**self.browse)) for _ in range(10)]
        self.assertFalse(self.budget.has_room_for(MIB))
        for browser in reversed(browsers):
            browser.link.abort()
        self.loop.advance(0)
        self.assertTrue(self.budget.has_room_for(MIB))


class Amqp091Tests(BoundedWorkCases, ClientTestCase):
    version, package, answered = "0-9-1", "amqp09", (m09.ConfirmSelect(),)

    def declare(self, number):
        return m09.QueueDeclare(0, f"new{number}", nowait=True)

    def answered_count(self, client):
        return max(each.delivery_tag for each in client.heard if isinstance(each, m09.BasicAck))


class Amqp010Tests(BoundedWorkCases, BrowserCases, ClientTestCase):
    version, package, answered = "0-10", "amqp010", ()
    browse = {"acquire_mode": m010.NOT_ACQUIRED}  # noqa: RUF012

    def declare(self, number):
        return m010.QueueDeclare(f"new{number}")

    def answered_count(self, client):
        return client.heard and client.peer.complete_below


class Amqp10Tests(BoundedWorkCases, BrowserCases, ClientTestCase):
    version, package, answered = "1.0", "amqp10", ()
    browse = {"distribution_mode": "copy"}  # noqa: RUF012

    def declare(self, number):
        return p.Attach(f"new{number}", number, p.RECEIVER, source=p.Source(dynamic=True))

    def answered_count(self, client):
        return sum(each.last - each.first + 1 for each in client.heard if isinstance(each, p.Disposition))
