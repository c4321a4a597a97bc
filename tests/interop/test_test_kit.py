import time

from proton import Message
from proton.utils import BlockingConnection

from qmesh import amqp_connect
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
