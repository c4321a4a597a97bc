"""What the client costs: `python -m benchmarks.client`.

First, 1 KiB messages per second of the client's own CPU time, beside Apache's Java client. Both use the same qmesh
server, and keep the same number of sends open. Both run on their defaults, so qmesh's merges waiting sends into batches
and Java's doesn't. Then the latency of `vm://`, alone and beside a busy thread.
"""

import contextlib
import itertools
import os
import statistics
import tempfile
import threading
import time

from benchmarks.measure import Bar, Result, alternate, parser_for, report
from benchmarks.rocketmq_load import JavaLoad
from qmesh.client import Admin, Message, Producer, PullConsumer, PushConsumer
from tests.support.server import QmeshProcess

BODY = os.urandom(1024)
IN_FLIGHT = 1024
SENDS_PER_CPU_SECOND_BAR = 30_000


def rates(count, work):
    cpu, start = time.process_time(), time.perf_counter()
    work()
    return {"per_s": count / (time.perf_counter() - start), "per_cpu_s": count / (time.process_time() - cpu)}


def send(producer, topic, count, **ordering):
    outcomes = []

    def work():
        for _ in range(count):
            sent = producer.send_async(Message(topic, BODY), **ordering)
            sent.add_done_callback(lambda done: outcomes.append(done.exception()))
        producer.flush()

    figures = rates(count, work)
    assert outcomes == [None] * count, set(outcomes)
    return figures


def push(url, topic, count):
    seen, finished = itertools.count(1), threading.Event()

    def work():
        with PushConsumer(url, group=f"push-{topic}", topics={topic: "*"}, handler=note):
            assert finished.wait(120)

    def note(message):
        if message.body and next(seen) == count:
            finished.set()

    return rates(count, work)


def pull(url, topic, count):
    def work():
        with PullConsumer(url, group=f"pull-{topic}", topics={topic: "*"}) as consumer:
            left = count
            while left:
                messages = consumer.poll(120)
                assert messages and all(message.body for message in messages)
                left -= len(messages)
            consumer.commit()

    return rates(count, work)


def throughput(count, rounds):
    with (
        QmeshProcess(off=["amqp"]) as server,
        JavaLoad(server.nameserver_address) as java,
        Admin(server.rocketmq_url) as admin,
        Producer(server.rocketmq_url, timeout=60, pending_max=IN_FLIGHT) as producer,
    ):
        url, topics = server.rocketmq_url, []

        def new_topic():
            topics.append(f"load-{len(topics)}")
            admin.create_topic(topics[-1]).result()
            return topics[-1]

        def java_run(work, topic):
            return java.run(work, server.nameserver_address, topic, count, in_flight=IN_FLIGHT)

        contenders = {
            "qmesh, async send": lambda: send(producer, new_topic(), count),
            "qmesh, push consumer": lambda: push(url, topics[-1], count),
            "qmesh, pull consumer": lambda: pull(url, topics[-1], count),
            "qmesh, async send with one order key": lambda: send(producer, new_topic(), count, order_key="k"),
            "Java, async send": lambda: java_run("send", new_topic()),
            "Java, push consumer": lambda: java_run("consume", topics[-1]),
        }
        for _ in range(4):  # Lets the JIT warm up.
            java_run("send", new_topic())
            java_run("consume", topics[-1])
        return alternate(contenders, rounds)


@contextlib.contextmanager
def busy_thread():
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            sum(range(100))

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def latency(data, surroundings, seconds):
    """The time until a send returns, and until a consumer that was waiting has the message."""
    url = f"vm://latency?data={data}"
    acknowledged, delivered = [], []
    with Producer(url, timeout=60) as producer, PullConsumer(url, group="g", topics={"t": "*"}) as consumer:
        producer.send(Message("t", BODY))
        consumer.poll(60)
        with surroundings:
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                producer.send(Message("t", BODY))
                acknowledged.append(time.perf_counter() - start)
                assert len(consumer.poll(60)) == 1
                delivered.append(time.perf_counter() - start)
    return {
        f"{name} p{percent} ms": 1000 * statistics.quantiles(times, n=100, method="inclusive")[percent - 1]
        for name, times in [("send", acknowledged), ("delivery", delivered)]
        for percent in (50, 99)
    }


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--count", type=int, default=50_000, help="messages in each run")
    parser.add_argument("--seconds", type=float, default=4, help="for each latency run")
    options = parser.parse_args(arguments)

    table = throughput(options.count, options.rounds)
    ours, java = (table[f"{client}, async send"]["per_cpu_s"] for client in ("qmesh", "Java"))
    bars = [
        Bar("The client's sends per CPU-second", ours, at_least=SENDS_PER_CPU_SECOND_BAR),
        Bar("The RocketMQ client's sends", ours / java, peer="Apache's Java client"),
    ]
    yield Result("client", "1 KiB, by the client's own CPU time", table, bars)

    latencies = {}
    for store, (host, surroundings) in itertools.product(
        ["disk", "memory"], [("idle", contextlib.nullcontext), ("busy", busy_thread)]
    ):
        with tempfile.TemporaryDirectory(prefix="qmesh-benchmark-") as folder:
            data = folder if store == "disk" else store
            latencies[f"vm:// on {store}, {host} host"] = latency(data, surroundings(), options.seconds)
    yield Result("client.latency", "one send at a time", latencies)


if __name__ == "__main__":
    report(results())
