"""Nothing that can be awaited blocks the loop that awaits it."""

import asyncio
import threading
from unittest import mock

from qmesh.client import AmqpConnection, BacklogFullError, Message, OrderStoppedError, RequestTimeoutError
from qmesh.events import Event, EventBus
from qmesh.events.backends.rocketmq.backend import RocketMQBackend
from qmesh.plugin import BackendFactory
from qmesh.testing import TestCase
from tests.client.rocketmq.fakes import SENDS, FakeClusterCase, ignore
from tests.support.processes import PATIENCE


class FullBacklogTests(FakeClusterCase):
    def send_all(self, producer, count, **settings):
        return [producer.send_async(Message("orders", str(n)), order_key=0, **settings) for n in range(count)]

    def test_sends_wait_in_order_and_shutdown_waits_for_them(self):
        producer = self.producer(pending_max=2)

        async def application():
            sends = self.send_all(producer, 50)
            await producer.shutdown_async()
            return [send.result(0).offset for send in sends]

        offsets = asyncio.run(application())
        self.assertEqual(offsets, list(range(offsets[0], offsets[0] + 50)))

    def test_a_silent_broker_fails_the_futures_and_stops_the_order(self):
        self.a.answers.update(dict.fromkeys(SENDS, ignore))
        producer = self.producer(pending_max=1)

        async def application():
            [first] = self.send_all(producer, 1, timeout=0.5)
            waiting = self.send_all(producer, 3, timeout=0.05)
            self.assertFalse(first.done())
            await producer.flush_async()
            [late] = self.send_all(producer, 1)
            return [first, *waiting, late]

        errors = [type(send.exception(PATIENCE)) for send in asyncio.run(application())]
        self.assertEqual(errors, [RequestTimeoutError, *[BacklogFullError] * 3, OrderStoppedError])

    def test_the_reactor_is_not_blocked_either(self):
        self.a.answers.update(dict.fromkeys(SENDS, ignore))
        producer = self.producer(pending_max=1)
        with mock.patch("twisted.python.threadable.ioThread", threading.get_ident()):
            sends = self.send_all(producer, 1, timeout=0.5) + self.send_all(producer, 1, timeout=0.05)
        self.assertIsInstance(sends[1].exception(PATIENCE), BacklogFullError)

    def test_the_bus_takes_more_events_than_its_producer_has_room_for(self):
        self.a.answers.update(dict.fromkeys(SENDS, ignore))
        self.enterContext(mock.patch("qmesh.events.backends.rocketmq.backend.TIMEOUT_SECONDS", 1))
        self.names.topics.add("qmesh-events-default")
        bus = EventBus(self.url)
        self.addCleanup(bus.close)
        bus._connect()

        async def application():
            published = [bus.publish_async(Event("like", key="")) for _ in range(1030)]
            return published[0].done()

        self.assertFalse(asyncio.run(application()))


class FirstUseTests(TestCase):
    """Starting is held up until the loop has made its calls, so a call that blocked would time out."""

    def setUp(self):
        super().setUp()
        self.gate = threading.Event()

    def held_up(self, function):
        def wait_and_call(*args):
            self.assertTrue(self.gate.wait(5))
            return function(*args)

        return wait_and_call

    def test_the_bus_connects_off_the_loop_and_keeps_the_order(self):
        open_backend = self.held_up(lambda url, name: RocketMQBackend("vm://first-use?data=memory", name))
        bus, seen = EventBus("slow://", plugins=[BackendFactory("slow", open_backend)]), []
        self.addCleanup(bus.close)
        bus.handler("like", name="record", ordered=True)(lambda event: seen.append(event.id))

        async def application():
            published = [bus.publish_async(Event("like", key=1)) for _ in range(20)]
            self.gate.set()
            published += [bus.publish_async(Event("like", key=1)) for _ in range(20)]
            return await asyncio.gather(*published)

        ids = asyncio.run(application())
        bus.drain(PATIENCE)
        self.assertEqual(seen, ids)

    def test_an_amqp_connection_opens_off_the_loop(self):
        self.patch(AmqpConnection, "_open", self.held_up(AmqpConnection._open))
        connection = AmqpConnection("vm://first-use?data=memory")
        self.addCleanup(connection.shutdown)

        async def application():
            room = connection.room()
            declared = connection.declare_queue_async("jobs")
            self.gate.set()
            await declared
            await connection.publish_async("", "jobs", "one")
            await room
            return await connection.message_count_async("jobs")

        self.assertEqual(asyncio.run(application()), 1)
