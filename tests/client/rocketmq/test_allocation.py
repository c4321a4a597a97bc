import itertools

from qmesh.client import MessageQueue
from qmesh.protocols.rocketmq.wire.allocation import allocate
from qmesh.testing import TestCase


class AllocationTests(TestCase):
    """tests/interop/client/test_apache.py compares with the Java client itself."""

    def test_members_get_runs_that_cover_the_queues_and_the_first_get_the_extras(self):
        for queue_count, member_count in itertools.product(range(14), range(1, 7)):
            queues = [MessageQueue("t", "b", number) for number in range(queue_count)]
            members = [f"m{number}" for number in range(member_count)]
            shares = [allocate(queues[::-1], members[::-1], member) for member in members]
            sizes = [len(share) for share in shares]
            self.assertEqual(list(itertools.chain(*shares)), queues)
            self.assertEqual(sizes, sorted(sizes, reverse=True))
            self.assertLessEqual(sizes[0] - sizes[-1], 1)

    def test_a_stranger_gets_nothing(self):
        self.assertEqual(allocate([MessageQueue("t", "b", 0)], ["member"], "stranger"), [])
