from qmesh.broker.store import read_queue
from tests.broker.harness import body_of, numbered
from tests.broker.store.support import StoreTestCase


class ReadTests(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.stream = self.declare().backlogs[0].stream
        self.store = self.broker.store

    def read(self, bytes_max):
        entries = self.result_of(self.store.read, self.stream, self.stream.live_offsets(0, 1000), bytes_max)
        return [body_of(message) for _, message in entries]

    def test_little_more_is_looked_up_than_fits(self):
        self.publish(*(bodies := numbered(100, size=1000)))
        looked_up, extracts = [], read_queue.slices_of
        self.patch(read_queue, "slices_of", lambda stream, some: looked_up.extend(some) or extracts(stream, some))
        self.assertEqual(self.read(4500), bodies[:5])
        self.assertLess(len(looked_up), 11)

    def test_a_message_larger_than_the_read_still_comes(self):
        self.publish(*(bodies := numbered(3, size=1000)))
        self.assertEqual(self.read(1), bodies[:1])

    def test_a_misleading_average_size_loses_nothing(self):
        self.publish(*(bodies := [*numbered(20), bytes(100_000), *numbered(20)]))
        self.restart()
        self.assertEqual(self.drain(), bodies)
