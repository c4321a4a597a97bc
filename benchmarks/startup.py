"""How soon an empty `twistd -n qmesh` serves, and its private memory, beside RabbitMQ: `python -m benchmarks.startup`.

qmesh has every listener open and counts as started once all are bound. RabbitMQ counts once its AMQP port accepts.
With `--checkout FOLDER`, the peer is that checkout of qmesh, on this Python with its packages.
"""

import contextlib
import functools
import tempfile
import time
from pathlib import Path

from benchmarks.amqp_load import Connection
from benchmarks.checkouts import HERE
from benchmarks.measure import Bar, Result, alternate, parser_for, report, wait_until_quiet
from tests.support.processes import wait_until
from tests.support.rabbitmq import RabbitMQ
from tests.support.server import QmeshProcess

SHARE_MAX = 0.2
MIB_MAX = 60


def measure(kind):
    with contextlib.closing(kind()) as server:
        started = time.perf_counter()
        server.launch()
        if isinstance(server, QmeshProcess):
            wait_until(lambda: " is ready" in server.log, "the server to be ready", interval=0.002)
        server.wait_for_port(server.amqp_port)
        figures = {"seconds": time.perf_counter() - started, "cpu_seconds": server.cpu_seconds()}
        server.wait_until_ready()
        wait_until_quiet(server.pid)
        figures["mib"] = server.private_mib()
        Connection(server.amqp_port).close()
        return figures | {"mib_after_a_login": server.private_mib()}


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--checkout", type=Path, help="the root of another checkout, which this one must keep up with")
    options = parser.parse_args(arguments)
    if options.checkout and not (options.checkout / "qmesh" / "__init__.py").exists():
        parser.error(f"{options.checkout} is not a checkout of qmesh")
    peer = "that checkout" if options.checkout else "RabbitMQ"
    with tempfile.TemporaryDirectory() as cache:

        def compiled(root):
            environment = {"PYTHONPATH": str(root.absolute()), "PYTHONPYCACHEPREFIX": cache}
            measure(kind := functools.partial(QmeshProcess, env=environment))
            return kind

        kinds = {"qmesh": compiled(HERE), peer: compiled(options.checkout) if options.checkout else RabbitMQ}
        table = alternate({name: functools.partial(measure, kind) for name, kind in kinds.items()}, options.rounds)
    ours, theirs = table.values()
    share_max = 1 if options.checkout else SHARE_MAX
    bars = [
        Bar("Time to start", ours["seconds"] / theirs["seconds"], at_most=share_max, peer=peer),
        Bar("Private MiB when empty", ours["mib"], at_most=MIB_MAX),
    ]
    yield Result("startup", "an empty broker in a new folder", table, bars)


if __name__ == "__main__":
    report(results())
