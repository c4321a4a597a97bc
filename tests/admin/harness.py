"""The HTTP server on a core that the test drives, reached through channels with no socket."""

import base64
import http.client
import io
import json

import attrs

from qmesh.admin.node import Node
from qmesh.admin.routing import load_routes
from qmesh.admin.server import AdminServer
from qmesh.broker import Broker, NeutralMessage, Permission, hash_password
from qmesh.net import Address, ChannelFuture, ChannelOptions, EmbeddedChannel
from qmesh.service.options import plugins_with
from tests.broker.harness import CoreTestCase
from tests.support.formats import Format

PASSWORD = "correct horse"
ROUTES = load_routes(plugins_with(()))
HERE = Address("tcp", "127.0.0.1", 15672)
NEARBY = Address("tcp", "127.0.0.1", 40000)


@attrs.frozen
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def reason(self):
        return self.json["reason"]


class _Received(io.BytesIO):
    """Stands in for a socket, so that the standard library judges what the server wrote."""

    def makefile(self, mode):
        return self

    def close(self):
        pass


def responses_in(data, method="GET"):
    received, responses = _Received(data), []
    while received.tell() < len(data):
        response = http.client.HTTPResponse(received, method=method)
        response.begin()
        responses.append(Response(response.status, response.headers, response.read()))
    return responses


def request_bytes(method, path, body=None, user="guest", password=None, headers=None):
    """A `body` that isn't bytes is sent as JSON. A `user` or a header that is None is left out."""
    if not isinstance(body, bytes):
        body = b"" if body is None else json.dumps(body).encode()
    password = password or ("guest" if user == "guest" else PASSWORD)
    login = user and "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    fields = {"Host": "localhost:15672", "Authorization": login, "Content-Length": len(body)} | (headers or {})
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items() if value is not None)]
    return "\r\n".join([*lines, "", ""]).encode() + body


def server_for(node, routes=None):
    """It has the routes of the broker's plugins by default, and starts no thread."""

    def at_once(task):
        done = ChannelFuture()
        done.complete_with(task)
        return done

    return AdminServer(node, load_routes(node.broker.plugins) if routes is None else routes, at_once)


class HttpTestCase(CoreTestCase):
    plugins = ()
    routes = None
    """Those of the plugins, unless a test names its own."""
    hosts = ()
    user = "guest"
    """Who asks, unless a request says otherwise."""

    def start(self, **settings):
        self.settings = attrs.evolve(self.settings, **settings)
        self.broker = Broker(self.loop, self.disk, plugins_with(self.plugins), self.settings, self.now)
        self.host = self.broker.virtual_host("/")
        self.node = Node(self.broker, hosts=lambda: self.hosts, listeners=lambda: [("http", HERE)])
        self.server = server_for(self.node, self.routes)
        self.pump()

    def add_user(self, name, tags=(), vhost="/", **patterns):
        """Its password is `PASSWORD`. With no patterns it has no permissions at all."""
        user = self.broker.users.put(name, password_hash=hash_password(PASSWORD.encode(), cost=1), tags=tags)
        if patterns:
            self.broker.users.permit(name, vhost, Permission(**patterns))
        return user

    def put_message(self, exchange, key, body=b"hello", **fields):
        """Publish as an AMQP 0-9-1 client would."""
        neutral = NeutralMessage(body=body, exchange=exchange, routing_key=key, **fields)
        self.host.publish(exchange, key, self.broker.codecs[Format.AMQP_0_9_1].encode(neutral))
        self.pump()

    def connect(self, remote_address=NEARBY, local_address=HERE):
        options = ChannelOptions(memory_budget=self.broker.alarm.memory)
        channel = EmbeddedChannel(
            loop=self.loop, options=options, local_address=local_address, remote_address=remote_address
        )
        self.server.initialize(channel)
        self.pump()
        return channel

    def exchange_bytes(self, channel, data, method="GET"):
        channel.write_inbound(data)
        self.pump()
        return responses_in(channel.read_outbound_bytes(), method)

    def request(self, method, path, body=None, **options):
        channel = self.connect()
        data = request_bytes(method, path, body, **{"user": self.user} | options)
        [response] = self.exchange_bytes(channel, data, method)
        channel.finish()
        return response

    def ask(self, method, path, body=None, status=None, **options):
        """The JSON of a reply that has that status, or else any status of success."""
        response = self.request(method, path, body, **options)
        self.assertIn(response.status, [status] if status else [200, 201, 204], response.body)
        return response.json if response.body else None

    def get(self, path, **options):
        return self.ask("GET", path, **options)
