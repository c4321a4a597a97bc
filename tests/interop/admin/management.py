"""A client of the management API, for qmesh and RabbitMQ alike."""

import base64
import contextlib
import http.client
import json
import subprocess
import sys

from tests.support.processes import LOOPBACK
from tests.support.rabbitmq import RABBITMQADMIN


class Management:
    """One broker's management API, through rabbitmqadmin or directly."""

    def __init__(self, port, amqp_url, *flags):
        self.port, self.amqp_url, self.flags = port, amqp_url, flags

    def run(self, *words):
        command = [sys.executable, RABBITMQADMIN, "--host", LOOPBACK, "--port", self.port, *self.flags, *words]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=90)

    def __call__(self, *words):
        done = self.run(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *words):
        return json.loads(self("--format=raw_json", *words))

    def ask(self, method, path, body=None, login="guest:guest"):
        headers = {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()}
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=90)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(method, "/api" + path, data, headers | {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")

    def do(self, method, path, body=None, **options):
        status, answer = self.ask(method, path, body, **options)
        assert status < 300, answer
        return answer

    def get(self, path):
        return self.do("GET", path)
