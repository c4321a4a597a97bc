"""The versions of AMQP beside each other, under the same load on one qmesh.

After one run each to warm up, the versions take turns, and each figure is the median of its runs.
"""

import functools

from benchmarks import amqp010_load, amqp10_load, workloads
from benchmarks.measure import Bar, Result, alternate, parser_for, report
from benchmarks.workloads import WORKLOADS, Target
from tests.support.server import QmeshProcess

BASELINE = "0-9-1"
OTHERS = {"0-10": amqp010_load, "1.0": amqp10_load}


def measure(version, load, target):
    if version == BASELINE:
        return workloads.measure(load, target)
    (queue,), clients = target.declare(1), OTHERS[version]
    publisher, consumer = clients.Publisher(target.port, queue, load.size, load.headers), clients.Consumer(target.port)
    consumer.subscribe(queue, load.prefetch, publisher.filler)
    figures = workloads.run(load, target.server, [publisher], [consumer])
    target.delete([queue])
    return figures


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("workload", nargs="?", default="1k", choices=["100b", "100b-headers", "1k", "1k-headers"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    options = parser.parse_args(arguments)
    load = WORKLOADS[options.workload].scaled(options.scale)

    with QmeshProcess() as qmesh:
        target = Target(qmesh, qmesh.amqp_port)
        for version in (BASELINE, *OTHERS):
            measure(version, load.scaled(0.25), target)
        runs = {version: functools.partial(measure, version, load, target) for version in (BASELINE, *OTHERS)}
        table = alternate(runs, options.rounds)

    ratios = {version: table[version]["per_cpu_s"] / table[BASELINE]["per_cpu_s"] for version in OTHERS}
    bars = [Bar(f"AMQP {version} as a share of {BASELINE}", ratio, at_least=0.5) for version, ratio in ratios.items()]
    yield Result("versions", f"{load.about}, {load.count:,} messages", table, bars)


if __name__ == "__main__":
    report(results())
