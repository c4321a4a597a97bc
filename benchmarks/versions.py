"""The versions of AMQP beside each other, under the same load on one qmesh.

Messages are persistent, confirmed, and acknowledged one by one. After one run each to warm up, the versions take turns,
and each figure is the median of its runs. `per_cpu_s`, messages per second of the broker's CPU time, is the figure that
holds on a noisy machine.
"""

import argparse
import functools

from benchmarks import amqp010_load, amqp10_load, amqp_load
from benchmarks.amqp import WARM_UP_MESSAGES
from benchmarks.measure import alternate, print_table
from tests.support.server import QmeshProcess

BASELINE = "0-9-1"
LOADS = {
    BASELINE: amqp_load.measure,
    "0-10": amqp010_load.measure,
    "1.0": amqp10_load.measure,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each version")
    amqp_load.add_load_options(parser)
    load = parser.parse_args()
    warm_up = argparse.Namespace(**vars(load) | {"count": min(load.count, WARM_UP_MESSAGES)})

    with QmeshProcess() as qmesh:
        for measure in LOADS.values():
            measure(warm_up, qmesh.amqp_port, qmesh.pid)
        runs = {name: functools.partial(measure, load, qmesh.amqp_port, qmesh.pid) for name, measure in LOADS.items()}
        results = alternate(runs, load.rounds)

    print(", ".join(f"{name} {value}" for name, value in vars(load).items()), end="\n\n")
    print_table(results)
    print()
    baseline = results.pop(BASELINE)["per_cpu_s"]
    for name, figures in results.items():
        ratio = figures["per_cpu_s"] / baseline
        print(f"{name} carries {ratio:.2f} times the messages per broker CPU-second of {BASELINE}")


if __name__ == "__main__":
    main()
