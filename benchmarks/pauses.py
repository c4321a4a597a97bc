"""The garbage collector's pauses in a server with a deep backlog: `python -m benchmarks.pauses`.

One queue is filled with messages of 100 bytes. The main workload then runs beside it, and last it is drained.
"""

import sys
from pathlib import Path

import attrs

from benchmarks import workloads
from benchmarks.measure import Bar, Result, parser_for, report
from benchmarks.workloads import MAIN, WORKLOADS, Target
from tests.support.server import QmeshProcess

PAUSE_MS_MAX = 100


class TimedQmesh(QmeshProcess):
    """A server that notes each run of its garbage collector in the file `pauses`."""

    def __init__(self):
        super().__init__()
        self.command[:1] = [sys.executable, "-P", Path(__file__).with_name("timed_twistd.py")]


def read_pauses(log):
    """The generation, start and end of each run since the last call, by `time.perf_counter`."""
    return [(int(generation), float(start), float(end)) for generation, start, end in map(str.split, log.readlines())]


def results(arguments=None):
    parser = parser_for(__doc__)
    parser.add_argument("--count", type=int, default=2_000_000, help="messages in the backlog")
    backlog = attrs.evolve(WORKLOADS["100b"], count=parser.parse_args(arguments).count)

    with TimedQmesh() as server, (server.folder / "pauses").open() as log:
        target, table = Target(server, server.amqp_port), {}
        log.read()  # Those of the start hold no client up.
        queue, filler = workloads.fill(backlog, target)
        table["filling"] = _summary(log)
        workloads.measure(attrs.evolve(MAIN, count=backlog.count // 10), target)
        table["serving beside it"] = _summary(log)
        workloads.drain(backlog, target, queue, filler)
        table["draining"] = _summary(log)

    longest = max(row["longest_ms"] for row in table.values())
    bars = [Bar("Longest pause of the collector, ms", longest, at_most=PAUSE_MS_MAX)]
    yield Result("pauses", f"with a backlog of {backlog.count:,} messages", table, bars)


def _summary(log):
    """Of the collections since the last summary."""
    runs = [(generation, (end - start) * 1000) for generation, start, end in read_pauses(log)]
    return {
        "collections": len(runs),
        "full": sum(generation == 2 for generation, _ in runs),
        "longest_ms": max((ms for _, ms in runs), default=0),
        "total_ms": sum(ms for _, ms in runs),
    }


if __name__ == "__main__":
    report(results())
