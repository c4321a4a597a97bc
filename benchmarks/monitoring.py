"""What being watched costs a broker with 10,000 queues: `python -m benchmarks.monitoring`.

The main AMQP workload runs by turns alone and watched. Watched means a console's requests every 2 s and a scrape of
the metrics every 5 s. Also shown is the broker's CPU time for each of those requests on its own.
"""

import base64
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
from tests.support.server import QmeshProcess

QUEUE_COUNT = 10_000
CONSOLE = ["/api/overview", "/api/queues?page=1&page_size=100&sort=messages&sort_reverse=true"]
CONSOLE_SECONDS = 2
METRICS = "/metrics"
METRICS_SECONDS = 5
REPEATS = 10
LOGIN = {"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode()}


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--scale", type=float, default=5, help="multiplies the number of messages")
    options = parser.parse_args(arguments)
    with QmeshProcess() as server:
        _fill(server)
        wait_until_quiet(server.pid)
        costs = {path: _cost(server, path) for path in [METRICS, *CONSOLE, "/api/queues"]}
        yield Result("requests", f"The broker's CPU time for one request, with {QUEUE_COUNT:,} queues", costs)

        target, load = workloads.Target(server, server.amqp_port), workloads.MAIN.scaled(options.scale)
        workloads.measure(workloads.MAIN.scaled(0.25), target)
        alone = functools.partial(workloads.measure, load, target)
        table = alternate({"alone": alone, "watched": _watching(server)(alone)}, options.rounds)
        bars = [
            Bar(f"watched / alone, {figure}", table["watched"][figure] / table["alone"][figure], at_least=0.9)
            for figure in ("per_s", "per_cpu_s")
        ]
        yield Result("watched", f"{load.about}, {load.count:,} messages, {QUEUE_COUNT:,} queues", table, bars)


def _ask(server, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(server.http_url).netloc, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, body, LOGIN)
        response = connection.getresponse()
        data = response.read()
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}: {data!r}")
    return data


def _fill(server):
    """Each queue holds a message, since an empty one is cheaper to count."""
    names = [f"service.tenant-{number}.events" for number in range(QUEUE_COUNT)]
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
        pollers = [pool.submit(poll, CONSOLE, CONSOLE_SECONDS), pool.submit(poll, [METRICS], METRICS_SECONDS)]
        try:
            yield
        finally:
            done.set()
    for poller in pollers:
        poller.result()


if __name__ == "__main__":
    report(results())
