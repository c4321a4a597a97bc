"""qmesh beside Apache RocketMQ, under the same Java client.

Each message is sent, acknowledged and, at the same time, consumed by a push consumer. qmesh has default settings, so it
answers a send only after its sync, as Apache does with SYNC_FLUSH; ASYNC_FLUSH is Apache's default. The JVMs have their
optimising compiler and are warmed first. Then the brokers take turns, and each figure is the median of its runs.
`per_cpu_s`, messages per second of the broker's CPU time, is the figure that holds on a noisy machine. It includes
qmesh's name server, which is in the same process, and leaves out Apache's. qmesh indexes keys some time after a send,
and so mostly between its runs. The last row counts that too, as the total of all runs.
"""

import contextlib
import functools
import time

from benchmarks.measure import Bar, Result, alternate, parser_for, report, wait_until_quiet
from benchmarks.rocketmq_load import JavaLoad
from tests.support.apache_rocketmq import apache_rocketmq
from tests.support.server import QmeshProcess

TOPIC = "load"
INDEX_DELAY_SECONDS = 22
BARS = {"SYNC_FLUSH": 2, "ASYNC_FLUSH": None}
# Apache's own start script uses G1. The log files are of the default size, so that it needn't keep making new ones.
APACHE = {"heap": "2g", "options": ("-Xms2g", "-XX:+UseG1GC"), "mappedFileSizeCommitLog": 2**30}


def results(arguments=None):
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("--count", type=int, default=50_000, help="messages in a run")
    parser.add_argument("--warm-up", type=int, default=900_000, help="messages for each JVM before the first run")
    parser.add_argument("--size", type=int, default=1024, help="bytes in a body")
    parser.add_argument("--in-flight", type=int, default=256, help="sends that may wait for an answer")
    parser.add_argument("--style", choices=["async", "sync"], default="async", help="sync takes a thread for each send")
    load = parser.parse_args(arguments)

    with contextlib.ExitStack() as stack:
        qmesh = stack.enter_context(QmeshProcess(off=["amqp"]))
        targets = {"qmesh": (qmesh.nameserver_address, qmesh.pid)}
        for flush in BARS:
            name_server, broker = stack.enter_context(apache_rocketmq(flushDiskType=flush, **APACHE))
            targets[f"Apache {flush}"] = (name_server.address, broker.pid)
        client = stack.enter_context(JavaLoad(qmesh.nameserver_address))

        def run(name, count):
            name_server, pid = targets[name]
            shape = {"size": load.size, "in_flight": load.in_flight, "style": load.style}
            return client.run("both", name_server, TOPIC, count, pid=pid, **shape)

        for name in targets:
            run(name, 1)  # Creates the topic and starts its consumer.
            run(name, min(load.warm_up, 20_000) if name == "qmesh" else load.warm_up)
        before = _cpu_seconds_once_indexed(qmesh)
        table = alternate({name: functools.partial(run, name, load.count) for name in targets}, load.rounds)
        in_all = load.count * load.rounds / (_cpu_seconds_once_indexed(qmesh) - before)
        table["qmesh, with its key index"] = {"per_cpu_s": in_all}

    bars = []
    for flush, at_least in BARS.items():
        ratio = table["qmesh"]["per_cpu_s"] / table[f"Apache {flush}"]["per_cpu_s"]
        bars.append(Bar(f"RocketMQ's Java client, {load.size:,} B", ratio, at_least=at_least, peer=f"Apache {flush}"))
    yield Result("rocketmq", ", ".join(f"{name} {value}" for name, value in vars(load).items()), table, bars)


def _cpu_seconds_once_indexed(qmesh):
    time.sleep(INDEX_DELAY_SECONDS)
    wait_until_quiet(qmesh.pid, patience=60)
    return qmesh.cpu_seconds()


if __name__ == "__main__":
    report(results())
