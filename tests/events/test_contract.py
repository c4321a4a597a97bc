import collections
import zlib
from unittest import mock

from qmesh.client import Admin, Message, Producer
from qmesh.events import BackendError, DrainTimeout, Event
from qmesh.events.backends.rocketmq import ordered
from qmesh.net import ChannelFuture
from qmesh.testing import TestCase
from tests.events.contract import InProcessContract
from tests.support.processes import PATIENCE, wait_until


class VmTests(InProcessContract, TestCase):
    url = "vm://events-contract?data=memory"

    def test_a_delayed_event_waits_for_its_key_in_another_worker_and_reaches_each_handler_once(self):
        (bus, other), gate, done = (self.make_bus(), self.make_bus()), self.make_gate(), collections.defaultdict(list)
        # The topic of delayed events has four queues, so a key's two queues can belong to different workers.
        self.enterContext(Admin(self.url)).create_topic(f"qmesh-events-{self.name}", queues=8).result()

        def step(event):
            if event.actor == "first":
                gate.wait()
            done[event.key].append(event.actor)

        for worker in bus, other:
            worker.handler("like", name="step", ordered=True, concurrency=20)(step)
            worker.start()
        consumers = [worker._worker._runners[0]._order.consumer._locking for worker in (bus, other)]
        wait_until(lambda: [len(each.assignment) for each in consumers] == [6, 6], "the workers to divide the queues")
        unordered = self.record(bus, "like")
        for actor, delay in ("first", 0), ("delayed", 0.01):
            for key in range(8):
                bus.publish(Event("like", actor, key=key), delay=delay)
        wait_until(lambda: len(unordered) >= 16, "the delayed events to arrive")
        self.assertRaises(DrainTimeout, bus.drain, 0.2)
        gate.set()
        bus.drain(PATIENCE)
        self.assertEqual(done, {str(key): ["first", "delayed"] for key in range(8)})
        self.assertEqual(collections.Counter(unordered), {"first": 8, "delayed": 8})

    def test_a_delayed_event_is_kept_until_its_keys_queue_has_it(self):
        bus, refused = self.make_bus(), ChannelFuture()
        refused.set_exception(BackendError("the broker is down"))
        seen = self.record(bus, "like", ordered=True)
        bus.publish(Event("like", 1, key="k"), delay=0.01)
        backend, answers = bus._connect(), [refused]
        send = backend._send
        self.patch(backend, "_send", lambda *arguments: answers.pop() if answers else send(*arguments))
        self.patch(ordered, "FORWARD_AGAIN_SECONDS", 0.01)
        bus.drain(PATIENCE)
        self.assertEqual((seen, answers), ([1], []))

    def test_bodies_that_will_not_decompress_to_an_event_are_dead_lettered(self):
        bus, bodies = self.make_bus(), [b"damaged", zlib.compress(b""), zlib.compress(bytes(5 * 2**20))]
        seen = self.record(bus, "like")
        bus.publish(Event("like", 1))
        with Producer(self.url) as producer, mock.patch("qmesh.client.rocketmq.producer.compress", side_effect=bodies):
            for _ in bodies:
                producer.send(Message(f"qmesh-events-{self.name}", bytes(100_000), tag="like"))
        bus.drain(PATIENCE)
        self.assertEqual(seen, [1])
        self.assertCountEqual([letter.body for letter in bus.dead_letters()], bodies)
