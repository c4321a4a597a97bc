"""`--workers 2` against 1, with and without TLS: `python -m benchmarks.workers [--python FREE_THREADED_PYTHON]`.

That interpreter must have qmesh's dependencies. Four publishers and four consumers use four queues, so that both loops
have work. The load takes most of a core, so a second loop can show its worth only where there are three or more.
"""

import contextlib
import functools
import sys

import attrs

from benchmarks import workloads
from benchmarks.measure import Bar, Result, alternate, parser_for, report
from benchmarks.servers import ROOT, TlsQmesh
from benchmarks.workloads import MAIN, Target
from tests.support.processes import run

LOAD = attrs.evolve(MAIN, publishers=4, consumers=4, queues=4, window=250, prefetch=250)
TWISTD = ("-c", "from twisted.scripts.twistd import run; run()")


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    options = parser.parse_args(arguments)
    load = LOAD.scaled(options.scale)

    with contextlib.ExitStack() as stack:
        targets = {}
        for count in (1, 2):
            server = TlsQmesh(f"--workers={count}", env={"PYTHONPATH": ROOT})
            server.command[:1] = [options.python, *TWISTD]
            stack.enter_context(server)
            targets[f"plain, {count}"] = Target(server, server.amqp_port)
            targets[f"TLS, {count}"] = Target(server, server.tls_port, tls=server.tls)
        for target in targets.values():
            workloads.measure(load.scaled(0.1), target)
        runs = {name: functools.partial(workloads.measure, load, target) for name, target in targets.items()}
        table = alternate(runs, options.rounds)

    bars = [
        Bar(f"Two workers to one, {kind}, {meaning}", table[f"{kind}, 2"][figure] / table[f"{kind}, 1"][figure])
        for kind in ("plain", "TLS")
        for figure, meaning in [("per_s", "per second"), ("per_cpu_s", "per CPU-second")]
    ]
    yield Result("workers", run(options.python, "-VV").strip(), table, bars)


if __name__ == "__main__":
    report(results())
