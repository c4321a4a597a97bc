import gc
import os
import socket
import sys
import threading
import time
import urllib.request
from datetime import UTC, datetime, timedelta
from unittest import skipUnless

import pika
import psutil

from qmesh import AmqpMessage, Message, Producer, PullConsumer, VmBroker, amqp_connect
from qmesh.broker import NotFoundError
from qmesh.broker.store import log
from qmesh.client import Verdict
from qmesh.events import Event, EventBus
from qmesh.net import Address, ConnectError
from qmesh.service import OptionError, StartupError, registry
from qmesh.testing import BrokerTestCase, TemporaryBroker, TestCase, instance
from tests.support.platforms import posix_only

HOUR = 3600
YEAR = timedelta(days=365)


def bodies(messages):
    return [message.body for message in messages]


def expiring(seconds, into):
    return {"x-message-ttl": 1000 * seconds, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": into}


class KitCase(BrokerTestCase):
    def open_channel(self, query=""):
        connection = pika.BlockingConnection(pika.URLParameters(self.broker.amqp_url + query))
        self.addCleanup(self.close_quietly, connection)
        return connection.channel()

    def close_quietly(self, connection):
        try:
            connection.close()
        except pika.exceptions.AMQPError:
            self.assertTrue(connection.is_closed)

    def producer(self, **settings):
        return self.enterContext(Producer(self.broker.rocketmq_url, timeout=60, **settings))

    def waiting(self, queue):
        return bodies(self.broker.queue_messages(queue))


class AdvanceTests(KitCase):
    def test_each_link_of_a_chain_happens_at_its_own_time(self):
        channel = self.open_channel()
        channel.queue_declare("first", arguments=expiring(HOUR, "second"))
        channel.queue_declare("second", arguments=expiring(2 * HOUR, "last"))
        channel.queue_declare("last")
        channel.basic_publish("", "first", b"x")
        self.broker.advance(YEAR)
        (message,) = self.broker.queue_messages("last")
        second, first = message.headers["x-death"]
        self.assertEqual(second["time"] - first["time"], timedelta(hours=2))

    def test_exactly_the_length_of_a_chain_is_enough(self):
        channel = self.open_channel()
        channel.queue_declare("first", arguments=expiring(10, "second"))
        channel.queue_declare("second", arguments=expiring(20, "last"))
        channel.queue_declare("last")
        for count in range(1, 100):
            channel.basic_publish("", "first", b"x")
            self.broker.advance(30)
            self.assertEqual(len(self.waiting("last")), count)

    def test_exactly_a_delay_is_enough_and_much_less_is_not(self):
        producer = self.producer()
        for count in range(1, 30):
            producer.send(Message("later", "x", delay=HOUR))
            self.broker.advance(HOUR)
            self.assertEqual(len(self.broker.topic_messages("later")), count)
        producer.send(Message("later", "early", delay=HOUR))
        self.broker.advance(HOUR / 2)
        self.assertEqual(bodies(self.broker.delayed_messages()), [b"early"])

    def test_a_flood_of_unconfirmed_publishes_is_all_seen(self):
        channel = self.open_channel()
        channel.queue_declare("jobs", arguments=expiring(HOUR, "late"))
        channel.queue_declare("late")
        for _ in range(300):
            channel.basic_publish("", "jobs", bytes(50_000))
        self.broker.advance(HOUR)
        self.assertEqual(len(self.waiting("late")), 300)

    def test_a_queue_expires_though_it_was_looked_into(self):
        self.open_channel().queue_declare("idle", arguments={"x-expires": 1000 * HOUR})
        self.broker.advance(HOUR / 2)
        self.assertEqual(self.waiting("idle"), [])
        self.broker.advance(HOUR / 2)
        self.assertRaises(NotFoundError, self.waiting, "idle")

    def test_retention_drops_what_was_read_and_consumers_stay(self):
        producer = self.producer()
        producer.send(Message("orders", "old"))
        with PullConsumer(self.broker.rocketmq_url, group="billing", topics={"orders": "*"}) as consumer:
            self.assertEqual(bodies(consumer.poll(timeout=60)), [b"old"])
            consumer.commit()
            self.broker.advance(71 * HOUR)
            self.assertEqual(bodies(self.broker.topic_messages("orders")), [b"old"])
            self.broker.advance(HOUR)
            self.assertEqual(self.broker.topic_messages("orders"), [])
            self.broker.advance(YEAR)
            producer.send(Message("orders", "new"))
            self.assertEqual(bodies(consumer.poll(timeout=60)), [b"new"])

    def test_heartbeats_do_not_run_out(self):
        channel = self.open_channel("?heartbeat=60")
        self.broker.advance(YEAR)
        self.assertEqual(channel.queue_declare("alive").method.queue, "alive")
        self.assertGreater(self.broker.now, datetime.now(UTC) + YEAR - timedelta(hours=1))

    def test_an_instant_is_taken_by_the_clients_clock(self):
        self.broker.advance(YEAR)
        self.producer().send(Message("later", "x", deliver_at=time.time() + HOUR))
        self.broker.advance(HOUR / 2)
        self.assertEqual(self.broker.topic_messages("later"), [])
        self.broker.advance(HOUR / 2)
        self.assertEqual(bodies(self.broker.topic_messages("later")), [b"x"])

    def test_delays_and_retries_of_the_event_bus_follow(self):
        bus, tries = EventBus(self.broker.rocketmq_url), []

        @bus.handler("like", backoff=HOUR)
        def fail_once(event):
            tries.append(event.actor)
            if len(tries) == 1:
                raise ConnectionError

        with bus, self.assertLogs("qmesh.events"):
            bus.publish(Event("like", 1), delay=24 * HOUR)
            self.broker.advance(24 * HOUR - 600)
            self.assertEqual(tries, [])
            self.broker.advance(600)
            self.broker.wait_until(lambda: tries and self.broker.delayed_messages())
            self.broker.advance(HOUR)
            bus.drain(60)
        self.assertEqual(tries, [1, 1])

    def test_the_clock_waits_for_each_verdict(self):
        self.patch(instance, "ANSWER_SECONDS_MAX", 60)
        verdicts = [Verdict.COMMIT, Verdict.UNKNOWN, Verdict.UNKNOWN]

        def check(_):
            time.sleep(0.05)  # Far longer than it takes to run through every check.
            return verdicts.pop()

        self.producer(check_transaction=check).send_in_transaction(Message("orders", "x"), lambda _: Verdict.UNKNOWN)
        self.broker.advance(YEAR)
        self.assertEqual((verdicts, bodies(self.broker.topic_messages("orders"))), ([], [b"x"]))

    def test_a_silent_producer_does_not_hold_the_clock(self):
        self.patch(instance, "ANSWER_SECONDS_MAX", 0.01)
        released = threading.Event()
        producer = self.producer(check_transaction=lambda _: released.wait() and Verdict.UNKNOWN)
        self.addCleanup(released.set)
        producer.send_in_transaction(Message("orders", "x"), lambda _: Verdict.UNKNOWN)
        self.broker.advance(YEAR)
        self.assertEqual(bodies(self.broker.topic_messages("TRANS_CHECK_MAX_TIME_TOPIC")), [b"x"])

    def test_the_clock_runs_on_afterwards(self):
        channel = self.open_channel()
        channel.queue_declare("jobs", arguments={"x-message-ttl": 20})
        self.broker.advance(HOUR)
        channel.basic_publish("", "jobs", b"x")
        self.assertTrue(self.broker.wait_until(lambda: not self.waiting("jobs")))

    def test_a_broker_that_never_rests_is_reported(self):
        self.patch(instance, "REST_SECONDS_MAX", 0.01)
        name = Address.parse(self.broker.vm_url).host
        loop, is_busy = registry.brokers()[name].core.loop, [True]

        def spin():
            if is_busy:
                loop.execute(spin)

        loop.execute(spin)
        self.addCleanup(is_busy.clear)
        self.assertIn("pause the client", str(self.assertRaises(TimeoutError, self.broker.advance, 1)))

    def test_nonsense_is_refused(self):
        for span in (-1, float("nan"), float("inf"), 101 * YEAR):
            self.assertIn("only forwards", str(self.assertRaises(ValueError, self.broker.advance, span)))
        self.assertIn("seconds or a timedelta", str(self.assertRaises(TypeError, self.broker.advance, "1h")))


class LookingTests(KitCase):
    def test_a_queue_shows_what_waits_in_delivery_order_and_stays_as_it_was(self):
        channel = self.open_channel()
        channel.queue_declare("jobs", arguments={"x-max-priority": 5})
        for body, priority in [(b"low", 1), (b"taken", 5), (b"high", 5)]:
            channel.basic_publish("", "jobs", body, pika.BasicProperties(priority=priority))
        channel.basic_get("jobs")
        self.assertEqual(self.waiting("jobs"), [b"high", b"low"])
        method, _, body = channel.basic_get("jobs")
        self.assertEqual((body, method.redelivered), (b"high", False))

    def test_every_protocol_looks_alike(self):
        self.open_channel().queue_declare("jobs", durable=True)
        versions = ["0-8", "0-9-1", "0-10"]
        for version in versions:
            with amqp_connect(self.broker.vm_url, version=version) as connection:
                connection.publish("", "jobs", AmqpMessage(b"x", headers={"by": version}))
        self.assertEqual([each.headers["by"] for each in self.broker.queue_messages("jobs")], versions)

    def test_a_topic_is_in_order_of_arrival_and_delays_in_order_of_release(self):
        producer = self.producer()
        for number in range(9):
            producer.send(Message("orders", str(number)))
            producer.send(Message("orders", str(number), delay=(10 - number) * HOUR))
        numbers = [b"%d" % number for number in range(9)]
        self.assertEqual(bodies(self.broker.topic_messages("orders")), numbers)
        self.assertEqual(bodies(self.broker.delayed_messages()), numbers[::-1])

    def test_a_wrong_name_is_answered_with_the_right_ones(self):
        self.open_channel().queue_declare("jobs")
        error = self.assertRaises(NotFoundError, self.waiting, "job")
        self.assertEqual(str(error), "there is no queue 'job': the queues are 'jobs'")
        error = self.assertRaises(TimeoutError, self.broker.wait_until, lambda: self.waiting("job"), timeout=0)
        self.assertIn("the queues are 'jobs'", str(error))


class FaultTests(KitCase):
    def test_a_restart_keeps_ports_data_and_clock(self):
        channel, url = self.open_channel(), self.broker.amqp_url
        channel.queue_declare("jobs", durable=True, arguments={"x-message-ttl": 1000 * HOUR})
        channel.queue_declare("transient")
        channel.basic_publish("", "jobs", b"x")
        self.broker.advance(HOUR / 2)
        self.broker.restart()
        self.assertRaises(pika.exceptions.ConnectionClosedByBroker, channel.queue_declare, "other")
        self.assertEqual((self.broker.amqp_url, self.waiting("jobs")), (url, [b"x"]))
        self.assertRaises(NotFoundError, self.waiting, "transient")
        self.broker.advance(HOUR / 2)
        self.assertEqual(self.open_channel().basic_get("jobs"), (None, None, None))

    def test_http_is_served_on_the_same_port_after_a_restart(self):
        url = self.broker.http_url
        self.broker.restart()
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url.rstrip('/')}/healthz") as answer:
            self.assertEqual(answer.status, 200)

    def test_a_stopped_broker_refuses_connections_and_says_how_to_start_it(self):
        self.broker.stop()
        address = Address.parse(self.broker.nameserver_address)
        self.assertRaises(ConnectionRefusedError, socket.create_connection, (address.host, address.port))
        self.assertIn("call start()", str(self.assertRaises(StartupError, self.broker.advance, 1)))
        self.broker.start()
        socket.create_connection((address.host, address.port)).close()

    def test_a_power_cut_loses_only_what_was_not_synced(self):
        for count in range(1, 10):
            channel = self.open_channel()
            channel.queue_declare("jobs", durable=True)
            channel.basic_publish("", "jobs", b"synced")
            self.broker.stall_disk()
            channel.basic_publish("", "jobs", b"lost")
            self.broker.cut_power()
            self.assertRaises(pika.exceptions.StreamLostError, channel.queue_declare, "other")
            self.assertEqual(self.waiting("jobs"), [b"synced"] * count)

    def test_a_power_cut_keeps_an_acknowledgement_unless_the_disk_was_stalled_before_it(self):
        self.patch(log, "LINGER_SECONDS", HOUR)
        channel = self.open_channel()
        channel.queue_declare("jobs", durable=True)
        for body in (b"a", b"b", b"c"):
            channel.basic_publish("", "jobs", body)
        channel.basic_ack(channel.basic_get("jobs")[0].delivery_tag)
        self.broker.cut_power()
        self.assertEqual(self.waiting("jobs"), [b"b", b"c"])

        channel = self.open_channel()
        channel.basic_ack(channel.basic_get("jobs")[0].delivery_tag)
        last = channel.basic_get("jobs")[0]
        self.broker.stall_disk()
        channel.basic_ack(last.delivery_tag)
        self.broker.cut_power()
        self.assertEqual(self.waiting("jobs"), [b"c"])

    @skipUnless(sys.platform == "linux", "ports are reserved only on Linux")
    def test_nobody_else_is_given_its_ports_during_an_outage(self):
        port = Address.parse(self.broker.nameserver_address).port
        self.broker.stop()
        with socket.socket() as other:
            self.assertRaises(OSError, other.bind, ("127.0.0.1", port))
        self.broker.start()

    def test_a_stalled_disk_confirms_nothing_until_it_resumes(self):
        producer = self.producer()
        producer.send(Message("orders", "first"))
        self.broker.stall_disk()
        sent = producer.send_async(Message("orders", "second"))
        self.assertRaises(TimeoutError, sent.result, 0.1)
        self.assertIn("resume_disk()", str(self.assertRaises(RuntimeError, self.broker.topic_messages, "orders")))
        self.broker.resume_disk()
        sent.result(60)

    def test_a_restart_ends_a_stall_and_leaves_a_full_disk_full(self):
        channel = self.open_channel()
        channel.queue_declare("jobs", durable=True)
        self.broker.stall_disk()
        channel.basic_publish("", "jobs", b"kept")
        self.broker.advance(HOUR)
        self.broker.restart()
        self.broker.fill_disk()
        self.broker.restart()
        self.open_channel().basic_publish("", "jobs", b"held")
        self.assertEqual(self.waiting("jobs"), [b"kept"])
        self.broker.free_disk()
        self.assertEqual(self.waiting("jobs"), [b"kept", b"held"])

    def test_dropped_connections_give_their_messages_back(self):
        channel = self.open_channel()
        channel.queue_declare("jobs")
        channel.basic_publish("", "jobs", b"x")
        channel.basic_get("jobs")
        self.broker.drop_connections()
        self.assertEqual(self.waiting("jobs"), [b"x"])
        self.assertRaises(pika.exceptions.StreamLostError, channel.queue_declare, "other")

    def test_a_full_disk_stops_publishers_and_not_consumers(self):
        channel, producer = self.open_channel(), self.producer()
        producer.send(Message("orders", "before"))
        channel.queue_declare("jobs")
        channel.basic_publish("", "jobs", b"x")
        self.broker.fill_disk()
        refused = producer.send_async(Message("orders", "after"))  # The producer tries again until its timeout.
        self.assertRaises(TimeoutError, refused.result, 0.1)
        reasons = []
        channel.connection.add_on_connection_blocked_callback(lambda _, frame: reasons.append(frame.method.reason))
        channel.basic_publish("", "jobs", b"y")
        self.broker.wait_until(lambda: channel.connection.process_data_events() or reasons)
        self.assertIn("nearly full", reasons[0])
        self.assertEqual(self.open_channel().basic_get("jobs", auto_ack=True)[2], b"x")
        self.broker.free_disk()
        self.assertEqual(self.waiting("jobs"), [b"y"])
        refused.result(60)

    def test_a_year_passes_on_a_disk_with_no_room_to_release_delays(self):
        producer = self.producer()
        for _ in range(40):
            producer.send(Message("later", os.urandom(100_000), delay=HOUR))
            self.broker.advance(1)
        producer.send(Message("later", "last", delay=2 * HOUR))
        self.broker.fill_disk()
        self.broker.advance(YEAR)
        self.assertTrue(self.broker.delayed_messages())
        self.broker.free_disk()
        self.broker.advance(1)
        self.assertEqual(len(self.broker.topic_messages("later")), 41)


