"""How long a modest client waits for its confirms, beside one that floods and one that has stopped reading."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import amqp_load
from benchmarks.amqp_load import BODY, DURABLE, HEADER, HEARTBEAT, NO_WAIT, Connection, Consumer, Publisher, frame
from benchmarks.measure import Bar, Result, percentiles_ms
from benchmarks.stress.clients import dial, reset, rocketmq_request, rocketmq_send
from qmesh.protocols.rocketmq.wire.codes import Request
from tests.support.server import QmeshProcess

P99_MS_MAX = 100
PAUSE_SECONDS = 0.005
BURST_BYTES = 256 * 1024
FLOOD_BYTES_MAX = 2 * 2**30
STALLED = "stalled"


def _message(body):
    header = frame(HEADER, b"\0\x3c\0\0" + len(body).to_bytes(8) + b"\x10\0\x02")
    return amqp_load.publish_to("", STALLED) + header + (frame(BODY, body) if body else b"")


FLOODS = {
    "messages": ("amqp", _message(bytes(1024))),
    "empty-messages": ("amqp", _message(b"")),
    "heartbeats": ("amqp", frame(HEARTBEAT, b"", 0)),
    "small-requests": ("amqp", amqp_load.method(60, 10, bytes(7))),
    "declarations": ("amqp", amqp_load.declare_queue("q", DURABLE | NO_WAIT) + amqp_load.delete_queue("q")),
    "passing-queues": ("amqp", amqp_load.declare_queue("q", NO_WAIT) + amqp_load.delete_queue("q")),
    "rocketmq-messages": ("rocketmq", rocketmq_send("flood", b"x")),
    "route-requests": ("nameserver", rocketmq_request(Request.GET_ROUTEINFO_BY_TOPIC, topic="TBW102")),
    "connections": ("amqp", None),
}
"""The listener, and what is sent to it over and over without waiting for an answer."""


def fairness(seconds, floods):
    """A third client's confirms, beside a flood and a stalled consumer."""
    table = {flood: _beside(*FLOODS[flood], seconds) for flood in floods}
    bars = [Bar(f"p99 ms beside {flood}", row["confirm_p99_ms"], at_most=P99_MS_MAX) for flood, row in table.items()]
    return Result("fairness", "one persistent message at a time, beside each flood", table, bars)


def _beside(listener, request, seconds):
    stop = threading.Event()
    with ThreadPoolExecutor() as threads, QmeshProcess() as server, contextlib.ExitStack() as stack:
        stack.callback(stop.set)
        filler, port = amqp_load.new_filler(1024), server.port_of[listener]
        stack.enter_context(_stalled_consumer(server.amqp_port, filler))
        modest = Publisher(server.amqp_port).prepare("modest", filler)
        modest.call(amqp_load.declare_queue("modest"))
        if request is None:
            flooding = threads.submit(_reconnect, port, stop)
        else:
            sock = Connection(port).socket if listener == "amqp" else dial(port)
            sock.settimeout(None)
            threads.submit(_discard_replies, sock)
            flooding = threads.submit(_repeat, sock, request, stop)

        cpu, deadline = server.cpu_seconds(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            amqp_load.pump([modest], [], modest.sent + 1, 1, receive=0)
            time.sleep(PAUSE_SECONDS)
        figures = percentiles_ms(modest.latencies, "confirm") | {"confirm_max_ms": max(modest.latencies) * 1000}
        figures |= {"confirms": modest.sent, "cores": (server.cpu_seconds() - cpu) / seconds}
        figures["mib"] = server.private_mib()
        if flooding.done():
            raise SystemExit(f"the flood ended early ({flooding.exception()!r}). The log ends:\n{server.log[-2000:]}")
        return figures


def _stalled_consumer(port, filler):
    """It has no prefetch limit, more to read than the buffers hold, and never reads."""
    with contextlib.closing(Publisher(port).prepare(STALLED, filler)) as publisher:
        publisher.call(amqp_load.declare_queue(STALLED))
        amqp_load.pump([publisher], [], 10_000, 500, receive=0)
    consumer = Consumer(port)
    consumer.subscribe(STALLED, 0, filler)
    return consumer.socket


def _repeat(sock, request, stop):
    burst = request * (BURST_BYTES // len(request))
    with sock:
        for _ in range(FLOOD_BYTES_MAX // len(burst)):
            if stop.is_set():
                sock.shutdown(socket.SHUT_RDWR)
                return
            sock.sendall(burst)


def _discard_replies(sock):
    while sock.recv(1 << 20):
        pass


def _reconnect(port, stop):
    """Crowds of strangers, each of whom is greeted and vanishes."""
    while not stop.is_set():
        crowd = [dial(port) for _ in range(500)]
        for sock in crowd:
            sock.sendall(b"AMQP\0\0\x09\x01")
        for sock in crowd:
            sock.recv(1)
        for sock in crowd:
            reset(sock)
