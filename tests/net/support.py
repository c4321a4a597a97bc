"""Handlers and set-up that the network tests share."""

import functools
import itertools
import queue
import tempfile
import threading
import time
from pathlib import Path

import trustme

from qmesh import net
from qmesh.testing import TestCase

PATIENCE = 60
_names = itertools.count()


def unique_name():
    return f"net-test-{next(_names)}"


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError("the condition never held")
        time.sleep(0.002)
    return result


def pipeline_of(*makers):
    """An initializer that adds what each of `makers` returns."""

    def initialize(channel):
        for make in makers:
            channel.pipeline.add_last(make())

    return net.ChannelInitializer(initialize)


class Echo(net.InboundHandler):
    def channel_read(self, ctx, message):
        ctx.write(message)

    def channel_read_complete(self, ctx):
        ctx.flush()


class Probe(net.InboundHandler):
    """Lets a test's thread wait for what a channel receives."""

    def __init__(self):
        self.channels, self.messages, self.events, self.errors = (queue.Queue() for _ in range(4))
        self.inactive = threading.Event()

    def channel_active(self, ctx):
        self.channels.put(ctx.channel)

    def channel_read(self, ctx, message):
        self.messages.put(message)

    def user_event_triggered(self, ctx, event):
        self.events.put(event)

    def exception_caught(self, ctx, error):
        self.errors.put(error)

    def channel_inactive(self, ctx):
        self.inactive.set()

    def channel(self):
        return self.channels.get(timeout=PATIENCE)

    def message(self):
        return self.messages.get(timeout=PATIENCE)

    def event(self):
        return self.events.get(timeout=PATIENCE)

    def error(self):
        return self.errors.get(timeout=PATIENCE)

    def read(self, size):
        data = bytearray()
        while len(data) < size:
            data += self.message()
        return bytes(data)


class Recorder(net.DuplexHandler):
    """Appends `(label, method)` to `calls` for everything it sees."""

    def __init__(self, calls=None, label=None):
        self.calls = [] if calls is None else calls
        self.label = label

    @property
    def methods(self):
        return [method for _, method in self.calls]


def _recorded(method):
    def record(self, ctx, *args):
        self.calls.append((self.label, method))
        getattr(net.DuplexHandler, method)(self, ctx, *args)

    return record


for _method in {*net.IInboundHandler.names(all=True), *net.IOutboundHandler.names()}:
    setattr(Recorder, _method, _recorded(_method))


class Certificates:
    """PEM files: an authority with a server and a client that it signed, and a stranger's authority and client."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        authority, stranger = trustme.CA(), trustme.CA()
        self.ca = self._write("trusted/ca", authority.cert_pem)
        self.other_ca = self._write("other_ca", stranger.cert_pem)
        self.server = self._issue("server", authority, "localhost", "127.0.0.1")
        self.wrong_name = self._issue("wrong_name", authority, "elsewhere.test")
        self.client = self._issue("client", authority, "client.test", common_name="alice")
        self.other_client = self._issue("other_client", stranger, "client.test")

    def _issue(self, name, authority, *identities, **details):
        return self._write(name, authority.issue_cert(*identities, **details).private_key_and_cert_chain_pem)

    def _write(self, name, blob):
        path = Path(self._folder.name, f"{name}.pem")
        path.parent.mkdir(exist_ok=True)
        blob.write_to_path(str(path))
        return path


certificates = functools.cache(Certificates)


class NetTestCase(TestCase):
    def make_group(self, size=1, **settings):
        group = net.EventLoopGroup(size, **settings)
        self.addCleanup(group.shutdown, 0.1)
        return group

    def make_loop(self, **settings):
        return self.make_group(**settings).next()

    @functools.cached_property
    def group(self):
        return self.make_group(2)

    def listen(self, handler, address=0, **options):
        bootstrap = net.ServerBootstrap(self.group, child_handler=handler, child_options=net.ChannelOptions(**options))
        return bootstrap.bind(address)

    def connect(self, handler, address, **options):
        bootstrap = net.Bootstrap(self.group, handler=handler, options=net.ChannelOptions(**options))
        return bootstrap.connect(address).result(PATIENCE)

    def assert_echoes(self, address, **options):
        probe = Probe()
        channel = self.connect(probe, address, **options)
        channel.write_and_flush(b"hello")
        self.assertEqual(probe.read(5), b"hello")
        return channel

    def assert_refused(self, error_class, text, call, *args, **kwargs):
        error = self.assertRaises(error_class, call, *args, **kwargs)
        self.assertIn(text, str(error))
        return error

    def block(self, loop):
        """Hold `loop` up until the returned event is set."""
        blocked, release = threading.Event(), threading.Event()
        self.addCleanup(release.set)
        loop.execute(lambda: (blocked.set(), release.wait(PATIENCE)))
        blocked.wait(PATIENCE)
        return release
