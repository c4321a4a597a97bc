"""Runners and the worker, on a back end that only records what it is told."""

import asyncio
import queue
import sys
import threading
from unittest import mock

from zope.interface import implementer

from qmesh.events import BackendError, Event, EventBusError, codec, current_event, runners
from qmesh.events.envelopes import EventDelivery
from qmesh.events.handlers import Handler, Policy
from qmesh.events.interfaces import IBackendConsumer
from qmesh.events.worker import Worker
from qmesh.net import ChannelFuture
from qmesh.testing import TestCase
from tests.support.processes import PATIENCE, wait_until


@implementer(IBackendConsumer)
class Recorder:
    """The part of a back end that a worker uses, and its one consumer."""

    def __init__(self):
        self.calls = queue.Queue()
        self.refusals = 0
        self.counts = {}

    def subscribe(self, handler, types, concurrency):
        return self

    def store(self, envelope, delay):
        return self._write("retry", envelope.handler, envelope.failures, delay)

    def dead_letter(self, envelope, error):
        return self._write("dead_letter", envelope.failures, error.splitlines()[-1])

    def get_crash_count(self, key):
        return self.counts.get(key, 0)

    def set_crash_count(self, key, count):
        self.counts[key] = count

    def _write(self, *call):
        stored = ChannelFuture()
        if self.refusals:
            self.refusals -= 1
            self.calls.put(("refused",))
            stored.set_exception(BackendError("down"))
        else:
            self.calls.put(call)
            stored.set_result(None)
        return stored

    def start(self, deliver):
        self.deliver = deliver

    def holds(self, delivery):
        return delivery.receipt != "moved"

    def finish(self, delivery):
        self.calls.put(("finish", delivery.receipt))

    def pause(self):
        pass

    def close(self):
        self.calls.put(("close",))


class RunnerCases:
    """`self.shape` turns a test's handler into the kind under test."""

    def run_handler(self, function, concurrency=1, *, shape=None):
        self.backend = Recorder()
        self.worker = Worker(self.backend)
        self.addCleanup(lambda: self.worker and self.worker.stop(PATIENCE))
        policy = Policy(retries=2, backoff=5, concurrency=concurrency)
        self.worker.run([Handler.build("mail", ["like"], (shape or self.shape)(function), policy)])

    def stop(self, grace):
        worker, self.worker = self.worker, None
        worker.stop(grace)

    def deliver(self, *actors, failures=0, suspects=False):
        self.backend.deliver(
            [
                EventDelivery(
                    "like", codec.encode(Event("like", each, id=each)), failures, each, each if suspects else None
                )
                for each in actors
            ]
        )

    def expect(self, *calls):
        self.assertEqual([self.backend.calls.get(timeout=PATIENCE) for _ in calls], list(calls))

    def test_failure_is_stored_before_the_delivery_is_finished(self):
        self.run_handler(lambda event: 1 / 0)
        with self.assertLogs("qmesh.events") as logs:
            self.deliver("a", failures=1)
            self.expect(("retry", "mail", 2, 10), ("finish", "a"))
        self.assertIn("mail failed on like 'a', attempt 2; next in 10 s", "".join(logs.output))
        self.deliver("b", failures=2)
        self.expect(("dead_letter", 3, "ZeroDivisionError: division by zero"), ("finish", "b"))

    def test_failure_that_cannot_be_stored_is_offered_again(self):
        self.patch(runners, "STORE_AGAIN_SECONDS", 0)
        self.run_handler(lambda event: 1 / 0)
        self.backend.refusals = 2
        self.deliver("a")
        self.expect(("refused",), ("refused",), ("retry", "mail", 1, 5), ("finish", "a"))

    def test_failure_that_was_never_stored_is_left_unfinished(self):
        self.patch(runners, "STORE_AGAIN_SECONDS", PATIENCE)
        self.run_handler(lambda event: 1 / 0)
        self.backend.refusals = 1
        self.deliver("a")
        self.expect(("refused",))
        self.stop(0)
        self.expect(("close",))

    def test_exit_and_cancellation_are_failures_like_any_other(self):
        def handler(event):
            if event.actor == "cancel":
                raise asyncio.CancelledError
            if event.actor == "exit":
                sys.exit()

        self.run_handler(handler)
        self.deliver("exit", "cancel", "fine")
        retry = "retry", "mail", 1, 5
        self.expect(retry, ("finish", "exit"), retry, ("finish", "cancel"), ("finish", "fine"))

    def test_suspect_is_counted_while_it_runs_and_buried_after_three_crashes(self):
        counts = []
        self.run_handler(lambda event: counts.append(self.backend.counts[event.actor]))
        self.backend.counts.update(twice=2, thrice=3)
        self.deliver("never", "twice", "thrice", suspects=True)
        self.expect(("finish", "never"), ("finish", "twice"), ("dead_letter", 1, mock.ANY), ("finish", "thrice"))
        self.assertEqual((counts, self.backend.counts), ([1, 3], {"never": 0, "twice": 0, "thrice": 3}))

    def test_event_that_moved_to_another_worker_is_not_started(self):
        seen = []
        self.run_handler(lambda event: seen.append(current_event().actor))
        self.deliver("moved", "ours")
        self.expect(("finish", "ours"))
        self.assertEqual(seen, ["ours"])
        self.assertRaises(EventBusError, current_event)


