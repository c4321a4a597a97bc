"""Runs the command in this process, against a real broker."""

import json
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pika
from click.testing import CliRunner

from qmesh import BrokerInstance, BrokerOptions
from qmesh.cli import main
from qmesh.testing import TestCase

HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x1b]0;t\x07\x9b\r\n\u202e"
HOSTILE_SHOWN = r"[bold red]x[/] :smile: \x1b[2J\x1b]0;t\x07\x9b\r\n\u202e"
CHALLENGE = b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="%s"\r\n\r\n'


class CliTestCase(TestCase):
    """Until a broker is started, the command is pointed at a closed port of the test's own, never at the default."""

    def setUp(self):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("QMESH_", "NAMESRV_"))}
        self.enterContext(mock.patch.dict(os.environ, kept, clear=True))
        closed = self.enterContext(socket.socket())
        closed.bind(("127.0.0.1", 0))
        self.closed_port = closed.getsockname()[1]
        os.environ["QMESH_URL"] = f"http://127.0.0.1:{self.closed_port}"

    def start(self, **options):
        options = {"data": "memory", "amqp": 0, "rocketmq": 0, "nameserver": 0, "http": 0} | options
        self.broker = self.enterContext(BrokerInstance(BrokerOptions(**options)))
        if options["http"] != "off":
            os.environ["QMESH_URL"] = self.broker.http_url
        return self.broker

    def port(self, listener):
        return self.broker.addresses(listener)[0].port

    def log_in(self, user, password):
        os.environ["QMESH_URL"] = self.broker.http_url.replace("://", f"://{user}@")
        os.environ["QMESH_PASSWORD"] = password

    def qmesh(self, command, *more, status=0, input=None, **env):
        """`command` is split at its spaces."""
        arguments = [*command.split(), *map(str, more)]
        result = CliRunner().invoke(main, arguments, input, env, catch_exceptions=False, color=True, prog_name="qmesh")
        self.assertEqual(result.exit_code, status, result.output)
        return result

    def json(self, command, *more, **options):
        return json.loads(self.qmesh(command, *more, "--json", **options).stdout)

    def rows(self, command, *more):
        return [line.split() for line in self.qmesh(command, *more).stdout.splitlines()[1:]]

    def fails(self, status, pattern, command, *more, **options):
        self.assertRegex(self.qmesh(command, *more, status=status, **options).stderr, pattern)

    def channel(self):
        channel = self.enterContext(pika.BlockingConnection(pika.URLParameters(self.broker.amqp_url))).channel()
        channel.confirm_delivery()
        return channel

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not (result := condition()):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)
        return result

    def stub(self, answer, to_strangers=CHALLENGE % b"qmesh"):
        """The URL of a server that gives `answer` to every request with a login, and a list of those requests."""
        paths = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if "Authorization" in self.headers:
                    paths.append(self.path)
                self.wfile.write(answer if "Authorization" in self.headers else to_strangers)

            do_PUT = do_POST = do_DELETE = do_GET

            def log_message(self, *_):
                pass

        server = self.enterContext(HTTPServer(("127.0.0.1", 0), Handler))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", paths
