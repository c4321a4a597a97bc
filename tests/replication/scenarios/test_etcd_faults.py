from qmesh.replication.cluster_state import STATE_KEY
from qmesh.replication.node import Node
from tests.broker.store.simulation.model import Violation
from tests.replication.scenarios.case import LEASE_SECONDS, ReplicaSetTestCase
from tests.replication.simulation.etcd import ETCD


class EtcdFaultTests(ReplicaSetTestCase):
    def test_candidate_dropped_while_standing(self):
        """It reads a state that names it, and its transaction lands after a later leader has dropped it and gone."""
        a, b, c = self.a, self.b, self.c
        stood = []

        def delay(name, changes):
            is_standing = name == c.name and STATE_KEY in changes
            if is_standing:
                stood.append(self.cluster.world.now)
                c.process.pause()
            return 20 * is_standing

        self.etcd.transaction_delay = delay
        b.process.pause()
        a.kill()
        self.until(lambda: stood)
        lease = self.etcd.view.lease_of(f"members/{c.name}")
        self.etcd.store.leases[lease] = (stood[0] + 30, LEASE_SECONDS)  # so that only the comparison can fail
        b.process.resume()
        a.start()
        self.until_in_sync(a, b)
        self.store(3)
        a.kill()
        b.kill()
        self.wait(5)
        state = self.etcd.view.state
        self.wait(stood[0] + 21 - self.cluster.world.now)
        self.assertEqual((self.etcd.view.leader, self.etcd.view.state), (None, state))
        self.etcd.transaction_delay = lambda *_: 0
        c.process.resume()
        self.assert_nobody_serves()
        self.assert_heals()

    def test_set_update_times_out(self):
        """The leader can't know whether etcd has taken it, so it waits for the old members and the new."""
        self.drop(self.c)
        self.wait(0.5)

        def lose_answer(name, changes):
            if STATE_KEY in changes:
                self.cut(self.a, ETCD)
                self.network.cuts.remove((self.a.name, ETCD))
            return False

        self.etcd.loses_answer = lose_answer
        self.c.start()
        self.until_in_sync(self.a, self.b, self.c)
        self.etcd.loses_answer = lambda *_: False
        self.assertEqual(len(self.a.node._leader.state.in_sync), 2)
        for follower in (self.b, self.c):
            self.assertTrue(self.acknowledged_within(0.5))
            self.cut(self.a, follower)
            self.assertFalse(self.acknowledged_within(1))
            self.network.heal([(self.a.name, follower.name), (follower.name, self.a.name)])
            self.wait(0.5)
        self.network.reset(self.c.name)
        self.cut(self.a, self.c)
        self.assertFalse(self.acknowledged_within(1))
        self.assert_heals()

    def test_etcd_down(self):
        self.etcd.stop()
        for _ in range(30):
            self.wait(1)
            self.store(1)
        self.assertIs(self.cluster.leader, self.a)
        self.assertIn("etcd gave no answer", self.problems(self.a))
        self.c.process.pause()
        self.wait(LEASE_SECONDS)
        self.assert_nobody_serves()
        self.c.process.resume()
        self.etcd.start()
        self.assert_heals()

    def strand_the_leader(self):
        """It has only its followers' promises, and then loses its links to them."""
        self.cut(self.a, ETCD)
        self.wait(2 * LEASE_SECONDS)
        self.assertIs(self.cluster.leader, self.a)
        self.network.reset(self.a.name)
        self.cut(self.a, self.b, self.c)
        self.next_leader(self.a)

    def test_followers_keep_their_promises_to_a_leader_that_has_lost_etcd(self):
        self.strand_the_leader()
        self.assert_heals()

    def test_two_nodes_would_serve_if_they_broke_them(self):
        may_stand = Node._may_stand
        self.patch(Node, "_may_stand", lambda node, view: setattr(node, "_stands_from", 0) or may_stand(node, view))
        self.assertIn("two nodes serve at once", str(self.assertRaises(Violation, self.strand_the_leader)))

    def test_etcd_restored(self):
        snapshot = self.etcd.snapshot()
        self.drop(self.c)
        self.store(3)
        self.a.kill()
        self.b.kill()
        self.etcd.restore(snapshot)
        self.c.start()  # which the restored state names, though it lacks the last messages
        self.assert_nobody_serves()
        self.a.start()
        self.b.start()
        self.assert_nobody_serves()
        self.assertIn("etcd has gone back", self.problems(self.a))
        self.cluster.form_a_new_set()
        self.assert_heals()

    def test_etcd_wiped(self):
        for machine in self.cluster.machines:
            machine.kill()
        self.etcd.restore()
        for machine in self.cluster.machines:
            machine.start()
        self.assert_nobody_serves()
        self.assertIn("etcd has no record", self.problems(self.a))
        self.cluster.form_a_new_set()
        self.assert_heals()

    def test_a_healthy_set_mends_an_etcd_that_was_restored_or_wiped(self):
        snapshot = self.etcd.snapshot()
        self.drop(self.c)
        self.assert_heals()
        for contents in (snapshot, ((), ())):
            generation = self.etcd.view.state.generation
            self.etcd.restore(contents)
            self.until(lambda old=generation: self.etcd.view.state and self.etcd.view.state.generation > old)
            self.store(1)
            self.assertIs(self.cluster.leader, self.a)
        self.a.kill()
        self.assert_heals()
