import asyncio
import threading

from twisted.internet.defer import Deferred

from qmesh import net
from tests.net.support import PATIENCE, NetTestCase


class FutureTests(NetTestCase):
    def test_neither_a_timeout_nor_cancel_stops_the_operation(self):
        loop = self.make_loop()
        release = self.block(loop)
        future = loop.submit(int, "7")
        self.assertRaises(TimeoutError, future.result, 0)
        self.assertFalse(future.cancel())
        release.set()
        self.assertEqual(future.result(PATIENCE), 7)

    def test_blocking_on_a_loop_raises(self):
        loop = self.make_loop()
        for wait in (net.ChannelFuture().result, net.ChannelFuture().exception, self.group.shutdown):
            self.assertIsInstance(loop.submit(wait).exception(PATIENCE), net.BlockingCallError)
        done = loop.submit(int, "1")
        self.assertEqual(loop.submit(done.result).result(PATIENCE), 1)

    async def test_await_under_twisted_resumes_on_the_reactor(self):
        loop, here = self.make_loop(), threading.current_thread()
        release = self.block(loop)
        deferred = loop.submit(int, "7").as_deferred()
        self.assertIsInstance(deferred, Deferred)
        release.set()
        self.assertEqual((await deferred, threading.current_thread()), (7, here))
        with self.assertRaises(ValueError):
            await loop.submit(int, "x")

    def test_await_on_a_loop_resumes_on_that_loop(self):
        loop, awaited, outcome = self.make_loop(), net.ChannelFuture(), net.ChannelFuture()

        async def wait():
            outcome.set_result((await awaited, net.current_loop()))

        loop.submit(Deferred.fromCoroutine, wait()).result(PATIENCE)
        awaited.set_result(7)
        self.assertEqual(outcome.result(PATIENCE), (7, loop))

    def test_await_under_asyncio(self):
        loop = self.make_loop()

        async def main():
            release = self.block(loop)
            future = loop.submit(int, "7")
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(future.as_asyncio(), 0)
            asyncio.get_running_loop().call_soon(release.set)
            value = await future
            with self.assertRaises(ValueError):
                await loop.submit(int, "x").as_asyncio()
            return value

        self.assertEqual(net.ChannelFuture.in_thread("asyncio", asyncio.run, main()).result(PATIENCE), 7)

    def test_all_done_waits_for_failures_too(self):
        futures = [net.ChannelFuture() for _ in range(5000)]
        combined = net.ChannelFuture.all_done(futures)
        for future in futures[1:]:
            future.set_result(None)
        self.assertFalse(combined.done())
        futures[0].set_exception(KeyError())
        self.assertIsNone(combined.result(0))
