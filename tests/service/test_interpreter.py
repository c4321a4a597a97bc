from qmesh.service import interpreter
from qmesh.testing import TestCase


class FullCollectionsTests(TestCase):
    def test_one_is_allowed_only_when_the_heap_is_larger_than_ever(self):
        thresholds, callback = [], interpreter.FullCollections()
        self.patch(interpreter.gc, "set_threshold", lambda *values: thresholds.append(values))

        def allows_full_collection(after_generation, blocks):
            self.patch(interpreter.sys, "getallocatedblocks", lambda: blocks)
            callback("stop", {"generation": after_generation})
            return thresholds[-1][2] == 0

        steps = [(1, 1000), (2, 1000), (1, 1200), (1, 1300), (2, 500), (1, 1200), (1, 1300), (2, 1300), (1, 1600)]
        allowed = [blocks for generation, blocks in steps if allows_full_collection(generation, blocks)]
        self.assertEqual(allowed, [1000, 1300, 1300])
