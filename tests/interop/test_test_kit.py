import time

import pytest
from celery import Celery
from celery.contrib.testing.worker import start_worker
from proton import Message
from proton.utils import BlockingConnection, LinkDetached

from qmesh import amqp_connect
from qmesh.testing import TemporaryBroker
from tests.support.manual import assert_pass_under_pytest, examples, needs_celery


def test_the_manuals_celery_example(tmp_path):
    assert_pass_under_pytest(examples(needs_celery), tmp_path)


def test_protons_expiry_time_is_taken_by_its_own_clock(qmesh_broker):
    with amqp_connect(qmesh_broker.vm_url) as connection:
        connection.declare_queue("jobs")
    qmesh_broker.advance(86_400)
    proton = BlockingConnection(qmesh_broker.amqp_url.removesuffix("/%2F"), timeout=60)
    try:
        proton.create_sender("/queues/jobs").send(Message(b"x", expiry_time=time.time() + 3600))
    finally:
        proton.close()
    qmesh_broker.advance(1800)
    assert [message.body for message in qmesh_broker.queue_messages("jobs")] == [b"x"]
    qmesh_broker.advance(1800)
    assert qmesh_broker.queue_messages("jobs") == []


def test_a_refusal_over_amqp_1_0_is_reported(qmesh_broker):
    proton = BlockingConnection(qmesh_broker.amqp_url.removesuffix("/%2F"), timeout=60)
    try:
        with pytest.raises(LinkDetached):
            proton.create_sender("/queues/jbos")
    finally:
        proton.close()
    assert "refused over AMQP 1.0: \"no queue 'jbos'" in qmesh_broker.describe()


@pytest.fixture(scope="module", params=["solo", "threads"])
def celery(request):
    runs = []
    with TemporaryBroker() as broker, Celery(broker=broker.amqp_url) as app:

        @app.task(bind=True, name="flaky", max_retries=None, shared=False)
        def flaky(task, name, failures=0):
            runs.append((name, broker.now))
            if task.request.retries < failures:
                raise task.retry(countdown=600)

        with start_worker(app, pool=request.param, perform_ping_check=False, use_eventloop=False) as worker:
            broker.attach_celery_worker(worker)
            yield broker, flaky, runs


def test_countdowns_and_retries_run_in_order_at_their_times(celery):
    broker, flaky, runs = celery
    start = broker.now
    flaky.apply_async(("retried", 3))
    flaky.apply_async(("late",), countdown=900)
    flaky.apply_async(("too late",), countdown=2400)
    broker.advance(300)
    assert [name for name, _ in runs] == ["retried"]
    broker.advance(1500)
    minutes = [(name, round((at - start).total_seconds() / 60)) for name, at in runs]
    assert minutes == [("retried", 0), ("retried", 10), ("late", 15), ("retried", 20), ("retried", 30)]
    broker.reset()
    runs.clear()


def test_a_reset_drops_the_tasks_that_a_worker_keeps_and_frees_their_prefetch(celery):
    broker, flaky, runs = celery
    for _ in range(20):
        flaky.apply_async(("old",), countdown=600)
        broker.reset()
    flaky.delay("new")
    broker.advance(86_400)
    assert [name for name, _ in runs] == ["new"]
    runs.clear()
