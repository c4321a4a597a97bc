"""The system suite, which runs on each test profile."""

import itertools

from qmesh.client import BrokerError, UnreachableError, UnroutableError
from qmesh.testing import TestCase
from tests.client.amqp.contract import AmqpContract
from tests.support.processes import LOOPBACK, PATIENCE
from tests.system.profile_case import PROFILES, VARIABLE, chosen_profiles, for_each_profile, load_profile


class SystemSuite(AmqpContract):
    def test_virtual_hosts_are_apart(self):
        _, name = self.with_queue()
        base = self.url.removesuffix("/%2F")
        self.assert_refused(404, self.connect(f"{base}/other").message_count, name)
        self.assertIn("absent", str(self.assertRaises(BrokerError, self.connect, f"{base}/absent")))

    def test_a_rejected_message_becomes_a_dead_letter(self):
        connection, dead = self.with_queue()
        arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
        name = connection.declare_queue(self.name(), arguments=arguments)
        connection.publish("", name, "bad")
        connection.get(name).reject()
        (letter,) = self.take(connection.consume(dead), 1)
        self.assertEqual((letter.body, letter.message.headers["x-first-death-reason"]), (b"bad", "rejected"))

    def test_a_full_queue_refuses(self):
        connection, name = self.with_queue("fits", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
        self.assertNotIsInstance(self.assertRaises(BrokerError, connection.publish, "", name, "more"), UnroutableError)
        self.assertEqual(self.drain(connection, name), [b"fits"])

    def test_a_consumer_hears_that_its_queue_was_deleted(self):
        connection, name = self.with_queue()
        consumer = connection.consume(name)
        self.connect().delete_queue(name)
        self.assertIn(name, str(self.assertRaises(BrokerError, consumer.receive, PATIENCE)))
        self.assertIn(name, str(connection.errors.get(timeout=PATIENCE)))

    def test_failing_over_to_a_broker_that_knows_nothing(self):
        first, second = self.start_another_broker(), self.broker_on_a_port
        connection = self.connect(self.url_of(first, second))
        connection.declare_exchange(exchange := self.name(), "fanout")
        work, private, deleted = (connection.declare_queue(name) for name in (self.name(), "", self.name()))
        for name in (work, private, deleted):
            connection.bind(name, exchange)
        connection.delete_queue(deleted)
        workers, listeners = connection.consume(work), connection.consume(private)
        connection.publish(exchange, "", "old")
        old, _ = *self.take(workers, 1), *self.take(listeners, 1)

        bodies = [b"%d" % number for number in range(5)]
        confirms = first.die_during(lambda: [connection.publish_async(exchange, "", body) for body in bodies])

        self.assertEqual([confirm.result() for confirm in confirms], [None] * 5)
        self.assertIsInstance(connection.errors.get(timeout=PATIENCE), UnreachableError)
        self.assertEqual(
            (connection.version, connection.address), (self.version, f"tcp://{LOOPBACK}:{second.amqp_port}")
        )
        for consumer in (workers, listeners):
            self.assertEqual([delivery.body for delivery in self.take(consumer, 5)], bodies)
        self.assert_refused(404, connection.message_count, deleted)
        self.assertFalse(old.ack())  # Its tag is also that of the first new delivery.
        connection.shutdown()
        self.wait_for_count(self.connect(self.url_of(second)), work, 5)

    def test_a_killed_broker_comes_back(self):
        broker = self.broker_on_a_port
        connection = self.connect(self.url_of(broker))
        name = connection.declare_queue(self.name())
        consumer = connection.consume(name, prefetch=1)
        for body in ("unsettled", "waiting"):
            connection.publish("", name, body)
        self.take(consumer, 1)

        confirm = broker.die_during(lambda: connection.publish_async("", name, "unconfirmed"))
        broker.start()

        confirm.result()
        kept = [] if self.profile["broker"]["data"] == "memory" else [b"unsettled", b"waiting"]
        for body in [*kept, b"unconfirmed"]:
            (delivery,) = self.take(consumer, 1)
            self.assertEqual((delivery.body, delivery.ack()), (body, True))


globals().update(for_each_profile(SystemSuite))


class ProfileTests(TestCase):
    def test_there_is_one_for_each_place_and_version(self):
        found = [(each["run"], each["broker"]["data"], each["version"]) for each in map(load_profile, PROFILES)]
        places = [("vm", "memory"), ("external", "memory"), ("external", "data")]
        versions = ["0-8", "0-9", "0-9-1", "0-10"]
        self.assertCountEqual(found, [(*place, version) for place, version in itertools.product(places, versions)])

    def test_an_external_one_leaves_the_client_to_negotiate(self):
        for profile in map(load_profile, PROFILES):
            self.assertEqual("version" in profile["client"], profile["run"] == "vm")

    def test_the_variable_chooses(self):
        self.assertEqual(chosen_profiles({}), ["vm-0-10"])
        self.assertEqual(chosen_profiles({VARIABLE: "disk-0-8"}), ["disk-0-8"])
        self.assertEqual(chosen_profiles({VARIABLE: "all"}), PROFILES)
        self.assertRaises(ValueError, chosen_profiles, {VARIABLE: "disk"})
