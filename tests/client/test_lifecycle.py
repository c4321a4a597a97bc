import asyncio
import threading

from twisted.application.service import IService
from zope.interface.verify import verifyObject

from qmesh.client import ClientStateError, State
from qmesh.client.lifecycle import Client
from qmesh.net import BlockingCallError
from qmesh.testing import TestCase
from tests.support.processes import wait_until


class Probe(Client):
    def __init__(self, while_opening=lambda: None):
        super().__init__()
        self.while_opening = while_opening
        self.events = []

    def _open(self, resources, wait):
        self.events.append("waits" if wait else "goes on")
        resources.callback(self.events.append, "released")
        self._loop.submit(threading.current_thread).add_done_callback(self.note_thread)
        self.while_opening()

    def note_thread(self, done):
        self.thread = done.result()

    def use(self):
        self._check_running()


class LifecycleTests(TestCase):
    def assert_refused(self, call, text):
        self.assertIn(text, str(self.assertRaises(ClientStateError, call)))

    def test_each_state_explains_itself(self):
        client = Probe()
        self.assert_refused(client.use, "this Probe has not been started")
        with client:
            client.use()
            self.assert_refused(client.start, "running already")
        client.shutdown()
        self.assert_refused(client.use, "has been shut down")
        self.assert_refused(client.start, "has been shut down")
        self.assertEqual(client.events, ["waits", "released"])

    def test_a_failed_start_releases_what_it_took(self):
        client = Probe(lambda: 1 / 0)
        self.assertRaises(ZeroDivisionError, client.start)
        self.assert_refused(client.use, "failed to start")
        self.assertEqual(client.events, ["waits", "released"])
        self.assertFalse(client.thread.is_alive())

    def test_clients_share_one_loop_that_ends_with_the_last(self):
        with Probe() as first:
            with Probe() as second:
                self.assertRaises(BlockingCallError, second._loop.submit(second.shutdown).result)
            self.assertIs(first.thread, second.thread)
            self.assertTrue(first.thread.is_alive())
        self.assertFalse(first.thread.is_alive())

    async def test_as_a_service(self):
        client = Probe()
        verifyObject(IService, client)
        client.startService()
        self.assertTrue(client.running)
        await client.stopService()
        self.assertEqual((client.running, client.events), (False, ["goes on", "released"]))

    async def test_async_with_under_twisted(self):
        async with Probe() as client:
            client.use()
        self.assertIs(client.state, State.SHUT_DOWN)

    def test_a_cancelled_async_with_leaves_nothing_running(self):
        gate = threading.Event()
        client = Probe(gate.wait)
        self.assertRaises(TimeoutError, asyncio.run, asyncio.wait_for(client.__aenter__(), 0.01))
        gate.set()
        wait_until(lambda: "released" in client.events, "the start to be undone")
        client.shutdown()
