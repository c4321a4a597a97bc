"""No-op events per second with one worker process: `python -m benchmarks.events`.

"handled/s" is a worker clearing a backlog. "end to end/s" has a publisher and the worker running together, from the
first publish to the last handler. "published/s" is one caller that waits for each event to be stored.
"""

import contextlib
import functools
import re
import sys
import time
import uuid

from celery import Celery

from benchmarks.measure import Bar, Result, alternate, parser_for, report
from benchmarks.servers import ROOT
from qmesh.events import Event, EventBus
from tests.events.workers import twistd
from tests.support.processes import ServerProcess
from tests.support.rabbitmq import RabbitMQ
from tests.support.redis import RedisServer
from tests.support.server import QmeshProcess

CELERY = "Celery on RabbitMQ"
CELERY_WORKER = [sys.executable, "-m", "celery", "--app", "benchmarks.events.on_celery", "worker", "--pool", "solo"]
CELERY_WORKER += ["--concurrency", "1", "--without-gossip", "--without-mingle", "--without-heartbeat"]
ONE_BY_ONE = 500
TIMES_CELERY_MIN = 3


def run_bus(url, batch):
    queue = uuid.uuid4().hex

    def publish_one():
        bus.publish(Event("like", 1, 2, {"post": 7}))

    def publish_many(count):
        for stored in [bus.publish_async(Event("like", 1, 2, {"post": 7})) for _ in range(count)]:
            stored.result()

    with contextlib.closing(EventBus(url, queue)) as bus:
        command = twistd("qmesh-worker", "benchmarks.events.on_bus:bus")
        return measure(command, url, queue, batch, publish_one, publish_many)


def run_celery(url, batch):
    queue = uuid.uuid4().hex

    def send(app, count):
        with app.producer_or_acquire() as producer:
            for _ in range(count):
                app.send_task("like", (1, 2, {"post": 7}), queue=queue, producer=producer, ignore_result=True)

    with Celery(broker=url) as unconfirmed, Celery(broker=url) as confirmed:
        confirmed.conf.broker_transport_options = {"confirm_publish": True}
        publish_one, publish_many = functools.partial(send, confirmed, 1), functools.partial(send, unconfirmed)
        return measure(CELERY_WORKER, url, queue, batch, publish_one, publish_many)


def measure(command, url, queue, batch, publish_one, publish_many):
    def time_of(count):
        while not (found := re.search(rf"handled {count} at ([\d.]+);", worker.log)):
            if not worker.running or time.time() > started + 120:
                raise RuntimeError(f"the worker did not handle {count} events:\n{worker.log}")
            time.sleep(0.1)
        return float(found[1])

    publish_one()
    started = time.time()
    for _ in range(ONE_BY_ONE):
        publish_one()
    published = ONE_BY_ONE / (time.time() - started)
    publish_many(batch - ONE_BY_ONE - 1)

    with ServerProcess(command, env={"PYTHONPATH": ROOT, "BROKER_URL": url, "QUEUE": queue, "BATCH": batch}) as worker:
        handled = (batch - 1) / (time_of(batch) - time_of(1))
        started = time.time()
        publish_many(batch)
        end_to_end = batch / (time_of(2 * batch) - started)
    return {"handled/s": handled, "end to end/s": end_to_end, "published/s": published}


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--events", type=int, default=30_000, help="in a batch, at least 2,004; Celery gets a quarter")
    options = parser.parse_args(arguments)
    with RabbitMQ() as rabbitmq, QmeshProcess(off=["amqp"]) as qmesh, RedisServer() as redis:
        contenders = {
            CELERY: lambda: run_celery(rabbitmq.amqp_url, options.events // 4),
            "bus on qmesh": lambda: run_bus(qmesh.rocketmq_url, options.events),
            "bus on Redis": lambda: run_bus(redis.url, options.events),
        }
        table = alternate(contenders, options.rounds)
    ratios = {name: row["handled/s"] / table[CELERY]["handled/s"] for name, row in table.items() if name != CELERY}
    bars = [Bar(f"Events, {name}", ratio, at_least=TIMES_CELERY_MIN, peer="Celery") for name, ratio in ratios.items()]
    yield Result("events", "no-op events with one worker process", table, bars)


if __name__ == "__main__":
    report(results())
