"""What each connection and each queue costs, with many of them and with a tenth as many."""

import contextlib
import resource
import sys

import psutil

from benchmarks import amqp_load
from benchmarks.amqp_load import Connection, Consumer, Publisher, method
from benchmarks.measure import Bar, Result, wait_until_quiet
from benchmarks.servers import TlsQmesh
from benchmarks.stress.clients import RocketMQClient, reset
from tests.support.processes import wait_until
from tests.support.server import QmeshProcess

CONNECTION_KIB_MAX = 40
GROWTH_MAX = 1.5
"""What each may cost among ten times as many. Where the cost went with their number, this would be 10."""
HEARTBEAT_SECONDS = 300
WARM_UP_COUNT = 50
BATCH_COUNT = 50

CLIENTS = {
    "amqp": lambda server: Connection(server.amqp_port, heartbeat=HEARTBEAT_SECONDS),
    "rocketmq": lambda server: RocketMQClient(server.port_of["rocketmq"]).introduce(),
    "amqps": lambda server: Connection(server.tls_port, tls=server.tls, heartbeat=HEARTBEAT_SECONDS),
}


def connections(count, kinds):
    """Logged-in connections, each with a channel and heartbeats."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < hard < count + 1000:
        sys.exit(f"a process may open only {hard} files: raise `ulimit -Hn`, or lower --count")
    resource.setrlimit(resource.RLIMIT_NOFILE, (count + 1000, hard))
    table, bars = {}, []
    for kind in kinds:
        few, many = (_hold(CLIENTS[kind], each) for each in (count // 10, count))
        table |= {f"{kind}, {count // 10:,}": few, f"{kind}, {count:,}": many}
        bound = None if kind == "amqps" else CONNECTION_KIB_MAX
        bars += [Bar(f"KiB for each {kind} connection", many["kib"], at_most=bound), *_growth(kind, few, many)]
    return Result("connections", "what each costs the server", table, bars)


def _hold(connect, count):
    with TlsQmesh() as server:
        process = psutil.Process(server.pid)
        clients = [connect(server) for _ in range(WARM_UP_COUNT)]
        figures, mib, descriptors = {}, server.private_mib(), process.num_fds()
        with _timed(server, figures, "open", count):
            held = [connect(server) for _ in range(count)]
        figures["kib"] = (server.private_mib() - mib) * 1024 / count
        with _timed(server, figures, "request", count):
            for client in held:
                _ask_something(client)
        with _timed(server, figures, "reset", count):
            for client in held + clients:
                reset(client.socket)
            wait_until(lambda: process.num_fds() <= descriptors, "the server to let go")
        return figures


def _ask_something(client):
    if isinstance(client, RocketMQClient):
        client.introduce()
    else:
        client.call(method(85, 10, b"\0"))


def queues(count):
    """Durable queues, each with a binding and a message."""
    few, many = _keep(count // 10), _keep(count)
    return Result(
        "queues", "what each costs", {f"{count // 10:,}": few, f"{count:,}": many}, _growth("queue", few, many)
    )


def _keep(count):
    names, filler = [f"queue-{number}" for number in range(count)], amqp_load.new_filler(100)
    batches = [names[at : at + BATCH_COUNT] for at in range(0, count, BATCH_COUNT)]
    with QmeshProcess() as server:
        start_seconds = server.cpu_seconds()
        publisher = Publisher(server.amqp_port).prepare("", filler)
        figures, mib = {}, server.private_mib()
        with _timed(server, figures, "declare", count):
            for batch in batches:
                publisher.call(*map(amqp_load.declare_queue, batch))
                publisher.call(*(amqp_load.bind_queue(name, "amq.direct", name) for name in batch))
        with _timed(server, figures, "publish", count):
            for batch in batches:
                for name in batch:
                    publisher.publish = amqp_load.publish_to("amq.direct", name)
                    publisher.send(1)
                amqp_load.pump([publisher], [], publisher.sent, 0, receive=0)
        figures["kib"] = (server.private_mib() - mib) * 1024 / count

        server.kill()
        server.start()
        figures["recover_us"] = max(server.cpu_seconds() - start_seconds, 0) / count * 1e6
        checker = Consumer(server.amqp_port)
        with _timed(server, figures, "count", count):
            if any(checker.waiting_count(name) != 1 for name in names):
                sys.exit("the restart lost or gained messages")
        with _timed(server, figures, "delete", count):
            for batch in batches:
                checker.call(*map(amqp_load.delete_queue, batch))
        return figures


@contextlib.contextmanager
def _timed(server, figures, step, count):
    """Notes the server's CPU time for each of `count`, including what it does afterwards."""
    before = server.cpu_seconds()
    yield
    wait_until_quiet(server.pid)
    figures[f"{step}_us"] = (server.cpu_seconds() - before) / count * 1e6


def _growth(kind, few, many):
    def cpu(figures):
        return sum(value for name, value in figures.items() if name.endswith("_us"))

    ratios = {"CPU time": cpu(many) / cpu(few), "Memory": many["kib"] / few["kib"]}
    return [Bar(f"{what} for each ({kind}), many to few", ratio, at_most=GROWTH_MAX) for what, ratio in ratios.items()]
