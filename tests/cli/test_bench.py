import itertools
from concurrent.futures import Future
from unittest import mock

from qmesh.cli import load
from qmesh.cli.exits import Failure
from tests.cli.harness import CliTestCase


class BenchTests(CliTestCase):
    def assert_nothing_is_left(self):
        self.assertEqual([self.json(f"{kind} list") for kind in ("queue", "topic", "group")], [[], [], []])

    def test_both_protocols_carry_every_message_and_leave_nothing(self):
        broker = self.start()
        for url in (broker.amqp_url, broker.rocketmq_url):
            result = self.json("bench --count 300 --size 16 --in-flight 50", url)
            self.assertEqual(result["messages"], 300)
            self.assertTrue(0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p99"])
        self.assertEqual(self.json("status")["message_stats"]["publish"], 600)
        self.assertRegex(self.qmesh("bench --count 1", broker.amqp_url).stdout, r"Rate +[\d,]+ a second")
        self.assert_nothing_is_left()

    def test_an_interrupted_run_leaves_nothing(self):
        broker = self.start()
        with mock.patch.object(load, "run", side_effect=KeyboardInterrupt):
            for url in (broker.amqp_url, broker.rocketmq_url):
                self.qmesh("bench", url, status=130)
        self.assert_nothing_is_left()

    def test_a_refused_message_fails_the_run(self):
        self.fails(1, "100", "bench --count 5 --size 200", self.start(message_bytes_max=100).amqp_url)
        self.assert_nothing_is_left()

    def test_no_broker_and_no_login(self):
        broker = self.start(admin_password="a password")
        for url in (broker.amqp_url, broker.rocketmq_url):
            self.fails(4, "guest", "bench", url)
            self.fails(3, str(self.closed_port), "bench", f"{url.split(':')[0]}://127.0.0.1:{self.closed_port}")


class RunTests(CliTestCase):
    def run_through(self, copies, count, seconds):
        """On a clock that moves by a tenth of a second whenever it is read."""
        held, confirmed = [], Future()
        confirmed.set_result(None)

        def receive():
            bodies, held[:] = held * copies, []
            return bodies

        driver = load.Driver("", lambda body: held.append(body) or confirmed, receive)
        with mock.patch.object(load, "time", perf_counter=itertools.count(step=0.1).__next__):
            return load.run(driver, count, 16, 2, seconds, lambda _: None)

    def test_a_duplicate_counts_once(self):
        self.assertEqual(self.run_through(2, 5, 60).count, 5)

    def test_it_stops_when_its_time_is_up(self):
        self.assertEqual(self.run_through(1, 10**6, 1).count, 8)

    def test_a_loss_is_a_failure(self):
        self.assertIn("2 of 2 messages did not", self.assertRaises(Failure, self.run_through, 0, 5, 60).message)
