import queue
from datetime import UTC, datetime, timedelta

from qmesh import Message, PullConsumer, PushConsumer
from qmesh.client import Verdict
from qmesh.events import Event, EventBus
from tests.support.pop_client import PopClient
from tests.testing.test_broker import HOUR, YEAR, KitCase, bodies, expiring


class QueueTests(KitCase):
    def test_messages_go_and_definitions_and_connections_stay(self):
        channel = self.open_channel()
        channel.exchange_declare("all", "fanout")
        kinds = {"plain": {}, "ranked": {"x-max-priority": 3}, "stream": {"x-queue-type": "stream"}}
        for name, arguments in kinds.items():
            channel.queue_declare(name, durable=True, arguments=arguments)
            channel.queue_bind(name, "all")
        channel.basic_publish("all", "", b"old")
        self.broker.reset()
        channel.basic_publish("all", "", b"new")
        self.assertEqual([self.waiting(name) for name in kinds], [[b"new"]] * 3)

    def test_an_unacknowledged_message_never_comes_back(self):
        endings = {
            "ack": lambda channel: channel.basic_ack(1),
            "requeue": lambda channel: channel.basic_nack(1),
            "reject": lambda channel: channel.basic_nack(1, requeue=False),
            "close": lambda channel: channel.close(),
        }
        for name, end in endings.items():
            channel = self.open_channel()
            channel.queue_declare("dead")
            channel.queue_declare("jobs", arguments=expiring(HOUR, "dead"))
            channel.basic_publish("", "jobs", b"old")
            self.assertEqual(channel.basic_get("jobs")[2], b"old")
            self.broker.reset()
            end(channel)
            self.assertEqual(self.waiting("jobs") + self.waiting("dead"), [], name)
            channel.connection.channel()  # The late answer was no error.

    def test_a_consumer_goes_on_after_its_prefetched_message(self):
        channel = self.open_channel()
        channel.queue_declare("jobs")
        channel.basic_qos(prefetch_count=1)
        for body in (b"prefetched", b"waiting"):
            channel.basic_publish("", "jobs", body)
        deliveries = channel.consume("jobs", inactivity_timeout=60)
        method, _, _ = next(deliveries)
        self.broker.reset()
        channel.basic_publish("", "jobs", b"new")
        channel.basic_ack(method.delivery_tag)
        self.assertEqual(next(deliveries)[2], b"new")

    def test_a_power_cut_brings_nothing_back(self):
        channel = self.open_channel()
        channel.queue_declare("jobs", durable=True)
        channel.basic_publish("", "jobs", b"old")
        self.broker.reset()
        self.broker.cut_power()
        self.assertEqual(self.waiting("jobs"), [])


class TopicTests(KitCase):
    def test_timers_and_open_transactions_go(self):
        producer = self.producer(check_transaction=lambda message: Verdict.COMMIT)
        producer.send(Message("orders", "delayed", delay=HOUR))
        producer.send_in_transaction(Message("orders", "open"), lambda message: Verdict.UNKNOWN)
        self.broker.reset()
        self.assertEqual(self.broker.delayed_messages(), [])
        producer.send(Message("orders", "new", delay=2 * HOUR))
        self.broker.advance(3 * HOUR)
        self.assertEqual(bodies(self.broker.topic_messages("orders")), [b"new"])

    def test_a_running_consumer_gets_each_new_message_once(self):
        producer, got = self.producer(), queue.Queue()
        producer.send(Message("orders", "0"))
        self.enterContext(PushConsumer(self.broker.rocketmq_url, group="g", topics={"orders": "*"}, handler=got.put))
        for number in range(10):
            self.assertEqual(got.get(timeout=60).body, b"%d" % number)
            self.broker.advance(HOUR)
            self.broker.reset()
            producer.send(Message("orders", str(number + 1)))

    def test_popped_messages_go_with_their_handles(self):
        address = self.broker.addresses("rocketmq")[0]
        client = self.enterContext(PopClient(f"{address.host}:{address.port}"))
        client.send([b"held", b"due", b"waiting"])
        held = client.pop(1000 * HOUR, count_max=1)
        client.pop(1000, count_max=1)
        self.broker.advance(1)
        self.broker.reset()
        self.assertEqual((client.ack(held), client.has_finished()), (False, True))
        client.send([b"new"])
        for attempt in range(2):
            found = [(each.record.body, each.record.reconsume_times) for each in client.pop(1000 * HOUR)]
            self.assertEqual(found, [(b"new", attempt)])
            self.broker.advance(HOUR / 2)
            self.assertEqual(client.pop(1000), [])
            self.broker.advance(HOUR / 2)
            client = self.enterContext(PopClient(f"{address.host}:{address.port}"))

    def test_a_new_group_starts_as_on_a_new_topic(self):
        producer = self.producer()
        for _ in range(8):
            producer.send(Message("orders", "old"))
        self.broker.reset()
        producer.send(Message("orders", "new"))
        with PullConsumer(self.broker.rocketmq_url, group="g", topics={"orders": "*"}) as consumer:
            self.assertEqual(bodies(consumer.poll(timeout=60)), [b"new"])

    def test_a_bus_lives_through_it(self):
        bus, seen = EventBus(self.broker.rocketmq_url), []

        @bus.handler("like")
        def note(event):
            seen.append(event.actor)

        self.enterContext(bus)
        for name in "abc":
            bus.publish(Event("like", actor=name))
            bus.drain()
            bus.publish(Event("like", actor="late"), delay=HOUR)
            self.broker.reset()
        self.assertEqual(seen, ["a", "b", "c"])


class ClockTests(KitCase):
    def test_the_clock_goes_back_and_timeouts_keep_their_length(self):
        channel = self.open_channel()
        self.broker.advance(YEAR)
        channel.queue_declare("brief", arguments={"x-expires": 1000 * HOUR})
        channel.queue_declare("dead")
        channel.queue_declare("jobs", arguments=expiring(60, "dead"))
        channel.basic_publish("", "jobs", b"old")
        self.broker.advance(30)
        self.broker.reset()
        self.assertLess(abs(self.broker.now - datetime.now(UTC)), timedelta(minutes=1))
        channel.basic_publish("", "jobs", b"new")
        self.broker.advance(60)
        self.assertEqual((self.waiting("dead"), self.waiting("brief")), ([b"new"], []))
        self.broker.advance(HOUR)
        self.assertRaisesRegex(Exception, "no queue 'brief'", self.waiting, "brief")


class FaultTests(KitCase):
    def test_every_fault_ends(self):
        self.open_channel().queue_declare("jobs", durable=True)
        for faults in (["stop"], ["fill_disk"], ["stall_disk"], ["fill_disk", "stall_disk"], ["fill_disk", "stop"]):
            for fault in faults:
                getattr(self.broker, fault)()
            self.broker.reset()
            channel = self.open_channel()
            channel.confirm_delivery()
            channel.basic_publish("", "jobs", b"new")
            self.assertEqual(self.waiting("jobs"), [b"new"], faults)

    def test_what_a_full_disk_held_back_goes_too(self):
        channel = self.open_channel()
        channel.queue_declare("jobs")
        self.broker.fill_disk()
        channel.basic_publish("", "jobs", b"blocked")
        self.broker.reset()
        self.assertEqual(self.waiting("jobs"), [])
