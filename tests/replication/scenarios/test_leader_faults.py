from tests.replication.scenarios.case import LEASE_SECONDS, ReplicaSetTestCase
from tests.replication.simulation.cluster import segments_of
from tests.replication.simulation.etcd import ETCD


class LeaderFaultTests(ReplicaSetTestCase):
    def test_leader_killed_mid_batch(self):
        self.cut(self.a, self.c)
        count = len(self.clients.confirmed)
        self.act("pull", "send", "send", "publish")
        self.wait(0.5)
        self.act("pull")
        self.wait(0.1)
        self.assertEqual(len(self.clients.confirmed), count)
        self.assertNotEqual(segments_of(self.b.disk), segments_of(self.c.disk))
        self.a.kill()
        self.next_leader(self.a)
        self.store(6)
        self.assert_heals()

    def test_leader_paused_past_its_lease(self):
        count, broker = len(self.clients.confirmed), self.a.broker
        self.act("publish")
        self.a.process.pause()
        self.wait(LEASE_SECONDS * 0.9)
        self.assertFalse(self.a.node.is_serving)
        self.next_leader(self.a)
        self.cut(self.a, self.b, self.c, ETCD)  # so that nobody tells it
        self.a.process.resume()
        self.assertFalse(self.cluster.run_until(lambda: self.a.node.is_serving, 3, 0.001))
        self.assertEqual(len(self.clients.confirmed), count)
        self.assertIn("no longer leads", str(broker.store.failure))
        self.assert_heals()

    def test_two_quick_failovers(self):
        a, b, c = self.a, self.b, self.c
        self.cut(a, b, c)
        self.act("send", "send")
        self.wait(0.2)
        a.cut_power()
        self.until(lambda: b.broker or c.broker)
        second, third = (b, c) if b.broker else (c, b)
        second.cut_power()
        tails = [list(segments_of(each.disk).values())[-1] for each in (a, second)]
        self.network.heal(self.network.cuts.copy())
        a.start()
        self.a.process.pause()
        self.until(lambda: third.broker)
        self.a.process.resume()
        self.next_leader(second)
        self.store(3)
        self.assertEqual([tail for tail in tails for data in segments_of(a.disk).values() if tail in data], [])
        self.assert_heals()

    def test_leaders_disk_hangs(self):
        self.a.process.workers.sync.hung_until = self.cluster.world.now + 20
        self.assertFalse(self.acknowledged_within(9))
        self.next_leader(self.a, 3)
        self.assertIn("for one write", self.logged())
        self.store(3)
        self.assert_heals()

    def test_a_leader_whose_disk_hangs_while_the_set_changes_resigns_too(self):
        self.wait(1)
        self.drop(self.c)
        self.a.process.workers.sync.hung_until = self.cluster.world.now + 30
        self.c.start()
        self.next_leader(self.a, 16)
        self.assert_heals()

    def test_planned_switchover(self):
        for successor in (self.c, self.b, self.a):
            old, count = self.cluster.leader, len(self.clients.confirmed)
            self.act("publish", "send", "delay")
            self.assertEqual(old.node.switch_over(successor.name), successor.name)
            self.assertIs(self.next_leader(old, 0.6), successor)
            self.assertEqual(len(self.clients.confirmed), count + 3)
            self.assertIsNotNone(successor.broker.store.clean_shutdown_state)
            self.until(self.cluster.is_healthy)
        self.assert_heals()

    def test_promotion_is_slow(self):
        self.b.opening_seconds = self.c.opening_seconds = 25
        epoch = self.etcd.view.state.epoch
        self.a.kill()
        self.next_leader(self.a, 30)
        self.assertEqual(self.etcd.view.state.epoch, epoch + 1)
        self.assertTrue(self.acknowledged_within(1))

    def test_promotion_needs_followers(self):
        self.drop(self.c)
        self.a.lose_disk()
        self.assert_nobody_serves()
        self.assertEqual(self.etcd.view.leader.node, self.b.name)
        self.a.start()
        self.assertIs(self.next_leader(self.a, 1), self.b)
        self.assert_heals()
