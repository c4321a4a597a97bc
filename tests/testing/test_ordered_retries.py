import queue

from qmesh.events import Event, EventBus, Retry
from qmesh.testing import TemporaryBroker
from tests.testing.test_broker import HOUR, KitCase


class OrderedRetryTests(KitCase):
    def fail_once(self, url):
        """A started bus, and its handler's attempts. The event "first" waits an hour for its retry."""
        bus, attempts, failures = EventBus(url), queue.Queue(), [Retry(delay=HOUR)]

        @bus.handler("paid", ordered=True)
        def report(event):
            attempts.put(event.actor)
            if failures:
                raise failures.pop()

        self.enterContext(bus)
        bus.publish(Event("paid", actor="first"), key=1)
        self.assertEqual(attempts.get(timeout=60), "first")
        [retry] = self.broker.wait_until(self.broker.delayed_messages)
        self.assertIn(b'"first"', retry.body)
        return bus, attempts

    def test_the_clock_brings_a_retry_and_then_its_key_goes_on(self):
        bus, attempts = self.fail_once(self.broker.rocketmq_url)
        bus.publish(Event("paid", actor="second"), key=1)
        self.broker.advance(HOUR / 2)
        self.assertEqual(len(self.broker.delayed_messages()), 1)
        self.broker.advance(HOUR / 2)
        bus.drain()
        self.assertEqual(list(attempts.queue), ["first", "second"])

    def test_a_reset_drops_a_retry_and_frees_its_key(self):
        bus, attempts = self.fail_once(self.broker.vm_url)
        bus.publish(Event("paid", actor="behind it"), key=1)
        self.broker.reset()
        self.assertEqual(self.broker.delayed_messages(), [])
        bus.publish(Event("paid", actor="new"), key=1)
        bus.drain()
        self.assertNotIn("first", attempts.queue)
        self.assertEqual(attempts.queue[-1], "new")

    def test_a_reset_drops_a_retry_whose_worker_has_lost_its_connection(self):
        bus, attempts = self.fail_once(self.broker.rocketmq_url)
        self.broker.stop()
        self.broker.reset()
        bus.publish(Event("paid", actor="new"), key=1)
        bus.drain()
        self.assertEqual(list(attempts.queue), ["new"])

    def test_another_broker_leaves_it_alone(self):
        self.fail_once(self.broker.rocketmq_url)
        with TemporaryBroker() as other:
            other.advance(HOUR)
            other.reset()
        self.assertEqual(len(self.broker.delayed_messages()), 1)
