"""Whether memory and descriptors stay flat while clients and their queues come and go."""

import contextlib
import http.client
import random
import statistics
import sys
import time
import uuid

import psutil

from benchmarks import amqp010_load, amqp10_load, amqp_load
from benchmarks.amqp_load import AUTO_DELETE, DURABLE, EXCLUSIVE, Connection, Consumer, Publisher
from benchmarks.measure import Bar, Result
from benchmarks.servers import GUEST_LOGIN, TlsQmesh
from benchmarks.stress.clients import RocketMQClient, dial, reset, rocketmq_request, rocketmq_send
from qmesh.protocols.rocketmq.wire.bodies import ConsumerData, Subscription
from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request
from tests.support.processes import LOOPBACK

GROWTH_MIB_MAX = 2
GROWTH_DESCRIPTORS_MAX = 2
QUARTERS = ("first", "second", "third", "last")
SAMPLES = 120
MESSAGE_COUNT = 4
SIZE = 200
# Small, so that they are full early on, and so that the log is rolled and compacted many times.
STORE_FLAGS = ("--cache-bytes=256KiB", "--segment-bytes=1MiB")


class Visitors:
    """Each `visit_` method is one short stay. Every client in it leaves politely or by a reset, as chance has it."""

    def __init__(self, server):
        self._server = server
        self._port = server.amqp_port
        self._chance = random.Random(0)
        self._filler = amqp_load.new_filler(SIZE)
        self._owner = Connection(self._port)
        self._visits = [getattr(self, name) for name in dir(self) if name.startswith("visit_")]

    def send_one(self):
        self._chance.choice(self._visits)(uuid.uuid4().hex)

    def visit_exclusive_queue(self, queue):
        client = Publisher(self._port, heartbeat=60).prepare(queue, self._filler)
        client.call(amqp_load.declare_queue(queue, EXCLUSIVE), amqp_load.bind_queue(queue, "amq.topic", f"{queue}.#"))
        self._exchange(client)
        self._leave(client)

    def visit_auto_delete_queue(self, queue):
        self._owner.call(amqp_load.declare_queue(queue, AUTO_DELETE))
        self._use(queue, Publisher(self._port).prepare(queue, self._filler), Consumer(self._port))

    def visit_durable_queue(self, queue):
        with self._durable(queue):
            self._use(queue, Publisher(self._port).prepare(queue, self._filler, headers=True), Consumer(self._port))

    def visit_over_tls(self, queue):
        publisher = Publisher(self._server.tls_port, tls=self._server.tls).prepare(queue, self._filler)
        with self._durable(queue):
            self._use(queue, publisher, Consumer(self._port))

    def visit_in_other_versions(self, queue):
        writing, reading = self._chance.choices([amqp010_load, amqp10_load], k=2)
        with self._durable(queue):
            self._use(queue, writing.Publisher(self._port, queue, SIZE, False), reading.Consumer(self._port))

    def visit_rocketmq(self, _):
        """Ask for a route, join a group, send, and leave a long poll behind."""
        topic = group = f"churn-{self._chance.randrange(4)}"
        client, asker = (RocketMQClient(self._server.port_of[listener]) for listener in ("rocketmq", "nameserver"))
        offset = int(client.call(rocketmq_send(topic, self._filler)).fields["queueOffset"]) + 1
        asker.call(rocketmq_request(Request.GET_ROUTEINFO_BY_TOPIC, topic=topic))
        client.introduce(ConsumerData(group, subscription_data_set=[Subscription(topic)]))
        place = {"consumerGroup": group, "topic": topic, "queueId": 0, "queueOffset": offset, "commitOffset": offset}
        terms = {"maxMsgNums": 1, "suspendTimeoutMillis": 15_000, "subVersion": 0}
        flags = PullFlag.SUSPEND | PullFlag.COMMIT_OFFSET
        client.socket.sendall(rocketmq_request(Request.PULL_MESSAGE, sysFlag=int(flags), **place, **terms))
        self._drop(client.socket, asker.socket)

    def visit_http(self, _):
        client = http.client.HTTPConnection(LOOPBACK, self._server.port_of["http"], amqp_load.STALL_SECONDS)
        client.request("GET", "/api/overview", headers=GUEST_LOGIN)
        if (response := client.getresponse()).status != 200:
            sys.exit(f"the broker refused: {response.read()}")
        self._drop(client.sock)

    def visit_as_stranger(self, _):
        """Get part of the way into some protocol, which may be the wrong one."""
        sock = dial(self._chance.choice([*self._server.port_of.values(), self._server.tls_port]))
        sock.sendall(self._chance.choice([b"", b"AMQP", b"AMQP\0\0\x09\x01", b"GET / HTTP/1.1\r\n", b"\x16\x03\x01"]))
        self._drop(sock)

    @contextlib.contextmanager
    def _durable(self, queue):
        self._owner.call(amqp_load.declare_queue(queue, DURABLE), amqp_load.bind_queue(queue, "amq.direct", queue))
        yield
        self._owner.call(amqp_load.delete_queue(queue))

    def _use(self, queue, publisher, consumer):
        """The consumer may leave with deliveries unacknowledged."""
        self._exchange(publisher)
        consumer.subscribe(queue, MESSAGE_COUNT, publisher.filler)
        if self._chance.random() < 0.5:
            amqp_load.pump([], [consumer], 0, 0, receive=MESSAGE_COUNT)
            consumer.finish()
            self._leave(consumer)
        else:
            reset(consumer.socket)
        self._leave(publisher)

    def _exchange(self, publisher):
        amqp_load.pump([publisher], [], MESSAGE_COUNT, MESSAGE_COUNT, receive=0)

    def _leave(self, client):
        if self._chance.random() < 0.5:
            client.close()
        else:
            reset(client.socket)

    def _drop(self, *sockets):
        for sock in sockets:
            self._chance.choice([reset, type(sock).close])(sock)


def churn(minutes, rate):
    """Connections and queues that come and go, in every protocol."""
    with TlsQmesh(*STORE_FLAGS) as server:
        process, visitors = psutil.Process(server.pid), Visitors(server)
        started, visits, samples = time.monotonic(), 0, []
        for number in range(1, SAMPLES + 1):
            while (elapsed := time.monotonic() - started) < minutes * 60 * number / SAMPLES:
                time.sleep(max(visits / rate - elapsed, 0))
                visitors.send_one()
                visits += 1
            samples.append({"mib": server.private_mib(), "descriptors": process.num_fds()})
            if number % 6 == 0:
                print(f"{elapsed:.0f} s, {visits} visits: {samples[-1]}", file=sys.stderr)
        cores, failures = server.cpu_seconds() / (minutes * 60), server.log.count("Traceback")
        if failures:
            print(server.log[server.log.index("Traceback") - 200 :][:4000], file=sys.stderr)

    size = SAMPLES // len(QUARTERS)
    table = {
        f"{quarter} quarter": {
            name: statistics.median(each[name] for each in samples[at : at + size]) for name in samples[0]
        }
        for quarter, at in zip(QUARTERS, range(0, SAMPLES, size), strict=True)
    }
    _, warm, _, last = table.values()
    bars = [
        Bar("MiB gained from the second quarter to the last", last["mib"] - warm["mib"], at_most=GROWTH_MIB_MAX),
        Bar("Descriptors gained", last["descriptors"] - warm["descriptors"], at_most=GROWTH_DESCRIPTORS_MAX),
        Bar("Tracebacks in the log", failures, at_most=0),
    ]
    return Result("churn", f"{visits:,} visits in {minutes:g} minutes, on {cores:.2f} of a core", table, bars)
