"""Celery's own worker, on classic and quorum queues."""

import time

import celery
import pytest
from celery.exceptions import MaxRetriesExceededError

from tests.interop.amqp.celery_worker import CeleryWorker
from tests.support.processes import PATIENCE


@pytest.fixture(scope="class", params=["stock", "quorum"])
def worker(request, broker):
    with CeleryWorker(broker.amqp_url, request.param) as worker:
        yield worker
        assert worker.stop() == 0, worker.log


@pytest.fixture(scope="class")
def serial_worker(broker):
    with CeleryWorker(broker.amqp_url, "one-at-a-time") as worker:
        yield worker


class TestEachQueueType:
    def test_results_come_back(self, worker):
        results = [worker.send("add", number, number) for number in range(50)]
        assert [result.get(PATIENCE) for result in results] == list(range(0, 100, 2))

    def test_a_chain_hands_its_result_on(self, worker):
        add = worker.app.tasks["add"]
        assert celery.chain(add.s(1, 2), add.s(10), add.s(100), app=worker.app)().get(PATIENCE) == 113

    def test_a_countdown_is_kept(self, worker):
        sent = time.time()
        assert worker.send("note", "later", countdown=3).get(PATIENCE) >= sent + 2.99
        assert worker.notes().count("later") == 1

    def test_a_task_is_retried(self, worker):
        assert worker.send("succeed_on_attempt", 3).get(PATIENCE) == 3

    def test_retries_run_out(self, worker):
        with pytest.raises(MaxRetriesExceededError):
            worker.send("succeed_on_attempt", 99).get(PATIENCE)

    def test_remote_control(self, worker):
        assert worker.ping() == {worker.name: {"ok": "pong"}}

    def test_events_follow_a_task(self, worker):
        seen = []

        def on_event(event):
            if event.get("uuid") == "watched":
                seen.append(event["type"])
                receiver.should_stop = event["type"] == "task-succeeded"

        with worker.app.connection() as connection:
            receiver = worker.app.events.Receiver(connection, handlers={"*": on_event})
            receiver.on_consume_ready = lambda *_, **__: worker.send("add", 1, 1, task_id="watched")
            receiver.capture(timeout=PATIENCE)
        assert seen == ["task-received", "task-started", "task-succeeded"]


class TestPrefetchOfOne:
    def test_higher_priorities_run_first(self, serial_worker):
        worker = serial_worker
        worker.send("wait_for_file", "go")
        worker.wait_for(worker.notes, "the worker to be busy")
        results = [worker.send("note", f"priority {priority}", priority=priority) for priority in (1, 9, 0, 5)]
        with worker.app.connection() as connection:
            channel = connection.channel()
            worker.wait_for(lambda: channel.queue_declare("one-at-a-time", passive=True).message_count == 4, "4 tasks")
        (worker.folder / "go").touch()
        for result in results:
            result.get(PATIENCE)
        assert worker.notes()[1:] == ["priority 9", "priority 5", "priority 1", "priority 0"]

    def test_immediate_tasks_pass_the_delayed_ones_that_the_worker_holds(self, serial_worker):
        """Celery raises the prefetch of its running consumer for each task that it holds back."""
        worker = serial_worker
        before = len(worker.notes())
        delayed = [worker.send("note", f"delayed {number}", countdown=5) for number in range(3)]
        immediate = [worker.send("note", f"immediate {number}") for number in range(10)]
        for result in immediate + delayed:
            result.get(PATIENCE)
        ran = worker.notes()[before:]
        assert ran[:10] == [f"immediate {number}" for number in range(10)]
        assert sorted(ran[10:]) == [f"delayed {number}" for number in range(3)]
