from twisted.logger import formatEvent

from qmesh.testing import TestCase
from tests.replication.simulation.cluster import Cluster

LEASE_SECONDS = 2


class ReplicaSetTestCase(TestCase):
    """Starts with a healthy set that holds some messages, in which `a` leads and `b` and `c` follow."""

    def setUp(self):
        self.cluster = cluster = self.enterContext(Cluster(piece_bytes=1000, scrub_bytes_per_second=5000))
        self.clients, self.etcd, self.network, self.wait = cluster.clients, cluster.etcd, cluster.network, cluster.run
        self.start()

    def start(self):
        for machine in self.cluster.machines:
            machine.start()
        self.until(self.cluster.is_healthy)
        self.a = self.cluster.leader
        self.b, self.c = [each for each in self.cluster.machines if each is not self.a]
        self.store(12)

    def until(self, condition, seconds_max=10, step_seconds=0.02):
        self.assertTrue(self.cluster.run_until(condition, seconds_max, step_seconds), self.logged())

    def until_in_sync(self, *machines, seconds_max=10):
        self.until(lambda: set(self.cluster.in_sync) == set(machines), seconds_max)

    def next_leader(self, old, seconds_max=5):
        self.until(lambda: self.cluster.leader not in (None, old), seconds_max)
        return self.cluster.leader

    def act(self, *actions):
        for action in actions:
            self.clients.act(self.cluster.leader, action)

    def acknowledged_within(self, seconds, action="publish_and_leave"):
        count = len(self.clients.confirmed)
        self.act(action)
        return self.cluster.run_until(lambda: len(self.clients.confirmed) > count, seconds, 0.01)

    def store(self, count):
        for number in range(count):
            self.assertTrue(self.acknowledged_within(1, ("publish_and_leave", "send", "publish")[number % 3]))

    def churn(self):
        """Leave a segment that is mostly dead, for compaction to pack."""
        self.act("publish_and_leave", *["publish"] * 6, "consume", "consume", "consume", "pull", "checkpoint")
        self.wait(0.2)

    def cut(self, one, *others):
        names = [getattr(each, "name", each) for each in others]
        self.network.cuts |= {pair for name in names for pair in ((one.name, name), (name, one.name))}

    def drop(self, follower):
        follower.kill()
        self.until(lambda: follower not in self.cluster.in_sync)

    def assert_nobody_serves(self, seconds=10):
        self.assertFalse(self.cluster.run_until(lambda: self.cluster.leader, seconds))

    def assert_heals(self):
        """With nothing lost, and with three copies that are the same."""
        self.network.heal(self.network.cuts.copy())
        for machine in self.cluster.machines:
            machine.start()
        self.until(self.cluster.is_healthy, 40)
        self.store(1)
        self.until(self.cluster.copies_are_identical, 20)
        for machine in self.cluster.machines:
            self.cluster.check_folder(machine)

    def problems(self, machine):
        return "\n".join(machine.node.status().problems)

    def logged(self):
        return "\n".join(map(formatEvent, self.cluster.log))

    def watch_messages(self):
        """A list that grows by (receiver, message)."""
        sent = []
        self.network.tamper = lambda source, target, each: sent.append((target, each)) or each
        return sent
