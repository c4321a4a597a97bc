from twisted.trial.unittest import SynchronousTestCase

from qmesh.broker.store.segments import Segment
from qmesh.replication.messages import SegmentFile
from qmesh.replication.plan import cut_short

FIRST, LAST = Segment(1000, epoch=1), Segment(5000, epoch=2)


class CutShortTests(SynchronousTestCase):
    def sizes(self, ours, theirs, epoch_starts):
        leader = [SegmentFile(FIRST, ours), SegmentFile(LAST, 100)]
        return cut_short(leader, {FIRST.base: SegmentFile(FIRST, theirs)}, epoch_starts)

    def test_a_tail_past_the_next_epochs_start_is_no_sign_of_damage(self):
        self.assertEqual(self.sizes(4000, 4300, [0, 5000]), {})

    def test_a_file_that_ends_before_the_next_epoch_has_lost_its_end(self):
        self.assertEqual(self.sizes(600, 3000, [0, 5000]), {1000: 3000})
        self.assertEqual(self.sizes(600, 4300, [0, 5000]), {1000: 4000})
