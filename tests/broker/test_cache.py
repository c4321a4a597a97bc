from itertools import pairwise
from random import Random

from qmesh.broker import BrokerSettings
from qmesh.broker.messages.cache import Cache, weight
from qmesh.broker.queues import backlog as backlog_module
from qmesh.net.fairness import SLICE_SECONDS
from qmesh.testing import TestCase
from tests.broker.harness import CoreTestCase, message, numbered

BUDGET = 400_000


class CacheUser:
    busy = False
    size = weighings = 0

    def weigh(self):
        self.weighings += 1
        return self.size

    def shed(self):
        self.size = 0

    def shed_half(self):
        self.size //= 2


class CacheTests(TestCase):
    def setUp(self):
        self.cache = Cache(BUDGET, lambda task: task(), clock=lambda: 0)

    def fill(self, user, size):
        user.size += size
        self.cache.users[user] = None
        self.cache.charge(size)
        return user

    def pass_through(self, user, sweeps):
        for _ in range(sweeps):
            user.size, user.busy = 0, True
            self.fill(user, BUDGET // 4 + 1)

    def test_idle_holders_cost_a_sweep_little(self):
        idle = [self.fill(CacheUser(), 10) for _ in range(5000)]
        self.pass_through(CacheUser(), sweeps=10)
        self.assertLess(sum(each.weighings for each in idle), 7000)
        self.assertEqual({each.size for each in idle}, {10})

    def test_idle_holders_still_count_and_go_first(self):
        idle, busy = [self.fill(CacheUser(), 1000) for _ in range(250)], CacheUser()
        self.pass_through(busy, sweeps=3)
        self.assertEqual(busy.size, BUDGET // 4 + 1)
        self.assertEqual(sum(each.size for each in idle), 199_500)

    def test_holders_are_halved_before_any_is_emptied(self):
        users = [self.fill(CacheUser(), 1000) for _ in range(404)]
        self.assertEqual({each.size for each in users}, {500, 1000})

    def test_a_holder_that_cannot_be_halved_is_emptied_in_its_turn(self):
        whole, others = self.fill(CacheUser(), BUDGET // 5), [self.fill(CacheUser(), 1000) for _ in range(220)]
        whole.shed_half = lambda: None
        self.cache.charge(BUDGET // 4)
        self.fill(whole, BUDGET // 4 + 1)
        self.assertEqual((whole.size, {each.size for each in others}), (0, {1000}))

    def test_a_holder_that_is_read_during_a_sweep_is_weighed_once(self):
        first, second = self.fill(CacheUser(), 10), CacheUser()
        second.weigh = lambda: setattr(first, "busy", True) or second.size
        self.fill(second, BUDGET)
        self.assertEqual((first.weighings, first.size), (1, 10))

    def test_nothing_is_shed_for_room_that_consumers_have_made(self):
        users, busy = [self.fill(CacheUser(), 100) for _ in range(1900)], CacheUser()
        self.pass_through(busy, sweeps=1)
        for each in users[:1000]:
            each.size, each.busy = 1, True
        self.fill(busy, BUDGET // 4 + 1)
        self.assertEqual(({each.size for each in users}, busy.size), ({1, 100}, BUDGET // 2 + 2))

    def test_a_sweep_takes_a_slice_in_each_turn(self):
        turns, users = [], [CacheUser() for _ in range(10_000)]
        self.cache, weighed, emptied = Cache(BUDGET, turns.append, clock=lambda: 0), [0], [0]
        for user in users:
            self.fill(user, 1000)
        while turns:
            turns.pop()()
            weighed.append(sum(each.weighings for each in users))
            emptied.append(sum(not each.size for each in users))
        self.assertEqual(sum(each.size for each in users), BUDGET * 3 // 4)
        for counts in (weighed, emptied):
            self.assertLess(max(after - before for before, after in pairwise(counts)), len(users) / 2)

    def test_slow_weighings_end_a_turn_early_but_less_so_the_further_a_sweep_falls_behind(self):
        turns, users = [], [CacheUser() for _ in range(1000)]

        def weighed():
            return sum(each.weighings for each in users)

        def weighed_in_a_turn():
            before = weighed()
            turns.pop()()
            return weighed() - before

        self.cache = Cache(BUDGET, turns.append, clock=lambda: weighed() * SLICE_SECONDS / 9.7)
        for user in users:
            self.fill(user, BUDGET // 3000)
        self.assertEqual([weighed_in_a_turn() for _ in range(3)], [0, 20, 10])
        self.cache.charge(BUDGET * 3 // 4)
        self.assertEqual(weighed_in_a_turn(), 30)

    def test_holders_that_have_emptied_are_forgotten(self):
        idle, busy = [self.fill(CacheUser(), 10) for _ in range(500)], CacheUser()
        self.pass_through(busy, sweeps=1)
        for each in idle:
            each.size = 0
        self.pass_through(busy, sweeps=5)
        self.assertEqual(list(self.cache._weights), [busy])


class QueueCacheTests(CoreTestCase):
    settings = BrokerSettings(cache_bytes=BUDGET)

    def test_a_deleted_queue_is_not_kept_for_its_weight(self):
        doomed = self.declare("doomed")
        self.publish(b"small", key="doomed")
        self.declare()
        self.publish(bytes(BUDGET // 3))
        (backlog,), weights = doomed.backlogs, self.broker._context.cache._weights
        self.assertIn(backlog, weights)
        self.host.delete_queue("doomed", self)
        self.assertNotIn(backlog, weights)

    def test_workers_of_overflowing_queues_start_from_memory_and_read_only_the_far_ends(self):
        names, bodies = [f"q{number}" for number in range(60)], numbered(20, size=100)
        queues = [self.declare(name) for name in names]
        for body in bodies:
            for name in names:
                self.publish(body, key=name)
        read, offsets_read = self.broker.store.read, []
        self.patch(self.broker.store, "read", lambda *call: offsets_read.extend(call[1]) or read(*call))
        workers = [self.consume(name, credit=1) for name in names]
        self.assertEqual(offsets_read, [])
        for at in range(len(bodies)):
            for queue, worker in zip(queues, workers, strict=True):
                queue.settle([worker.deliveries[at]])
                worker.grant(1)
            self.pump()
        self.assertEqual([worker.bodies for worker in workers], [bodies] * len(names))
        self.assertTrue(0 < len(offsets_read) < len(names) * len(bodies) / 3, len(offsets_read))

    def test_an_idle_backlog_is_weighed_without_a_look_at_its_messages(self):
        (backlog,) = self.declare().backlogs
        self.publish(b"first")
        size = backlog.weigh()
        self.patch(backlog_module, "weight", self.fail)
        self.publish(b"other")
        self.assertEqual(backlog.weigh(), 2 * size)

    def test_messages_that_are_read_back_count_before_anyone_takes_them(self):
        (backlog,) = self.declare().backlogs
        self.publish(b"first")
        size = backlog.weigh()
        backlog.shed()
        self.assertEqual(backlog.weigh(), 0)
        backlog.load()
        self.pump()
        self.assertEqual(backlog.weigh(), size)

    def test_a_backlog_weighs_what_it_holds_and_keeps_its_order_whatever_is_shed(self):
        random, queue, sent = Random(1), self.declare(), []
        (backlog,), consumer = queue.backlogs, self.consume(credit=0)
        for step in range(3000):
            action = random.choice(["publish", "publish", "take", "settle", "requeue", "shed", "pump", "pump"])
            if action == "publish":
                sent.append((b"%d" % len(sent)).ljust(random.choice([0, 500])))
                self.host.publish("", "q", message(sent[-1]))
            elif action == "take" and not consumer.credit:
                consumer.grant(random.randrange(5))
            elif action in ("settle", "requeue"):
                getattr(queue, action)(consumer.deliveries)
                consumer.deliveries.clear()
            elif action == "shed":
                random.choice([backlog.shed_half] * 4 + [backlog.shed, backlog.shed_all_but_read_ahead])()
            elif action == "pump":
                self.pump()
            waiting = [*backlog._requeued.in_memory.values(), *backlog._ready, *backlog._tail]
            held = [each.message for each in [*waiting, *backlog.in_flight.values()] if each.message.payload]
            self.assertEqual(backlog.weigh(), weight(held), f"step {step}: {action}")
            backlog.busy = False
        consumer.grant(10**6)
        self.pump()
        self.assertEqual(list(dict.fromkeys(consumer.bodies)), sent)

    def test_queues_that_start_reading_together_share_the_budget(self):
        names = [f"q{number}" for number in range(40)]
        for name in names:
            self.declare(name)
            self.publish(b"waiting", key=name)
        self.restart()
        asked = []
        self.patch(self.broker.store, "read", lambda stream, offsets, bytes_max, *_: asked.append(bytes_max))
        for name in names:
            self.consume(name)
        self.assertEqual(len(asked), len(names))
        self.assertLess(sum(asked), BUDGET)
