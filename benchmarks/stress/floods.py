"""Clients that send as fast as the broker lets them.

Each function takes a server, prepares it, and returns the step to repeat. A step ends within a few seconds.
"""

import contextlib
import itertools
import json
import threading
from functools import partial

from benchmarks import amqp010_load, amqp10_load, amqp_load
from benchmarks.amqp_load import BODY, DURABLE, EXCLUSIVE, HEADER, HEARTBEAT, NO_WAIT, Connection, frame
from benchmarks.stress.clients import dial, http_request, reset, rocketmq_request, rocketmq_send
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.frames import encode_frame
from qmesh.protocols.rocketmq.wire.codes import Request

STALLED = "stalled"
BURST_BYTES = 256 * 1024
QUEUES = [f"subscriber-{number}" for number in range(5000)]
BROADCASTS = 500
CROWD = 500
TOPIC = "flood"
TOPIC_EXCHANGE = f"qmesh.topic.{TOPIC}"


def _message(body, exchange=""):
    header = frame(HEADER, b"\0\x3c\0\0" + len(body).to_bytes(8) + b"\x10\0\x02")
    return amqp_load.publish_to(exchange, STALLED) + header + (frame(BODY, body) if body else b"")


def _repeat(listener, request, server, connect=Connection):
    """Send `request` over and over, without waiting for an answer."""
    port = server.port_of[listener]
    sock = connect(port).socket if listener == "amqp" else dial(port)
    _discard_replies(sock)
    return partial(sock.sendall, request * max(BURST_BYTES // len(request), 1))


def _discard_replies(sock):
    def read():
        with contextlib.suppress(OSError):
            while sock.recv(1 << 20):
                pass

    sock.settimeout(None)
    threading.Thread(target=read, daemon=True).start()


# Fan-outs


def _bind_queues(server, exchange="amq.fanout", queues=QUEUES):
    with contextlib.closing(Connection(server.amqp_port)) as client:
        if exchange == TOPIC_EXCHANGE:
            client.call(amqp_load.declare_exchange(exchange, "topic"))
        client.call(*(amqp_load.declare_queue(queue, 0) for queue in queues))
        client.call(*(amqp_load.bind_queue(queue, exchange, "#") for queue in queues))


def _fan_out(listener, request, server, exchange="amq.fanout"):
    _bind_queues(server, exchange)
    return _repeat(listener, request, server)


def _fan_out_to_consumers(server):
    step = _fan_out("amqp", _message(b"price=1", "amq.fanout"), server)
    for at in range(0, len(QUEUES), 100):
        client = Connection(server.amqp_port)
        client.call(*(amqp_load.consume(queue, no_ack=True) for queue in QUEUES[at : at + 100]))
        _discard_replies(client.socket)
    return step


def _conversions(server):
    """Tiny messages for twenty consumers of another version."""
    _bind_queues(server, queues=QUEUES[:20])
    for queue in QUEUES[:20]:
        client = amqp010_load.Connection(server.amqp_port)
        credit = [m.MessageFlow("c", unit, m.UNLIMITED) for unit in (m.BYTES, m.MESSAGES)]
        client.call(m.MessageSubscribe(queue, "c", m.ACCEPT_NONE), *credit)
        _discard_replies(client.socket)
    return _repeat("amqp", _message(b"price=1", "amq.fanout"), server)


def _confirmed_fan_out(new_publisher, server):
    _bind_queues(server)
    publisher = new_publisher(server.amqp_port)
    return lambda: amqp_load.pump([publisher], [], publisher.sent + BROADCASTS, BROADCASTS, receive=0)


# Declarations


def _bound_queues():
    declare = [amqp_load.declare_queue(queue, DURABLE | NO_WAIT) for queue in QUEUES]
    bind = [amqp_load.bind_queue(queue, "amq.topic", f"{queue}.#") for queue in QUEUES]
    return b"".join([*itertools.chain(*zip(declare, bind, strict=True)), *map(amqp_load.delete_queue, QUEUES)])


def _queues_in_0_10():
    commands = [*(m.QueueDeclare(queue, durable=True) for queue in QUEUES), *map(m.QueueDelete, QUEUES)]
    return b"".join(amqp010_load.frame(1, command) for command in commands)


def _dynamic_links():
    handles = range(1000)
    attaches = [p.Attach(str(handle), handle, p.RECEIVER, source=p.Source(dynamic=True)) for handle in handles]
    return b"".join(encode_frame(0, each) for each in [*attaches, *(p.Detach(handle, True) for handle in handles)])


def _topics():
    shape = {"readQueueNums": 8, "writeQueueNums": 8, "perm": 6, "order": "false"}
    create = [rocketmq_request(Request.UPDATE_AND_CREATE_TOPIC, topic=name, **shape) for name in QUEUES[:1000]]
    return b"".join(create + [rocketmq_request(Request.DELETE_TOPIC_IN_BROKER, topic=name) for name in QUEUES[:1000]])


def _queues_over_http():
    return b"".join(http_request(verb, f"/api/queues/%2F/{queue}") for verb in ("PUT", "DELETE") for queue in QUEUES)


def _abandon_queues(server):
    """A client declares thousands of exclusive queues, consumes from each, and vanishes."""

    def step():
        client, names = Connection(server.amqp_port), [f"{next(numbers)}" for _ in QUEUES]
        client.call(*(amqp_load.declare_queue(name, EXCLUSIVE) for name in names))
        client.call(*map(amqp_load.consume, names[:1000]))
        reset(client.socket)

    numbers = itertools.count()
    return step


# Connection storms


def _storm(listener, greeting, server, count=CROWD):
    """Crowds of strangers, each of whom is answered and vanishes."""

    def step():
        crowd = [dial(server.port_of[listener]) for _ in range(count)]
        for sock in crowd:
            sock.sendall(greeting)
        for sock in crowd:
            sock.recv(1)
        for sock in crowd:
            reset(sock)

    return step


def _logins(server):
    def step():
        for client in [Connection(server.amqp_port) for _ in range(CROWD)]:
            reset(client.socket)

    return step


_HTTP_BROADCAST = http_request(
    "POST", "/api/exchanges/%2F/amq.fanout/publish", json.dumps({"routing_key": "", "payload": "price=1"})
)
_ROUTE_REQUEST = rocketmq_request(Request.GET_ROUTEINFO_BY_TOPIC, topic="TBW102")

FLOODS = {
    "messages": partial(_repeat, "amqp", _message(bytes(1024))),
    "empty-messages": partial(_repeat, "amqp", _message(b"")),
    "rocketmq-messages": partial(_repeat, "rocketmq", rocketmq_send(TOPIC, b"x")),
    "heartbeats": partial(_repeat, "amqp", frame(HEARTBEAT, b"", 0)),
    "small-requests": partial(_repeat, "amqp", amqp_load.method(60, 10, bytes(7))),
    "route-requests": partial(_repeat, "nameserver", _ROUTE_REQUEST),
    "conversions": _conversions,
    "fan-out": partial(_fan_out, "amqp", _message(b"price=1", "amq.fanout")),
    "fan-out-consumed": _fan_out_to_consumers,
    "fan-out-0-10": partial(_confirmed_fan_out, lambda port: amqp010_load.Publisher(port, "", 8, False, "amq.fanout")),
    "fan-out-1.0": partial(
        _confirmed_fan_out, lambda port: amqp10_load.Publisher(port, "/exchanges/amq.fanout", 8, False)
    ),
    "fan-out-rocketmq": partial(_fan_out, "rocketmq", rocketmq_send(TOPIC, b"price=1"), exchange=TOPIC_EXCHANGE),
    "fan-out-http": partial(_fan_out, "http", _HTTP_BROADCAST),
    "declarations": partial(
        _repeat, "amqp", amqp_load.declare_queue("q", DURABLE | NO_WAIT) + amqp_load.delete_queue("q")
    ),
    "passing-queues": partial(_repeat, "amqp", amqp_load.declare_queue("q", NO_WAIT) + amqp_load.delete_queue("q")),
    "bound-queues": lambda server: _repeat("amqp", _bound_queues(), server),
    "abandoned-queues": _abandon_queues,
    "declarations-0-10": lambda server: _repeat("amqp", _queues_in_0_10(), server, amqp010_load.Connection),
    "declarations-1.0": lambda server: _repeat("amqp", _dynamic_links(), server, amqp10_load.Connection),
    "declarations-rocketmq": lambda server: _repeat("rocketmq", _topics(), server),
    "declarations-http": lambda server: _repeat("http", _queues_over_http(), server),
    "connections": partial(_storm, "amqp", b"AMQP\0\0\x09\x01"),
    "connections-0-10": partial(_storm, "amqp", b"AMQP\x01\x01\0\x0a"),
    "connections-1.0": partial(_storm, "amqp", b"AMQP\x03\x01\0\0"),
    "connections-rocketmq": partial(_storm, "rocketmq", rocketmq_send(TOPIC, b"x")),
    "connections-http": partial(_storm, "http", http_request("GET", "/healthz"), count=100),
    "logins": _logins,
}
