from qmesh.broker import Broker
from qmesh.broker.store import Workers
from qmesh.broker.store.replicas import MEMBER_NAME
from qmesh.broker.store.segments import read_header, segment_names
from tests.broker.store.simulation.machine import PLUGINS
from tests.replication.scenarios.case import ReplicaSetTestCase
from tests.replication.simulation.cluster import segments_of
from tests.replication.simulation.world import Process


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