class LifeTests(TestCase):
    def setUp(self):
        self.folder = self.make_folder()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder)

    def test_vm_clients_follow_it_through_restarts_and_never_start_another(self):
        with TemporaryBroker() as broker, Producer(broker.vm_url, timeout=60) as producer, VmBroker(broker.vm_url):
            for fault in (broker.restart, broker.cut_power, broker.drop_connections):
                fault()
                producer.send(Message("orders", fault.__name__))
            self.assertEqual(len(broker.topic_messages("orders")), 3)
        self.assertIn("a test's broker", str(self.assertRaises(ConnectError, Producer(broker.vm_url).start)))
        self.assertEqual(list(self.folder.iterdir()), [])

    @posix_only
    def test_many_uses_leave_no_thread_or_descriptor(self):
        def use():
            with TemporaryBroker() as broker:
                address = Address.parse(broker.nameserver_address)
                client = socket.create_connection((address.host, address.port))
                broker.advance(HOUR)
                broker.restart()
                broker.stop()
            client.close()

        use()
        gc.collect()
        threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
        for _ in range(20):
            use()
        self.assertLessEqual(set(threading.enumerate()), threads)
        self.assertLessEqual(psutil.Process().num_fds(), descriptors)

    def test_listeners_of_ones_own_keep_their_ports_and_their_terms(self):
        with TemporaryBroker(amqp=[0, "127.0.0.1:0"], exclude="0-10@0") as broker:
            url = broker.amqp_url
            broker.restart()
            self.assertEqual(broker.amqp_url, url)
            with amqp_connect(url) as connection:
                self.assertEqual(connection.version, "0-9-1")

    def test_settings_that_it_cannot_take_are_explained(self):
        for settings, words in [({"data": "here"}, "simulated disk"), ({"workers": 2}, "one event loop")]:
            self.assertIn(words, str(self.assertRaises(OptionError, TemporaryBroker, **settings)))

    def test_a_missing_url_is_explained(self):
        broker = TemporaryBroker(amqp="off")
        self.assertIn("not running", str(self.assertRaises(StartupError, lambda: broker.amqp_url)))
        with broker:
            self.assertIn("amqp='off'", str(self.assertRaises(StartupError, lambda: broker.amqp_url)))
