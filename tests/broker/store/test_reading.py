from functools import partial

from qmesh.broker import BrokerSettings
from qmesh.broker.store import read_queue
from qmesh.broker.store.errors import DamageError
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


class BatchTests(StoreTestCase):
    """The messages of 20 queues take turns in the log, so that those of one queue lie far apart."""

    settings = BrokerSettings(cache_bytes=5000)

    def setUp(self):
        super().setUp()
        self.bodies = {f"q{number}": numbered(5, size=1000, start=1000 + 5 * number) for number in range(20)}
        self.streams = {name: self.declare(name).backlogs[0].stream for name in self.bodies}
        for at in range(5):
            for name, bodies in self.bodies.items():
                self.publish(bodies[at], key=name)

    def read_all(self):
        """Each queue's bodies, or its error."""
        results = {}
        for name, stream in self.streams.items():
            note = partial(results.__setitem__, name)
            self.broker.store.read(stream, range(5), 10_000, note, note)
        self.pump()
        return {
            name: [body_of(message) for _, message in result] if isinstance(result, list) else type(result)
            for name, result in results.items()
        }

    def test_neighbours_in_the_log_are_read_together(self):
        operations = []
        self.disk.before_operation = lambda operation, name: operations.append(operation)
        self.assertEqual(self.read_all(), self.bodies)
        self.assertEqual(operations.count("read"), 1)

    def test_damage_stops_only_its_own_queue_and_only_at_that_message(self):
        self.damage(self.bodies["q3"][0])
        self.damage(self.bodies["q7"][2])
        self.assertEqual(self.read_all(), self.bodies | {"q3": DamageError, "q7": self.bodies["q7"][:2]})

    def test_a_batch_ends_at_its_limit_even_if_shared_messages_are_mostly_headers(self):
        for name in self.streams:
            self.host.topology.bind("amq.fanout", self.host.queues[name], "", {})
        self.publish(b"body", exchange="amq.fanout", headers={"large": bytes(400_000)})
        finish, batches, got = read_queue.ReadQueue._finish, [], []
        self.patch(read_queue.ReadQueue, "_finish", lambda *call: batches.append(len(call[2])) or finish(*call))
        for stream in self.streams.values():
            self.broker.store.read(stream, [5], 1 << 20, got.extend, self.fail)
        self.pump()
        self.assertEqual(batches, [3] * 6 + [2])
        self.assertEqual(len({id(message) for _, message in got}), 20)
