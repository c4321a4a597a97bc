"""A replica set of three: `python -m benchmarks.replication [replicas] [failover]`.

`replicas` measures its cost beside a quorum queue on three RabbitMQ nodes. `failover` measures how long publishers wait
when the leader changes.
"""

import contextlib
import functools
import itertools
import json
import time
import urllib.request

from benchmarks import workloads
from benchmarks.amqp_load import Publisher, pump
from benchmarks.measure import Bar, Result, alternate, parser_for, report
from benchmarks.servers import GUEST_LOGIN
from benchmarks.store.load import Flow, check
from benchmarks.workloads import MAIN, Target
from tests.support.etcd import Etcd
from tests.support.processes import LOOPBACK, PATIENCE, free_port, wait_until
from tests.support.rabbitmq import RabbitMQ
from tests.support.server import QmeshProcess

QUORUM = "RabbitMQ quorum, 3 nodes"
QUEUE = "backlog"
SMALL_BYTES = 100
SECONDS_MAX = {"kill -9": 5, "a switchover": 2}


class Processes:
    """Several servers, measured as one."""

    def __init__(self, *servers):
        self.servers = servers
        self.pid = servers[0].pid

    def cpu_seconds(self):
        return sum(server.cpu_seconds() for server in self.servers)

    def private_mib(self):
        return sum(server.private_mib() for server in self.servers)


class ReplicaSet:
    def __init__(self, stack):
        self.etcd = stack.enter_context(Etcd())
        env = {"QMESH_ETCD": self.etcd.url, "QMESH_REPLICATION_SECRET": "a secret for the benchmark"}
        self.nodes = {
            name: stack.enter_context(
                QmeshProcess("--node", name, "--replication", f"{LOOPBACK}:{free_port()}", env=env)
            )
            for name in "abc"
        }

    def ask(self, node, path, method="GET"):
        request = urllib.request.Request(node.http_url + path, headers=GUEST_LOGIN, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as response:
            return json.load(response)

    def settled_leader(self):
        """Waits until all three are in sync."""

        def find():
            with contextlib.suppress(OSError):
                status = self.ask(self.nodes["a"], "/api/cluster")
                if [(each["in_sync"], each["lag_bytes"]) for each in status["members"]] == [(True, 0)] * 3:
                    return self.nodes[status["leader"]]
            return None

        return wait_until(find, "three nodes in sync", interval=0.2)


def replicas(options):
    with contextlib.ExitStack() as stack:
        qmesh = ReplicaSet(stack)
        leader = qmesh.settled_leader()
        targets = {"qmesh, 3 nodes": Target(Processes(*qmesh.nodes.values(), qmesh.etcd), leader.amqp_port)}
        targets[QUORUM] = _quorum_target(stack)
        load = MAIN.scaled(options.scale)
        for target in targets.values():
            workloads.measure(load.scaled(0.25), target)
        runs = {label: functools.partial(workloads.measure, load, target) for label, target in targets.items()}
        table = alternate(runs, options.rounds)
    ratio = table["qmesh, 3 nodes"]["per_cpu_s"] / table[QUORUM]["per_cpu_s"]
    bar = Bar("Three replicas, 1 KiB", ratio, at_least=5, peer=QUORUM)
    return Result("replicas", f"{load.count:,} messages of 1 KiB, with the CPU time of all nodes", table, [bar])


def _quorum_target(stack):
    first = stack.enter_context(RabbitMQ(name="a"))
    nodes = [first, *(stack.enter_context(RabbitMQ(name=name, first=first)) for name in "bc")]
    target = Target(Processes(*nodes), first.amqp_port, "quorum")
    queues = target.declare(1)
    wait_until(lambda: all(any(node.folder.glob("data/*/quorum/*/2F_*")) for node in nodes), "three replicas")
    target.delete(queues)
    return target


def failover(options):
    count = round(10_000_000 * options.scale)
    with contextlib.ExitStack() as stack:
        qmesh = ReplicaSet(stack)
        flow = Flow(qmesh.settled_leader(), QUEUE, SMALL_BYTES)
        flow.run(sent=count)

        seconds = {event: [] for event in SECONDS_MAX}
        for _, event in itertools.product(range(options.rounds), seconds):
            leader, started = qmesh.settled_leader(), time.perf_counter()
            if event == "kill -9":
                leader.kill()
            else:
                qmesh.ask(leader, "/api/cluster/switchover", "POST")
            _publish_to_any([node for node in qmesh.nodes.values() if node is not leader], flow.filler)
            seconds[event].append(time.perf_counter() - started)
            if not leader.running:
                leader.start()
        flow.broker = qmesh.settled_leader()
        flow.reconnect()
        check(flow.waiting_count() == count + 2 * options.rounds, "the failovers lost or gained messages")
    table = {event: {"least_s": min(each), "most_s": max(each)} for event, each in seconds.items()}
    bars = [Bar(f"Seconds without confirms after {e}", max(seconds[e]), at_most=bar) for e, bar in SECONDS_MAX.items()]
    return Result("failover", f"{count:,} messages of {SMALL_BYTES} bytes are waiting", table, bars)


def _publish_to_any(nodes, filler):
    turns = itertools.cycle(nodes)

    def connect():
        with contextlib.suppress(ConnectionRefusedError):
            return Publisher(next(turns).amqp_port)

    with contextlib.closing(wait_until(connect, "a new leader")) as publisher:
        pump([publisher.prepare(QUEUE, filler)], [], 1, 1, receive=0)


def results(arguments=None):
    benchmarks = {"replicas": replicas, "failover": failover}
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("names", nargs="*", metavar="NAME", help="both by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"no benchmark is called {min(unknown)}: choose from {', '.join(benchmarks)}")
    for name in options.names or benchmarks:
        yield benchmarks[name](options)


if __name__ == "__main__":
    report(results())
