import re
from collections import Counter

from qmesh.broker.routing.publisher import Publisher
from qmesh.broker.store.log import CommitLog
from qmesh.testing import SimulatedDisk, TestCase, disk
from tests.broker.store.simulation.run import SeedFailed, simulate

SEED_COUNT = 250
MUST_HAPPEN = [
    *(f"crashes in {what}" for what in ("the core", "sync", "read", "checkpoint", "compaction", "recovery")),
    *("clean stops", "failed syncs", "torn tails cut", "unacknowledged steps lost", "times publishers were stopped"),
    *("segments packed", "segments deleted", "indexes deleted", "indexes spoiled", "stores verified"),
    *("deliveries", "dead letters", "timers released", "half messages committed", "messages dropped by retention"),
    *("batches regrouped", "lingering settlements synced"),
]


class SimulationTests(TestCase):
    def assert_some_seed_reports(self, pattern):
        for seed in range(30):
            try:
                simulate(seed)
            except SeedFailed as failure:
                if re.search(pattern, str(failure)):
                    return
        self.fail(f"no seed reported {pattern!r}")

    def test_seeds(self):
        counts = sum(map(simulate, range(SEED_COUNT)), Counter())
        self.assertEqual([what for what in MUST_HAPPEN if counts[what] < 20], [])

    def test_a_seed_replays_exactly(self):
        first, second = [], []
        simulate(1, lambda *words: first.append(words))
        simulate(1, lambda *words: second.append(words))
        self.assertEqual(first, second)

    def test_it_reports_loss_without_the_sync_of_appends(self):
        sync = disk._File.sync
        self.patch(disk._File, "sync", lambda file: None if file._name.endswith(".log") else sync(file))
        self.patch(disk, "_SECTOR_BYTES", 10**6)  # so that what is lost is a clean tail, which only the model can miss
        self.assert_some_seed_reports(r"seed \d+: .*after a restart: lost .*--replay")

    def test_it_reports_a_settlement_that_lingers_for_ever(self):
        self.patch(CommitLog, "_linger", lambda log: None)
        self.assert_some_seed_reports("after a restart: unexpected")

    def test_it_reports_a_batch_that_reorders_a_queue(self):
        self.patch(Publisher, "_start_batch", lambda publisher, route: publisher._batches.setdefault(route, []))
        self.assert_some_seed_reports("a batch is out of order")

    def test_it_fails_without_the_sync_of_folders(self):
        self.patch(SimulatedDisk, "sync_folder", lambda disk, folder: None)
        self.assert_some_seed_reports("after a restart|missing")
