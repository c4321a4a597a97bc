"""STOMP clients on embedded channels, and a core whose clock the test moves."""

import re
from types import SimpleNamespace
from typing import NamedTuple

import attrs

from qmesh.broker import Broker
from qmesh.net import Address, ChannelInitializer, ChannelOptions, EmbeddedChannel
from qmesh.protocols.stomp.server.listener import make_service
from qmesh.service.options import plugins_with
from tests.broker.harness import CoreTestCase

LOCAL = Address("tcp", "127.0.0.1", 61613)
HERE = Address("tcp", "127.0.0.1", 2)


class Received(NamedTuple):
    command: str
    headers: dict
    body: bytes


def frame(command, body=b"", /, **headers):
    """Underscores in a header's name stand for hyphens. Nothing is escaped."""
    lines = [command, *(f"{name.replace('_', '-')}:{value}" for name, value in headers.items())]
    return "\n".join(lines).encode() + b"\n\n" + body + b"\0"


def frames_in(data):
    """Reads what the broker wrote, without the code under test. Nothing is unescaped."""
    found = []
    while data := data.lstrip(b"\n"):
        head, _, rest = data.partition(b"\n\n")
        command, *lines = head.decode().split("\n")
        headers = dict(line.split(":", 1) for line in lines)
        assert len(headers) == len(lines)
        size = int(headers.get("content-length", 0))
        assert rest[size] == 0
        found.append(Received(command, headers, rest[:size]))
        data = rest[size + 1 :]
    return found


class Client:
    def __init__(self, channel):
        self.channel = channel

    def write(self, *frames):
        """Send them in one read, and return the frames that have come since the last call."""
        self.channel.write_inbound(b"".join(frames))
        return self.read()

    def send(self, command, body=b"", /, **headers):
        return self.write(frame(command, body, **headers))

    def read(self):
        self.channel.advance(0)
        return frames_in(self.channel.read_outbound_bytes())


class StompTestCase(CoreTestCase):
    origins = ()

    def start(self, **settings):
        self.settings = attrs.evolve(self.settings, **settings)
        self.broker = Broker(self.loop, self.disk, plugins_with(()), self.settings, self.now)
        self.host = self.broker.virtual_host("/")
        self.pump()
        context = SimpleNamespace(
            broker=self.broker,
            options=SimpleNamespace(stomp_origins=self.origins, message_bytes_max=self.settings.message_bytes_max),
            listen=lambda initialize: setattr(self, "initialize", initialize),
            announce=lambda *_: None,
        )
        make_service(context)

    def open(self, remote_address=HERE):
        options = ChannelOptions(memory_budget=self.broker.alarm.memory)
        handler = ChannelInitializer(self.initialize)
        return Client(
            EmbeddedChannel(
                handler, loop=self.loop, options=options, local_address=LOCAL, remote_address=remote_address
            )
        )

    def connect(self, version="1.2", **headers):
        client = self.open()
        [client.connected] = client.send("CONNECT", accept_version=version, **headers)
        self.assertEqual(client.connected.command, "CONNECTED", client.connected)
        return client

    def fill(self, queue, *bodies):
        self.connect().write(*(frame("SEND", body, destination=f"/queue/{queue}") for body in bodies))

    def bodies_in(self, queue):
        """Takes them out."""
        client = self.connect()
        received = client.send("SUBSCRIBE", destination=f"/queue/{queue}", id=1)
        client.send("DISCONNECT")
        return [each.body for each in received]

    def assert_refused(self, client, received, pattern):
        """The last frame is an ERROR that matches, and the connection has ended."""
        self.assertEqual([each.command for each in received[-1:]], ["ERROR"])
        self.assertTrue(re.search(pattern, received[-1].body.decode()), received[-1])
        self.assertFalse(client.channel.is_active)
