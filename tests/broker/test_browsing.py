import random

from qmesh.broker import BrokerSettings, requeue, settle
from tests.broker.harness import Consumer, CoreTestCase, numbered
from tests.support.logs import capture_log


class Looker(Consumer):
    def __init__(self, queue, credit=10**9, sees_requeued=False):
        self.credit, self.declines, self.deliveries, self.bodies, self.was_cancelled = credit, (), [], [], False
        self.subscription = queue.browse(self, sees_requeued)


class BrowsingTests(CoreTestCase):
    settings = BrokerSettings(cache_bytes=20_000, unsettled_max=1000)

    def browse(self, **options):
        looker = Looker(self.host.queues["q"], **options)
        self.pump()
        return looker

    def test_a_queue_does_not_expire_under_a_browser(self):
        self.declare(expires=5000)
        looker = self.browse()
        self.advance(10)
        looker.subscription.cancel()
        self.advance(4)
        self.assertIn("q", self.host.queues)
        self.advance(1)
        self.assertNotIn("q", self.host.queues)

    def test_a_browser_sees_what_waits_and_what_comes_and_takes_nothing(self):
        self.declare()
        self.publish(b"held", b"a")
        self.publish(b"expired", ttl_ms=5)
        self.get()
        self.advance(1)
        looker = self.browse()
        self.publish(b"b")
        self.assertEqual((looker.bodies, self.drain()), ([b"a", b"b"], [b"a", b"b"]))
        self.host.delete_queue("q", self)
        self.pump()
        self.assertTrue(looker.was_cancelled)

    def test_a_message_is_acquired_once_and_shown_again_if_it_returns(self):
        queue = self.declare()
        self.publish(b"a", b"b")
        one, other = self.browse(sees_requeued=True), self.browse()
        self.assertEqual([queue.acquire(each.deliveries[1]) for each in (one, other)], [True, False])
        requeue(one.deliveries[1:])
        self.pump()
        self.assertEqual((one.bodies, other.bodies), ([b"a", b"b", b"b"], [b"a", b"b"]))
        self.assertEqual([self.get().redelivered for _ in range(2)], [False, True])

    def test_only_so_many_may_be_passed_over(self):
        queue = self.declare()
        self.publish(*numbered(1002))
        *_, near, far = self.browse().deliveries
        log = capture_log(self)
        self.assertEqual([queue.acquire(far), queue.acquire(near)], [False, True])
        self.assertEqual(sum("raise unsettled_max" in line for line in log), 1)

    def test_acquiring_at_random_loses_and_repeats_nothing(self):
        queue = self.declare()
        for seed in range(20):
            chance, looker, consumer = random.Random(seed), self.browse(), self.consume(credit=0)
            waiting, held = set(), {}
            for step in range(150):
                action = chance.randrange(6)
                if action < 2:
                    bodies = numbered(chance.randrange(8), 1000, start=step * 10)
                    waiting.update(bodies)
                    self.publish(*bodies)
                elif action == 2:
                    consumer.grant(chance.randrange(3))
                elif action == 3 and held:
                    body = chance.choice(sorted(held))
                    verdict = chance.choice([requeue, settle])
                    verdict([held.pop(body)])
                    waiting.update([body] * (verdict is requeue))
                elif looker.bodies:
                    at = chance.randrange(len(looker.bodies))
                    body, delivery = looker.bodies.pop(at), looker.deliveries.pop(at)
                    self.assertEqual(queue.acquire(delivery), body in waiting, seed)
                    if body in waiting:
                        waiting.remove(body)
                        held[body] = delivery
                self.pump()
                while consumer.bodies:
                    waiting.remove(body := consumer.bodies.pop())
                    held[body] = consumer.deliveries.pop()
            looker.subscription.cancel()
            consumer.grant(10**9)
            self.pump()
            self.assertEqual((consumer.bodies, queue.message_count()), (sorted(waiting, key=int), 0), seed)
            consumer.subscription.cancel()
            settle([*held.values(), *consumer.deliveries])
