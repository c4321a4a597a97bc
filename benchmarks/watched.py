"""What being watched costs a broker with 10,000 queues: `python -m benchmarks.watched`.

The main AMQP workload runs by turns on an empty broker, beside the queues, and beside them while watched. Watched means
two live pages of the console, which reload every 3 s, and a scrape of the metrics every 5 s. Also shown is the broker's
CPU time for each of those requests on its own.
"""

import contextlib
import functools
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from benchmarks import workloads
from benchmarks.measure import Bar, Result, alternate, parser_for, report, wait_until_quiet
from benchmarks.servers import GUEST_LOGIN
from benchmarks.workloads import MAIN, Target
from qmesh.admin.console.page_request import REFRESH_SECONDS
from tests.support.server import QmeshProcess

WATCHED = "many queues, watched"
SHARES_MIN = {"many queues": 0.97, WATCHED: 0.9}
CONSOLE = ["/", "/queues?live=true&sort=messages_ready&sort_reverse=true"]
METRICS = "/metrics"
METRICS_SECONDS = 5
REPEATS = 10


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--queues", type=int, default=10_000)
    parser.add_argument("--scale", type=float, default=5, help="multiplies the number of messages")
    options = parser.parse_args(arguments)
    load = MAIN.scaled(options.scale)

    with QmeshProcess() as bare, QmeshProcess() as server:
        _fill(server, options.queues)
        wait_until_quiet(server.pid)
        costs = {path: _cost(server, path) for path in [METRICS, *CONSOLE, "/api/queues"]}
        yield Result("watched.requests", f"the broker's CPU time for one, with {options.queues:,} queues", costs)

        targets = {"one queue": Target(bare, bare.amqp_port), "many queues": Target(server, server.amqp_port)}
        for target in targets.values():
            workloads.measure(load.scaled(0.05), target)
        runs = {name: functools.partial(workloads.measure, load, target) for name, target in targets.items()}
        table = alternate(runs | {WATCHED: _watching(server)(runs["many queues"])}, options.rounds)

    bars = [
        Bar(f"{name}, as a share of one queue, {meaning}", table[name][figure] / table["one queue"][figure], least)
        for name, least in SHARES_MIN.items()
        for figure, meaning in [("per_cpu_s", "per CPU-second"), ("per_s", "per second")]
    ]
    yield Result("watched", f"{load.about}, {load.count:,} messages, {options.queues:,} queues", table, bars)


def _ask(server, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(server.http_url).netloc, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, body, GUEST_LOGIN)
        response = connection.getresponse()
        data = response.read()
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}: {data!r}")
    return data


def _fill(server, count):
    """Each queue holds a message, since an empty one is cheaper to count."""
    names = [f"service.tenant-{number}.events" for number in range(count)]
    bindings = [{"source": "amq.topic", "destination": name, "destination_type": "queue"} for name in names]
    _ask(server, "/api/definitions", json.dumps({"queues": [{"name": name} for name in names], "bindings": bindings}))
    _ask(server, "/api/exchanges/%2F/amq.topic/publish", json.dumps({"routing_key": "", "payload": "waiting"}))


def _cost(server, path):
    before = server.cpu_seconds()
    sizes = [len(_ask(server, path)) for _ in range(REPEATS)]
    return {"cpu_ms": (server.cpu_seconds() - before) * 1000 / REPEATS, "kib": sizes[-1] / 1024}


@contextlib.contextmanager
def _watching(server):
    done = threading.Event()

    def poll(paths, seconds):
        while not done.is_set():
            due = time.monotonic() + seconds
            for path in paths:
                _ask(server, path)
            done.wait(due - time.monotonic())

    with ThreadPoolExecutor() as pool:
        pollers = [pool.submit(poll, CONSOLE, REFRESH_SECONDS), pool.submit(poll, [METRICS], METRICS_SECONDS)]
        try:
            yield
        finally:
            done.set()
    for poller in pollers:
        poller.result()


if __name__ == "__main__":
    report(results())
