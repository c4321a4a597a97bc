import zlib
from unittest import mock

from qmesh.client import Message, Producer
from qmesh.events import Event
from qmesh.testing import TestCase
from tests.events.contract import InProcessContract
from tests.support.processes import PATIENCE


class VmTests(InProcessContract, TestCase):
    url = "vm://events-contract?data=memory"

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
