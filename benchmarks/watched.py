"""What the console and a metrics scraper cost the main workload, with many queues: `python -m benchmarks.watched`."""

import contextlib
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from benchmarks import workloads
from benchmarks.amqp_load import STALL_SECONDS, Connection
from benchmarks.measure import Bar, Result, alternate, parser_for, report
from benchmarks.servers import GUEST_LOGIN, declare_many
from benchmarks.workloads import MAIN, Target
from tests.support.server import QmeshProcess

LOSS_PERCENT_MAX = 10
FIRST_POLL_SECONDS = 0.2
POLLS = {
    "/api/overview": 2,
    "/api/queues?page=1&page_size=50&sort=messages&sort_reverse=true": 2,
    "/metrics": 10,
}
"""Seconds between requests. Each is first made just after a run begins."""


def _poll(url, seconds, stop):
    opener, count = urllib.request.build_opener(urllib.request.ProxyHandler({})), 0
    while not stop.wait(seconds if count else FIRST_POLL_SECONDS):
        with opener.open(urllib.request.Request(url, headers=GUEST_LOGIN), timeout=STALL_SECONDS) as reply:
            reply.read()
        count += 1
    return count


def _measure_watched(load, target):
    stop = threading.Event()
    with ThreadPoolExecutor(len(POLLS)) as threads:
        polls = [threads.submit(_poll, target.server.http_url + path, every, stop) for path, every in POLLS.items()]
        try:
            figures = workloads.measure(load, target)
        finally:
            stop.set()
    return figures | {"polls": sum(poll.result() for poll in polls)}


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--queues", type=int, default=10_000)
    parser.add_argument("--scale", type=float, default=5, help="multiplies the main workload's messages")
    options = parser.parse_args(arguments)
    load = MAIN.scaled(options.scale)

    with QmeshProcess() as bare_server, QmeshProcess() as full_server:
        bare, full = (Target(server, server.amqp_port) for server in (bare_server, full_server))
        with contextlib.closing(Connection(full.port)) as connection:
            declare_many(connection, [f"queue-{number}" for number in range(options.queues)])
        for target in (bare, full):
            _measure_watched(load.scaled(0.1), target)
        runs = {
            "one queue": lambda: workloads.measure(load, bare),
            "many queues": lambda: workloads.measure(load, full),
            "many queues, watched": lambda: _measure_watched(load, full),
        }
        table = alternate(runs, options.rounds)

    alone, unwatched, watched = (row["per_cpu_s"] for row in table.values())
    bars = [
        Bar("Percent lost to watching", 100 * (1 - watched / unwatched), at_most=LOSS_PERCENT_MAX),
        Bar("Percent lost to the queues and the watching", 100 * (1 - watched / alone), at_most=LOSS_PERCENT_MAX),
    ]
    yield Result("watched", f"{load.count:,} messages of 1 KiB beside {options.queues:,} queues", table, bars)


if __name__ == "__main__":
    report(results())
