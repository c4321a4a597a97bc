"""The HTTP API's paths, queries, cursors and bodies, each sent to a new broker in memory, and every form of login."""

import base64
import json
import re

from twisted.logger import globalLogPublisher
from twisted.web.http_headers import Headers

from qmesh.admin import guards
from qmesh.admin.errors import HttpError
from qmesh.broker import BrokerError
from qmesh.broker.access.passwords import from_rabbitmq
from qmesh.net import EmbeddedChannel
from qmesh.protocols.amqp.sasl import Sasl
from qmesh.protocols.amqp09.server.handshake import _amqplain
from qmesh.protocols.amqp09.wire.tables import encode_table
from qmesh.protocols.rocketmq.wire.errors import Malformed
from qmesh.protocols.rocketmq.wire.frames import Command, decode_commands, encode_command
from qmesh.protocols.rocketmq.wire.signing import AccessKey, take_signature
from tests.admin.harness import ROUTES, HttpTestCase, request_bytes
from tests.fuzz.harness import Parser, Target, text_parser

GUEST = b"Basic " + base64.b64encode(b"guest:guest")
HASH = base64.b64encode(bytes(36)).decode()
NAMES = {"vhost": "%2F", "queue": "q", "topic": "t", "exchange": "amq.topic", "source": "amq.topic", "position": "1"}
QUERIES = [
    "?name=q&use_regex=true&sort=a.b&page=1&page_size=2&columns=name,a.b&cursor=0.0",
    "?key=q&limit=1&body_bytes=1&cursor=1.0.0",
]
ARGUMENTS = {"x-message-ttl": 5, "a": [1.5, {"b": None}]}
PERMISSION = {"configure": "^a", "write": ".*", "read": ""}
BODIES = {
    "PUT /api/queues/%2F/new": {"durable": True, "arguments": ARGUMENTS},
    "PUT /api/exchanges/%2F/e": {"type": "topic", "arguments": ARGUMENTS},
    "PUT /api/users/u": {"password_hash": HASH, "tags": "a,b", "secret_key": "0123456789abcdef"},
    "PUT /api/topics/t": {"partitions": 2, "age_ms_max": 1000, "bytes_max": 1000},
    "POST /api/bindings/%2F/e/amq.headers/q/q": {"routing_key": "a.#", "arguments": {"x-match": "any", "a": 1}},
    "POST /api/topics/t/send": {"body": "YQ==", "encoding": "base64", "keys": ["k"], "properties": {}, "delay_ms": 1},
    "POST /api/queues/%2F/q/get": {"ackmode": "ack_requeue_true", "count": 1, "truncate": 1},
    "POST /api/exchanges/%2F/amq.default/publish": {
        "routing_key": "q",
        "payload": "a",
        "properties": {"headers": ARGUMENTS, "priority": 1, "expiration": 5, "timestamp": 1},
    },
    "POST /api/queues/%2F/q/dead-letters/replay": {"all": True, "cursor": "9999.0.0"},
    "POST /api/groups/g/reset": {"topic": "t", "to": 1},
    "POST /api/definitions": {
        "vhosts": [{"name": "v", "metadata": {"tags": []}}],
        "users": [{"name": "u", "password_hash": HASH, "tags": ["a"]}],
        "permissions": [{"user": "u", "vhost": "v", **PERMISSION}],
        "queues": [{"name": "q", "vhost": "v", "arguments": ARGUMENTS}],
        "bindings": [{"source": "amq.topic", "destination": "q", "destination_type": "queue", "routing_key": "*"}],
        "policies": [{"name": "p"}],
    },
}


class Server(HttpTestCase):
    def __init__(self):
        super().__init__()
        self.setUp()
        self.declare()
        self.put_message("", "q")
        self.ask("PUT", "/api/topics/t")


def send(data):
    """The server answers whatever goes wrong, so a fault shows only in its log."""
    events, server = [], Server()
    globalLogPublisher.addObserver(events.append)
    try:
        server.connect().write_inbound(data)
        server.pump()
    finally:
        globalLogPublisher.removeObserver(events.append)
    for event in events:
        if "log_failure" in event:
            event["log_failure"].raiseException()


def send_request(data):
    """A method and a path on one line, then the body."""
    line, _, body = data.partition(b"\n")
    send(b"%b HTTP/1.1\r\nAuthorization: %b\r\nContent-Length: %d\r\n\r\n%b" % (line, GUEST, len(body), body))


def sample_requests(_):
    for route in ROUTES:
        path = re.sub(r"\{(\w+)\*?\}", lambda match: NAMES.get(match[1], "a"), route.path)
        yield from (f"{route.method} {path}{query}".encode() for query in (QUERIES if route.method == "GET" else [""]))
    yield from (f"{line}\n{json.dumps(body)}".encode() for line, body in BODIES.items())


def sample_streams(_):
    yield request_bytes("GET", "/healthz", user=None, headers={"Origin": "http://localhost:15672"}) * 2
    chunked = {"Content-Length": None, "Transfer-Encoding": "chunked", "Expect": "100-continue"}
    yield request_bytes("PUT", "/api/vhosts/v", b"2\r\n{}\r\n0\r\n\r\n", user=None, headers=chunked)


def read_signature(data):
    commands = []
    decode_commands(data, commands)
    return list(map(take_signature, commands))


TARGET = Target(
    Parser(send_request, (), sample_requests),
    Parser(send, (), sample_streams),
    Parser(lambda data: guards.credentials_in(Headers({b"Authorization": [data]})), HttpError, lambda _: [GUEST]),
    Parser(lambda data: Sasl(EmbeddedChannel()).credentials("PLAIN", data), BrokerError, lambda _: [b"\0a\0b"]),
    Parser(_amqplain, BrokerError, lambda _: [encode_table({"LOGIN": "a", "PASSWORD": "b"})]),
    Parser(read_signature, Malformed, lambda _: [encode_command(AccessKey("a", "b").sign(Command(10)))]),
    text_parser(from_rabbitmq, BrokerError, [HASH]),
)