class PlainHandlerTests(RunnerCases, TestCase):
    def shape(self, function):
        return function

    def test_suspects_with_a_crash_run_alone_and_stopping_is_no_crash(self):
        started, gate = queue.Queue(), threading.Event()
        self.addCleanup(gate.set)
        self.run_handler(lambda event: (started.put(event.actor), event.actor == "a" and gate.wait()), concurrency=3)
        self.backend.counts.update(a=1, b=1)
        self.deliver("a", suspects=True)
        self.assertEqual(started.get(timeout=PATIENCE), "a")
        self.deliver("b", "c", suspects=True)
        self.expect(("finish", "c"))
        self.stop(0)
        self.assertEqual((list(started.queue), self.backend.counts), (["c"], {"a": 0, "b": 1, "c": 0}))

    def test_pool_is_bounded_and_ends_with_the_worker(self):
        threads, three = set(), threading.Barrier(3)
        self.run_handler(lambda event: (threads.add(threading.current_thread()), three.wait(PATIENCE)), concurrency=3)
        self.deliver(*"a" * 30)
        self.expect(*[("finish", "a")] * 30)
        self.stop(PATIENCE)
        self.assertEqual(len(threads), 3)
        wait_until(lambda: not any(thread.is_alive() for thread in threads), "the threads to end")


class AsyncHandlerTests(RunnerCases, TestCase):
    def shape(self, function):
        async def handler(event):
            await asyncio.sleep(0)
            function(event)

        return handler

    def test_concurrency_is_bounded(self):
        running, peaks, full = set(), [], asyncio.Barrier(50)

        async def handler(event):
            running.add(asyncio.current_task())
            peaks.append(len(running))
            await full.wait()
            running.remove(asyncio.current_task())

        self.run_handler(handler, concurrency=50, shape=lambda same: same)
        self.deliver(*"a" * 200)
        self.expect(*[("finish", "a")] * 200)
        self.assertEqual(max(peaks), 50)

    def test_handler_past_the_grace_period_is_cancelled_and_not_counted_as_failed(self):
        steps = []

        async def handler(event):
            steps.append("started")
            try:
                await asyncio.sleep(PATIENCE)
            finally:
                steps.append("cancelled")

        self.run_handler(handler, shape=lambda same: same)
        self.deliver("a")
        wait_until(lambda: steps, "the handler")
        self.stop(0)
        wait_until(lambda: len(steps) == 2, "its cancellation")
        self.assertEqual(list(self.backend.calls.queue), [("close",)])


class WrappedAsyncHandlerTests(RunnerCases, TestCase):
    """A plain decorator hides that a handler is async, and returns its coroutine."""

    def shape(self, function):
        handler = AsyncHandlerTests.shape(self, function)
        return lambda event: handler(event)
