"""The broker's memory while hundreds of connections each send a large message, or fail to read one."""

import contextlib
import selectors
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import amqp010_load, amqp10_load, amqp_load
from benchmarks.amqp_load import Connection, Publisher
from benchmarks.measure import Bar, Result, percentiles_ms
from benchmarks.stress.clients import RocketMQClient, rocketmq_request, rocketmq_send
from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request
from tests.support.server import QmeshProcess

MIB = 2**20
PEAK_MIB_MAX = 400
MESSAGE_BYTES = 20 * MIB
ROCKETMQ_MESSAGE_BYTES = 4 * MIB - 1024
"""Nearly the most that RocketMQ allows."""
STALL_SECONDS = 2
"""How long stalled clients stay once nothing moves any more."""
QUEUE = "large"
VERSIONS = {"0-9-1": amqp_load, "0-10": amqp010_load, "1.0": amqp10_load}


def memory(count, loads):
    """The peak of the broker's memory beside many clients with large messages."""
    table = {load: _measure(LOADS[load], count) for load in loads}
    bars = [Bar(f"Peak MiB beside {load}", row["peak_mib"], at_most=PEAK_MIB_MAX) for load, row in table.items()]
    return Result("memory", f"{count} connections, and a bystander's confirms", table, bars)


def _measure(load, count):
    with ThreadPoolExecutor() as threads, QmeshProcess() as server:
        bystander = Publisher(server.amqp_port).prepare("modest", amqp_load.new_filler(1024))
        bystander.call(amqp_load.declare_queue("modest"), amqp_load.declare_queue(QUEUE))
        started, loading = time.monotonic(), threads.submit(load, server, count)
        while not loading.done():
            amqp_load.pump([bystander], [], bystander.sent + 1, 1, receive=0)
            time.sleep(0.02)
        loading.result()
        figures = {"peak_mib": _peak_mib(server.pid), "seconds": time.monotonic() - started}
        server.kill()
        return figures | percentiles_ms(bystander.latencies, "confirm")


def _peak_mib(pid):
    """Of all resident memory, the program's own files included. The kernel keeps this figure, so no peak is missed."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _publisher(version, port, queue=QUEUE):
    if version == "0-9-1":
        return Publisher(port).prepare(queue, amqp_load.new_filler(MESSAGE_BYTES))
    return VERSIONS[version].Publisher(port, queue, MESSAGE_BYTES, False)


def _send_to_all(sockets, data, patience):
    """Send on all sockets at once. Returns how many had not finished when none had moved for `patience` seconds."""
    with selectors.DefaultSelector() as selector:
        for sock in sockets:
            sock.setblocking(False)
            selector.register(sock, selectors.EVENT_WRITE, memoryview(data))
        while selector.get_map() and (ready := selector.select(patience)):
            for key, _ in ready:
                if rest := key.data[key.fileobj.send(key.data) :]:
                    selector.modify(key.fileobj, selectors.EVENT_WRITE, rest)
                else:
                    selector.unregister(key.fileobj)
        return len(selector.get_map())


def _senders(version, server, count):
    """Their sockets, and the bytes of one message, which are the same for each."""
    first = _publisher(version, server.amqp_port)
    first.send(1)
    port, others = server.amqp_port, range(count - 1)
    if version == "0-9-1":
        clients = [Connection(port) for _ in others]
    else:
        clients = [VERSIONS[version].Publisher(port, QUEUE, 8, False) for _ in others]
    return [client.socket for client in (first, *clients)], bytes(first.unsent)


def _sending(version, server, count):
    """Every message must arrive."""
    sockets, message = _senders(version, server, count)
    if unfinished := _send_to_all(sockets, message, amqp_load.STALL_SECONDS):
        sys.exit(f"the broker stopped reading from {unfinished} senders")
    with contextlib.closing(Connection(server.amqp_port)) as client:
        deadline = time.monotonic() + amqp_load.STALL_SECONDS
        while (stored := client.waiting_count(QUEUE)) < count:
            if time.monotonic() > deadline:
                sys.exit(f"only {stored} of {count} messages arrived")
            time.sleep(0.1)


def _sending_to_rocketmq(server, count):
    clients = [RocketMQClient(server.port_of["rocketmq"]).introduce() for _ in range(count)]
    sends = rocketmq_send(QUEUE, bytes(ROCKETMQ_MESSAGE_BYTES)) * 5
    if unfinished := _send_to_all([client.socket for client in clients], sends, amqp_load.STALL_SECONDS):
        sys.exit(f"the broker stopped reading from {unfinished} senders")


def _unfinished(version, server, count):
    sockets, message = _senders(version, server, count)
    _send_to_all(sockets, message[:-100], STALL_SECONDS)


def _subscribe(version, server, queues):
    consumers = [VERSIONS[version].Consumer(server.amqp_port) for _ in queues]
    for consumer, queue in zip(consumers, queues, strict=True):
        consumer.subscribe(queue, 1, b"")
        consumer.flush()
    return consumers


def _stay(clients):
    time.sleep(STALL_SECONDS)
    if not any(_has_input(client.socket) for client in clients):
        sys.exit("no client was sent anything")


def _has_input(sock):
    sock.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        return len(sock.recv(16384, socket.MSG_PEEK)) == 16384


def _not_reading_broadcast(version, server, count):
    """One 0-9-1 message for all, which the other versions need converted."""
    queues = [f"subscriber-{number}" for number in range(count)]
    publisher = Publisher(server.amqp_port).prepare("", amqp_load.new_filler(MESSAGE_BYTES), exchange="amq.fanout")
    for queue in queues:
        publisher.call(amqp_load.declare_queue(queue, 0), amqp_load.bind_queue(queue, "amq.fanout"))
    consumers = _subscribe(version, server, queues)
    amqp_load.pump([publisher], [], 1, 1, receive=0)
    _stay(consumers)


def _not_reading(version, server, count):
    """A message of its own for each."""
    amqp_load.pump([_publisher(version, server.amqp_port)], [], count, 2, receive=0)
    _stay(_subscribe(version, server, [QUEUE] * count))


def _not_reading_pulls(server, count):
    clients = [RocketMQClient(server.port_of["rocketmq"]).introduce() for _ in range(count)]
    for _ in range(5):
        clients[0].call(rocketmq_send(QUEUE, bytes(ROCKETMQ_MESSAGE_BYTES)))
    terms = {"consumerGroup": "g", "topic": QUEUE, "queueId": 0, "maxMsgNums": 1, "subscription": "*"}
    flags = int(PullFlag.SUBSCRIPTION)
    pulls = [rocketmq_request(Request.PULL_MESSAGE, queueOffset=each, sysFlag=flags, **terms) for each in range(5)]
    for client in clients:
        client.socket.sendall(b"".join(pulls))
    _stay(clients)


LOADS = {
    **{f"sending-{version}": partial(_sending, version) for version in VERSIONS},
    "sending-rocketmq": _sending_to_rocketmq,
    **{f"unfinished-{version}": partial(_unfinished, version) for version in VERSIONS},
    **{f"not-reading-{version}": partial(_not_reading, version) for version in VERSIONS},
    "not-reading-rocketmq": _not_reading_pulls,
    **{f"broadcast-{version}": partial(_not_reading_broadcast, version) for version in VERSIONS},
}
