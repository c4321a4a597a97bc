"""qmesh beside RabbitMQ's classic and quorum queues, under the same load.

Both brokers run with default settings, on loopback, in temporary folders. Messages are persistent, confirmed and
acknowledged one by one. After one run each to warm up, the three take turns, and each figure is the median of its runs.
`per_cpu_s`, messages per second of the broker's CPU time, is the figure that holds on a noisy machine.
"""

import argparse
import functools

from benchmarks import amqp_load
from benchmarks.measure import alternate, print_table
from tests.support.rabbitmq import RabbitMQ
from tests.support.server import QmeshProcess

WARM_UP_MESSAGES = 20_000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each broker")
    amqp_load.add_load_options(parser)
    load = parser.parse_args()
    warm_up = argparse.Namespace(**vars(load) | {"count": min(load.count, WARM_UP_MESSAGES)})

    with QmeshProcess() as qmesh, RabbitMQ() as rabbitmq:
        targets = {
            "qmesh": (qmesh.amqp_port, qmesh.pid, None),
            "RabbitMQ classic": (rabbitmq.amqp_port, rabbitmq.pid, "classic"),
            "RabbitMQ quorum": (rabbitmq.amqp_port, rabbitmq.pid, "quorum"),
        }
        for target in targets.values():
            amqp_load.measure(warm_up, *target)
        runs = {name: functools.partial(amqp_load.measure, load, *target) for name, target in targets.items()}
        results = alternate(runs, load.rounds)

    print(", ".join(f"{name} {value}" for name, value in vars(load).items()), end="\n\n")
    print_table(results)
    print()
    ours = results.pop("qmesh")
    for figure, meaning in [("per_cpu_s", "per broker CPU-second"), ("per_s", "per second")]:
        best = max(results, key=lambda name: results[name][figure])
        print(f"qmesh carries {ours[figure] / results[best][figure]:.2f} times the messages {meaning} of {best}")


if __name__ == "__main__":
    main()
