"""The ways to run a bus."""

import asyncio
import threading
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

from twisted.application.service import IService, MultiService
from zope.interface.verify import verifyObject

from qmesh.client import Producer, SendStatus
from qmesh.client.rocketmq.sends import STORED
from qmesh.events import BackendError, DrainTimeout, Event, EventBus, EventBusError, InvalidEvent
from qmesh.events.backends.rocketmq import backend
from qmesh.net import ChannelFuture
from qmesh.testing import TestCase
from tests.events.contract import BusCase
from tests.support.processes import PATIENCE, free_port, wait_until


class BusTests(BusCase, TestCase):
    url = "vm://events-bus?data=memory"

    def test_bad_settings_are_refused_at_once(self):
        self.assertIn("redis://", str(self.assertRaises(EventBusError, EventBus, "amqp://localhost")))
        self.assertRaises(EventBusError, EventBus, None)
        self.assertRaises(EventBusError, EventBus, self.url, "two words")
        self.assertRaises(EventBusError, EventBus, self.url, grace=-1)
        for delay in -1, float("nan"), "5", timedelta(days=4):
            self.assertRaises(InvalidEvent, self.make_bus().publish_async, Event("like"), delay=delay)

    def test_unreachable_broker_is_named(self):
        self.patch(backend, "TIMEOUT_SECONDS", 0.3)
        port = free_port()
        self.url = f"rocketmq://127.0.0.1:{port}"
        bus = self.make_bus()
        self.record(bus, "like")
        self.assertIn(str(port), str(self.assertRaises(BackendError, bus.publish, Event("like"))))
        self.assertRaises(BackendError, bus.startService)
        self.assertFalse(bus.running)

    def test_send_that_the_broker_could_not_sync_is_not_reported_as_stored(self):
        sent = ChannelFuture()
        sent.set_result(SimpleNamespace(status=SendStatus.FLUSH_DISK_TIMEOUT))
        self.patch(Producer, "send_async", lambda producer, message, order_key: sent)
        error = self.assertRaises(BackendError, self.make_bus().publish, Event("like"))
        self.assertIn("FLUSH_DISK_TIMEOUT", str(error))

    def test_retry_that_the_broker_could_not_replicate_is_stored_once(self):
        bus, runs = self.make_bus(retries=2), []
        bus.handler("like", name="fail")(lambda event: runs.append(event) or 1 / 0)
        bus.publish(Event("like"))
        with mock.patch.dict(STORED, {0: SendStatus.REPLICA_NOT_AVAILABLE}):
            bus.drain(PATIENCE)
        self.assertEqual((len(runs), len(bus.dead_letters())), (3, 1))

    def test_handler_added_to_a_running_bus_starts_at_once(self):
        with self.make_bus() as bus:
            bus.publish(Event("like", 1))
            seen = self.record(bus, "like")
            wait_until(lambda: seen, "the handler")

    def test_closed_bus_leaves_no_thread(self):
        before = set(threading.enumerate())
        with self.make_bus() as bus:
            self.record(bus, "like")

            @bus.handler("like")
            async def other(event):
                pass

            bus.publish(Event("like"))
            bus.drain(PATIENCE)
        wait_until(lambda: set(threading.enumerate()) <= before, "the bus's threads to end")

    def test_drain_runs_handlers_only_while_it_lasts_and_only_if_allowed(self):
        bus = self.make_bus()
        seen = self.record(bus, "like")
        bus.publish(Event("like", 1))
        bus.drain(PATIENCE)
        bus.publish(Event("like", 2))
        self.assertRaises(DrainTimeout, bus.drain, 0.2, run_handlers=False)
        self.assertEqual(seen, [1])

    async def test_as_a_twisted_service(self):
        bus, parent = self.make_bus(), MultiService()
        seen = self.record(bus, "like")
        verifyObject(IService, bus)
        bus.setServiceParent(parent)
        parent.startService()
        await bus.publish_async(Event("like", 1))
        await bus.drain_async(PATIENCE, run_handlers=False)
        await parent.stopService()
        self.assertEqual((seen, bool(bus.running)), ([1], False))

    def test_a_cancelled_async_with_leaves_nothing_running(self):
        bus, gate = self.make_bus(), self.make_gate()
        start, close, closed = bus.start, bus.close, threading.Event()
        bus.start = lambda loop: gate.wait() and start(loop=loop)
        bus.close = lambda: (close(), closed.set())
        self.assertRaises(TimeoutError, asyncio.run, asyncio.wait_for(bus.__aenter__(), 0.01))
        gate.set()
        self.assertTrue(closed.wait(PATIENCE))
        self.assertIsNone(bus._worker)

    def test_async_with_runs_async_handlers_on_the_applications_loop(self):
        bus, loops = self.make_bus(), []

        @bus.handler("like")
        async def note_loop(event):
            loops.append(asyncio.get_running_loop())

        async def application():
            async with bus:
                await bus.publish_async(Event("like"))
                self.assertIn("drain_async", str(self.assertRaises(EventBusError, bus.drain)))
                await bus.drain_async(PATIENCE)
            return asyncio.get_running_loop()

        loop = asyncio.run(application())
        self.assertEqual(loops, [loop])
