"""How soon an empty `twistd -n qmesh` serves, and its private memory, beside RabbitMQ: `python -m benchmarks.startup`.

qmesh has every listener open and counts as started once all are bound. RabbitMQ counts once its AMQP port accepts.
"""

import contextlib
import functools
import time

from benchmarks.amqp_load import Connection
from benchmarks.measure import Bar, Result, alternate, parser_for, report, wait_until_quiet
from tests.support.rabbitmq import RabbitMQ
from tests.support.server import QmeshProcess

SHARE_MAX = 0.2
MIB_MAX = 60


def measure(kind):
    with contextlib.closing(kind()) as server:
        started = time.perf_counter()
        server.launch()
        if kind is QmeshProcess:
            server.wait_until_ready()
        server.wait_for_port(server.amqp_port)
        figures = {"seconds": time.perf_counter() - started, "cpu_seconds": server.cpu_seconds()}
        server.wait_until_ready()
        wait_until_quiet(server.pid)
        figures["mib"] = server.private_mib()
        Connection(server.amqp_port).close()
        return figures | {"mib_after_a_login": server.private_mib()}


def results(arguments=None):
    options = parser_for(__doc__, rounds=3).parse_args(arguments)
    measure(QmeshProcess)  # The first start compiles the package.
    kinds = {"qmesh": QmeshProcess, "RabbitMQ": RabbitMQ}
    table = alternate({name: functools.partial(measure, kind) for name, kind in kinds.items()}, options.rounds)
    ours, theirs = table.values()
    bars = [
        Bar("Time to start", ours["seconds"] / theirs["seconds"], at_most=SHARE_MAX, peer="RabbitMQ"),
        Bar("Private MiB when empty", ours["mib"], at_most=MIB_MAX),
    ]
    yield Result("startup", "an empty broker in a new folder", table, bars)


if __name__ == "__main__":
    report(results())
