from qmesh.broker import BlockedError
from qmesh.broker.store.segments import segment_names
from qmesh.replication import messages
from tests.broker.harness import message
from tests.replication.scenarios.case import LEASE_SECONDS, ReplicaSetTestCase
from tests.replication.simulation.cluster import segments_of


class FollowerFaultTests(ReplicaSetTestCase):
    def test_follower_restarts_then_leader_dies(self):
        self.drop(self.c)
        self.store(1)
        self.b.kill()  # before it can learn that its last batch was committed
        self.a.lose_disk()
        before = segments_of(self.b.disk)
        self.b.start()
        self.wait(10)
        self.assertLessEqual(before.items(), segments_of(self.b.disk).items())
        self.assert_heals()

    def test_leader_dies_while_a_follower_installs_packed_files(self):
        for operation_count in range(1, 14):
            with self.subTest(operation_count):
                self.cut_power_in_an_installation(operation_count)

    def cut_power_in_an_installation(self, operation_count):
        leader = self.cluster.leader
        follower, other = [each for each in self.cluster.machines if each is not leader]
        self.drop(other)
        sent, operations = self.watch_messages(), []

        def before_operation(operation, name):
            if any(isinstance(each, messages.Piece) and each.segment.packed for _, each in sent):
                operations.append(operation)
            if len(operations) == operation_count:
                follower.cut_power()
                self.cluster.world.call_later(0, leader.lose_disk)

        follower.before_operation = before_operation
        for _ in range(200):
            if follower.process is not None:
                self.churn()
        self.assertIsNone(follower.process)
        follower.start()
        other.start()
        self.assertIs(self.next_leader(leader, 6), follower)
        self.assert_heals()

    def test_follower_stalls(self):
        delays = []
        for _ in range(2):
            self.c.process.pause()
            self.assertTrue(self.acknowledged_within(LEASE_SECONDS + 0.5))
            self.assertNotIn(self.c, self.cluster.in_sync)
            self.c.process.resume()
            start = self.cluster.world.now
            self.until(self.cluster.is_healthy)
            delays.append(round((self.cluster.world.now - start) / LEASE_SECONDS))
        self.assertEqual(delays, [1, 2])
        self.assert_heals()

    def test_follower_fills_up(self):
        self.c.has_bad_disk = True
        for _ in range(30):
            self.c.disk.delete("aside/ballast")
            self.c.disk.fill()
            self.store(1)
        self.assertNotIn(self.c, self.cluster.in_sync)
        self.assertIn("is full: free some space", self.problems(self.c))
        self.c.disk.foreign_bytes = 0
        self.assert_heals()

    def test_a_member_with_a_full_or_hung_disk_is_not_elected(self):
        self.wait(1)
        self.b.disk.delete("aside/ballast")
        self.b.disk.fill()
        self.c.process.workers.sync.hung_until = self.cluster.world.now + 8
        epoch = self.etcd.view.state.epoch
        self.a.kill()
        self.wait(7)
        self.assertEqual(self.etcd.view.state.epoch, epoch)
        self.assertIn("is full", self.problems(self.b))
        self.b.disk.foreign_bytes = 0
        self.assert_heals()

    def test_too_few_followers_answer(self):
        self.b.process.pause()
        self.c.process.pause()
        self.assertFalse(self.acknowledged_within(15))
        self.assertEqual(len(self.cluster.in_sync), 3)
        publish = self.a.broker.virtual_host("/").publish
        self.assertIn("only 1 of the 2 copies", str(self.assertRaises(BlockedError, publish, "", "idle", message(b""))))
        count = len(self.clients.confirmed)
        self.b.process.resume()
        self.until(lambda: len(self.clients.confirmed) > count)
        self.c.process.resume()
        self.assert_heals()

    def test_large_reseed_under_load(self):
        self.store(600)
        self.c.lose_disk()
        self.c.start()
        self.c.process.workers.sync.usual_seconds = 0.01
        lags = []
        while self.c not in self.cluster.in_sync:
            self.assertTrue(self.acknowledged_within(LEASE_SECONDS + 0.5 if not lags else 0.7))
            self.wait(0.1)
            lags += [each.lag_bytes for each in self.a.node.status().members if each.lag_bytes]
            self.assertLess(self.cluster.world.now, 60)
        self.assertGreater(len(set(lags)), 10)
        self.assertLess(lags[-1], lags[0] / 5)
        self.assert_heals()

    def test_both_ends_of_a_reseed_time_out(self):
        self.store(200)
        self.c.lose_disk()
        self.c.start()
        self.until(lambda: segment_names(self.c.disk))
        self.cut(self.a, self.c)
        self.wait(11)
        self.assertEqual([each.hello.node for each in self.a.node._leader.replicas.values()], [self.b.name])
        self.assertIn("it has been silent for 10 s", self.logged())
        self.assert_heals()
