from qmesh.broker.store import DamageError, records
from qmesh.broker.store.segments import HEADER_BYTES, segment_names
from qmesh.replication import messages
from tests.broker.store.simulation.audit import copy_log
from tests.replication.scenarios.case import ReplicaSetTestCase
from tests.replication.simulation.cluster import segments_of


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
