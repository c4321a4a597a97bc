"""The faults that have cost other replicated systems data or uptime, one by one, with the default timings."""

from twisted.logger import formatEvent

from qmesh.broker import BlockedError, Broker
from qmesh.broker.store import DamageError, Workers, records
from qmesh.broker.store.replicas import MEMBER_NAME
from qmesh.broker.store.segments import HEADER_BYTES, read_header, segment_names
from qmesh.replication import messages
from qmesh.replication.cluster_state import STATE_KEY
from qmesh.testing import TestCase
from tests.broker.harness import message
from tests.broker.store.simulation.audit import copy_log
from tests.broker.store.simulation.machine import PLUGINS
from tests.replication.simulation.cluster import Cluster, segments_of
from tests.replication.simulation.etcd import ETCD
from tests.replication.simulation.world import Process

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


class LostDataTests(ReplicaSetTestCase):
    def test_member_returns_empty(self):
        self.a.kill()
        self.b.kill()
        self.c.lose_disk()
        self.c.start()
        self.wait(10)
        self.assertIsNone(self.etcd.view.leader)
        self.assertIn("this one may lack data", self.problems(self.c))
        self.b.start()
        self.assertIs(self.next_leader(self.a, 6), self.b)
        self.until_in_sync(self.b, self.c)
        self.b.lose_disk()
        self.a.start()
        self.assertIs(self.next_leader(self.b, 6), self.c)
        self.assert_heals()

    def test_last_member_returns_with_older_data(self):
        """Its machine is rolled back to a snapshot, so its identity is the same. It lacks just the last message."""
        self.wait(1)
        snapshot = copy_log(self.a.disk)
        self.store(1)
        self.wait(1)
        for machine in self.cluster.machines:
            machine.kill()
        before = segments_of(self.b.disk)
        self.a.disk = snapshot
        self.a.start()
        self.until(lambda: self.a.broker)
        self.b.start()
        self.until(lambda: "has acknowledged data that it lacks" in self.logged(), step_seconds=0.001)
        self.assertEqual(segments_of(self.b.disk), before)
        self.assertIs(self.next_leader(None, 8), self.b)
        self.assert_heals()

    def test_a_copy_of_a_members_folder_does_not_lead(self):
        for machine in self.cluster.machines:
            machine.kill()
        self.a.disk = copy_log(self.a.disk)
        self.a.disk.device = self.a.new_disk().device
        self.a.start()
        self.wait(10)
        self.assertIsNone(self.etcd.view.leader)
        self.assert_heals()

    def closed_segment(self):
        """One that compaction leaves alone."""
        for _ in range(100):
            self.acknowledged_within(1)
        self.wait(12)
        name = segment_names(self.a.disk)[-4]
        return name, segments_of(self.a.disk)[name]

    def test_old_segment_damaged(self):
        name, sound = self.closed_segment()
        for machine, place in [(self.b, 500), (self.c, 20), (self.a, 500)]:
            self.cluster.damage(machine, name, place)
            others = [each for each in self.cluster.machines if each is not machine]
            while segments_of(machine.disk)[name] != sound:
                self.wait(0.05)
                self.assertEqual([segments_of(each.disk)[name] for each in others], [sound, sound])
                self.assertLess(self.cluster.world.now, 100)
        self.assert_heals()

    def test_a_leader_that_reads_damage_hands_over_at_once(self):
        """Even if it is in the last segment, which the scrubber leaves alone."""
        self.act("checkpoint")
        self.wait(0.1)
        self.act(*["send"] * 4)
        self.wait(1)
        name, data = segments_of(self.a.disk).popitem()
        offset = max(self.clients.by_offset)
        self.cluster.damage(self.a, name, data.rindex(self.clients.by_offset[offset]))
        outcomes = []
        for _ in range(2):
            partition = self.cluster.leader.broker.topics.get("news").partition(0)
            partition.shed()
            partition.read(offset, 1, 1, outcomes.append, outcomes.append)
            self.wait(1)
        self.assertEqual([type(each) for each in outcomes], [DamageError, list])
        self.assert_heals()

    def test_damage_is_not_spread_to_a_member_that_is_being_seeded(self):
        name, sound = self.closed_segment()
        self.cluster.damage(self.a, name, 500)
        self.c.lose_disk()
        self.c.start()
        self.until(lambda: name in segment_names(self.c.disk))
        self.assertEqual(segments_of(self.c.disk)[name], sound)
        self.assert_heals()

    def test_a_segment_that_has_lost_its_end_is_not_spread(self):
        name, sound = self.closed_segment()
        data = self.b.disk.contents()[name]
        *_, (last_place, *_) = records.walk(memoryview(data), HEADER_BYTES)
        self.b.disk.plant(name, data[:last_place])
        self.a.node.switch_over(self.b.name)
        self.until(lambda: segments_of(self.b.disk)[name] == sound)
        self.assert_heals()

    def test_a_packed_file_is_damaged_before_it_is_mirrored(self):
        segments = self.a.broker.store.segments

        def spoil(operation, name):
            packed = [each for each in segments.all() if each.packed]
            if packed and not self.cluster.has_been_damaged:
                self.cluster.damage(self.a, packed[0].name, HEADER_BYTES + 30)

        self.a.before_operation = spoil
        for _ in range(100):
            if not self.cluster.has_been_damaged:
                self.churn()
        self.a.before_operation = None
        self.next_leader(self.a)
        self.assertIn("must mirror", self.logged())
        self.assert_heals()

    def test_damage_on_the_way_is_refused(self):
        def spoil(source, target, each):
            if target == self.c.name and isinstance(each, messages.AppendStep):
                self.network.tamper = None
                return messages.AppendStep(each.place, each.data[:-1] + bytes([each.data[-1] ^ 1]))
            return each

        self.network.tamper = spoil
        self.store(1)
        self.assertIn("the leader sent a damaged record", self.logged())
        self.assert_heals()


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


