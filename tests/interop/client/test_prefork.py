"""The children of real prefork servers send with a producer that their parent started."""

import http.client
from pathlib import Path

from celery import Celery

from qmesh import PullConsumer
from tests.client.rocketmq.contract import bodies
from tests.support.processes import LOOPBACK, PATIENCE, ServerProcess, free_port, wait_until
from tests.support.server import SCRIPTS


def server(qmesh, command, *arguments):
    env = {"ROCKETMQ_URL": qmesh.rocketmq_url, "AMQP_URL": qmesh.amqp_url, "PYTHONPATH": Path(__file__).parent}
    return ServerProcess([SCRIPTS / command, *arguments], env=env)


def check_that_two_children_send(qmesh, parent, topic, ask):
    reports = set()
    with PullConsumer(qmesh.rocketmq_url, group=topic, topics={topic: "*"}) as consumer:

        def both_have_sent():
            ask()
            reports.update(bodies(consumer.poll(0.1)))
            return len(reports) >= 2

        wait_until(both_have_sent, "two children")
    pids, client_ids = zip(*map(str.split, reports), strict=True)
    assert len(set(pids)) == len(set(client_ids)) == len(reports)
    assert str(parent.pid) not in pids
    assert parent.stop() == 0
    assert "Traceback" not in parent.log


def test_gunicorn(qmesh):
    port = free_port()

    def ask():
        connection = http.client.HTTPConnection(LOOPBACK, port, timeout=PATIENCE)
        connection.request("GET", "/gunicorn")
        assert connection.getresponse().status == 204
        connection.close()

    flags = ["--preload", "--workers=2", "--max-requests=3", "--no-control-socket", f"--bind={LOOPBACK}:{port}"]
    with server(qmesh, "gunicorn", *flags, "prefork_app:web") as gunicorn:
        gunicorn.wait_for_port(port)
        check_that_two_children_send(qmesh, gunicorn, "gunicorn", ask)


def test_celery(qmesh):
    flags = ["--pool=prefork", "--concurrency=2", "--max-tasks-per-child=3", "--without-mingle", "--without-gossip"]
    worker = server(qmesh, "celery", "-A", "prefork_app:tasks", "worker", *flags)
    with worker, Celery(broker=qmesh.amqp_url) as app:
        check_that_two_children_send(qmesh, worker, "celery", lambda: app.send_task("report", ["celery"]))
