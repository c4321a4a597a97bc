import math
import re
from collections import Counter

from qmesh.replication import election
from qmesh.replication.leader import Leader
from qmesh.testing import TestCase
from tests.broker.store.simulation.run import SeedFailed
from tests.replication.simulation.run import FAULTS, simulate

SEED_COUNT = 150
MUST_HAPPEN = [
    *(f"faults: {fault.replace('_', ' ')}" for fault in FAULTS),
    *(f"crashes at a {operation}" for operation in ("write", "sync", "rename", "delete")),
    *("messages acknowledged", "deliveries", "offsets committed", "folders read whole", "terms served"),
    *("packed segments mirrored", "tails cut from followers"),
]


class SimulationTests(TestCase):
    def assert_some_seed_reports(self, pattern):
        for seed in range(SEED_COUNT):
            try:
                simulate(seed)
            except SeedFailed as failure:
                if re.search(pattern, str(failure)):
                    return
        self.fail(f"no seed reported {pattern!r}")

    def test_seeds(self):
        counts = sum(map(simulate, range(SEED_COUNT)), Counter())
        self.assertEqual([what for what in MUST_HAPPEN if counts[what] < 3], [])

    def test_a_seed_replays_exactly(self):
        first, second = [], []
        simulate(1, lambda *words: first.append(words))
        simulate(1, lambda *words: second.append(words))
        self.assertEqual(first, second)

    def test_it_reports_two_leaders_without_fencing(self):
        self.patch(Leader, "promised_until", math.inf)
        self.assert_some_seed_reports(r"seed \d+: .*two nodes serve at once.*--replay")

    def test_it_reports_loss_without_the_wait_for_followers(self):
        all_have = Leader._all_have
        self.patch(Leader, "_all_have", lambda leader, *args: leader._commit is not None or all_have(leader, *args))
        self.assert_some_seed_reports("has lost the acknowledged messages")

    def test_it_reports_loss_if_any_member_may_stand(self):
        self.patch(election, "why_not_stand", lambda *_: None)
        self.patch(Leader, "_refusal", lambda *_: None)
        self.assert_some_seed_reports("has lost the acknowledged messages|has changed its message")

    def test_an_empty_node_founds_no_second_set_when_etcd_is_wiped_under_a_running_one(self):
        simulate(10526)

    def test_a_leader_whose_segment_has_lost_its_end_cuts_no_followers_copy(self):
        simulate(11496)