class JoiningTests(ReplicaSetTestCase):
    def start(self):
        self.a, self.b, self.c = self.cluster.machines

    def use_alone(self, machine, count):
        process = Process(self.cluster.world, machine.name, 1)
        workers = Workers(*[process] * 4)
        broker = Broker(process, machine.disk, PLUGINS, self.cluster.broker_settings, workers=workers)
        for _ in range(count):
            self.clients.publish_and_leave(broker)
            self.wait(0.01)
        broker.close()
        self.wait(0.1)

    def test_a_single_broker_becomes_the_first_leader(self):
        self.use_alone(self.c, 30)
        self.c.start()
        self.assertIs(self.next_leader(None), self.c)
        self.assertFalse(self.acknowledged_within(1))
        self.assert_heals()

    def test_a_folder_that_holds_another_store_stays_as_it_is(self):
        self.use_alone(self.c, 3)
        before = self.c.disk.contents()
        self.a.start()
        self.b.start()
        self.next_leader(None)
        self.c.start()
        self.wait(5)
        self.assertIn("holds another store", self.problems(self.c))
        self.assertEqual(self.c.disk.contents(), before)

    def test_a_folder_that_went_on_alone_neither_changes_nor_deposes_a_leader(self):
        super().start()
        self.drop(self.c)
        self.c.disk.delete(MEMBER_NAME)
        confirmed = set(self.clients.confirmed)
        self.use_alone(self.c, 10)
        self.clients.confirmed, before = confirmed, segments_of(self.c.disk)
        self.assertEqual(read_header(self.c.disk, segment_names(self.c.disk)[-1]).store_id, self.a.broker.store.id)
        self.c.start()
        self.a.kill()
        self.wait(10)
        self.a.start()
        self.next_leader(None)
        self.until_in_sync(self.a, self.b)
        self.assertEqual(segments_of(self.c.disk), before)
