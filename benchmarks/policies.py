"""What policies cost: `python -m benchmarks.policies`.

The main AMQP workload runs by turns without a policy and under one that sets `max-length`. Then a broker with 1,000
policies and 10,000 queues has its policies changed, while another client times one request after another.
"""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from benchmarks import amqp_load, workloads
from benchmarks.measure import Bar, Result, alternate, parser_for, report, wait_until_quiet
from benchmarks.servers import GUEST_LOGIN
from benchmarks.workloads import MAIN, Target
from tests.support.server import QmeshProcess

SHARE_MIN = 0.9
WAIT_MS_MAX = 100
POLICY = "/api/policies/%2F/changing"
LIMIT = {"max-length": 1_000_000}
CHANGES = {
    "Add one for ten queues": ("PUT", {"pattern": r"^tenant-0\.", "definition": LIMIT, "priority": 2}),
    "Widen it to every queue": ("PUT", {"pattern": "", "definition": LIMIT | {"message-ttl": 10**8}, "priority": 2}),
    "Rank it last": ("PUT", {"pattern": "", "definition": LIMIT, "priority": -1}),
    "Delete it": ("DELETE", None),
}


def results(arguments=None):
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("--policies", type=int, default=1000)
    parser.add_argument("--queues", type=int, default=10_000)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    options = parser.parse_args(arguments)
    with QmeshProcess() as server:
        yield _throughput(server, MAIN.scaled(options.scale), options.rounds)
        yield _changes(server, options.policies, options.queues)


def _throughput(server, load, rounds):
    target = Target(server, server.amqp_port)

    def limited():
        _ask(server, "PUT", POLICY, {"pattern": "^load-", "definition": LIMIT})
        figures = workloads.measure(load, target)
        _ask(server, "DELETE", POLICY)
        return figures

    workloads.measure(load.scaled(0.1), target)
    table = alternate({"no policy": lambda: workloads.measure(load, target), "max-length": limited}, rounds)
    share = table["max-length"]["per_cpu_s"] / table["no policy"]["per_cpu_s"]
    bars = [Bar("Under a max-length policy, as a share of none, per CPU-second", share, at_least=SHARE_MIN)]
    return Result("policies.limit", f"{load.about}, {load.count:,} messages", table, bars)


def _changes(server, policy_count, queue_count):
    policies = [
        {"name": f"tenant-{number}", "pattern": rf"^tenant-{number}\.", "definition": {"max-length": 1000 + number}}
        for number in range(policy_count)
    ]
    queues = [{"name": f"tenant-{number % policy_count}.queue-{number}"} for number in range(queue_count)]
    _ask(server, "POST", "/api/definitions", {"policies": policies, "queues": queues})
    wait_until_quiet(server.pid)
    table = {}
    with contextlib.closing(amqp_load.Connection(server.amqp_port)) as other, ThreadPoolExecutor() as pool:
        for name, (method, body) in CHANGES.items():
            began, waits = time.perf_counter(), []
            change = pool.submit(_ask, server, method, POLICY, body)
            while not (waits and change.done()):
                asked = time.perf_counter()
                other.call(amqp_load.declare_queue(queues[0]["name"]))
                waits.append(time.perf_counter() - asked)
            change.result()
            table[name] = {"change_ms": (time.perf_counter() - began) * 1000, "longest_wait_ms": max(waits) * 1000}
    longest = max(figures["longest_wait_ms"] for figures in table.values())
    bars = [Bar("Another client's longest wait while a policy changes, ms", longest, at_most=WAIT_MS_MAX)]
    return Result("policies.change", f"{policy_count:,} policies and {queue_count:,} queues", table, bars)


def _ask(server, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(server.http_url).netloc, timeout=60)) as connection:
        connection.request(method, path, body and json.dumps(body), GUEST_LOGIN)
        response = connection.getresponse()
        data = response.read()
    if response.status >= 300 or (data and json.loads(data)["not_imported"]):
        raise RuntimeError(f"{path} answered {response.status}: {data[:1000]!r}")


if __name__ == "__main__":
    report(results())
