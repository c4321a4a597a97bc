"""qmesh beside RabbitMQ's STOMP plugin: persistent 1 KiB messages with receipts, consumed and acknowledged.

After one run each to warm up, the brokers take turns, and each figure is the median of its runs.
"""

import functools
import socket
import threading
import time

from benchmarks.measure import Bar, Result, alternate, parser_for, report, wait_until_quiet
from tests.support.processes import LOOPBACK, PATIENCE, cpu_seconds, free_port
from tests.support.rabbitmq import RabbitMQ
from tests.support.server import QmeshProcess

BURST = 100
IN_FLIGHT = 1000
SEND = b"SEND\ndestination:/queue/load\npersistent:true\nreceipt:1\ncontent-length:1024\n\n%b\0" % (b"x" * 1024)
SUBSCRIBE = b"SUBSCRIBE\ndestination:/queue/load\nid:1\nack:client\nprefetch-count:%d\n\n\0" % IN_FLIGHT


def connect(port):
    link = socket.create_connection((LOOPBACK, port), PATIENCE)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.sendall(b"CONNECT\naccept-version:1.2\n\n\0")
    next(bursts(link, b"CONNECTED"))
    return link


def bursts(link, command):
    """Yields the frames that each read completes. No body has a NUL, so one ends each frame."""
    rest = b""
    while data := link.recv(1 << 20):
        *frames, rest = (rest + data).split(b"\0")
        if frames:
            assert frames[-1].lstrip().startswith(command), frames[-1]
            yield frames


def publish(link, count):
    sent, confirmed, receipts = 0, 0, bursts(link, b"RECEIPT")
    while confirmed < count:
        while sent < count and sent - confirmed < IN_FLIGHT:
            link.sendall(SEND * BURST)
            sent += BURST
        confirmed += len(next(receipts))


def consume(link, count):
    link.sendall(SUBSCRIBE)
    messages = bursts(link, b"MESSAGE")
    while count:
        count -= len(frames := next(messages))
        link.sendall(b"ACK\nid:%b\n\n\0" % frames[-1].partition(b"\nack:")[2].partition(b"\n")[0])
    link.sendall(b"DISCONNECT\nreceipt:1\n\n\0")
    next(bursts(link, b"RECEIPT"))


def measure(server, count):
    with connect(server.stomp_port) as sender, connect(server.stomp_port) as receiver:
        cpu_before, started = cpu_seconds(server.pid), time.monotonic()
        publisher = threading.Thread(target=publish, args=(sender, count))
        publisher.start()
        consume(receiver, count)
        publisher.join()
        seconds = time.monotonic() - started
    wait_until_quiet(server.pid)
    return {"per_cpu_s": count / (cpu_seconds(server.pid) - cpu_before), "per_s": count / seconds}


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    options = parser.parse_args(arguments)
    count, port = max(round(300 * options.scale), 1) * BURST, free_port()

    with QmeshProcess(f"--stomp={port}") as qmesh, RabbitMQ(stomp=True) as rabbitmq:
        qmesh.stomp_port, servers = port, {"qmesh": qmesh, "RabbitMQ": rabbitmq}
        for server in servers.values():
            measure(server, 5 * IN_FLIGHT)
        runs = {name: functools.partial(measure, server, count) for name, server in servers.items()}
        table = alternate(runs, options.rounds)

    ratio = table["qmesh"]["per_cpu_s"] / table["RabbitMQ"]["per_cpu_s"]
    yield Result(
        "stomp", f"1 KiB, {count:,} messages", table, [Bar("STOMP, 1 KiB", ratio, at_least=1, peer="RabbitMQ")]
    )


if __name__ == "__main__":
    report(results())
