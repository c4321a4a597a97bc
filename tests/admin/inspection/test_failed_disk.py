from qmesh.testing import SimulatedDisk
from tests.admin.inspection.harness import QUEUE, InspectionTestCase


class FailedDiskTests(InspectionTestCase):
    def make_disk(self):
        return SimulatedDisk()

    def test_reads_that_wait_for_a_sync_get_an_error(self):
        self.declare()
        self.client.send()
        self.disk.fails_syncs = True
        self.fill(1)
        for path in [f"{QUEUE}/tail", f"{QUEUE}/messages", "/api/topics/t/tail", "/api/trace?key=q", "/api/backup"]:
            self.assertIn("disk failed", self.get(path, status=503)["reason"], path)
        stream, errors = self.host.queues["q"].backlogs[0].stream, []
        self.broker.store.read(stream, [0], 1, self.fail, errors.append)
        self.pump()
        self.assertEqual(errors, [self.broker.store.failure])
        self.flushLoggedErrors()
