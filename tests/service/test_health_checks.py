"""The health checks that look at a running server's ports and certificates."""

import json
import socket
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import trustme

from qmesh import BrokerInstance, BrokerOptions
from qmesh.testing import TestCase
from tests.support.processes import LOOPBACK, wait_until

LOGIN = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="}


class HealthCheckTests(TestCase):
    def serve(self, **options):
        self.broker = self.enterContext(BrokerInstance(BrokerOptions(data="memory", http=0, **options)))

    def check(self, name):
        request = urllib.request.Request(f"{self.broker.http_url.rstrip('/')}/api/health/checks/{name}", headers=LOGIN)
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                return json.load(response)["status"]
        except urllib.error.HTTPError as error:
            with error:
                return json.load(error)["status"]

    def test_the_certificate_in_use_is_judged_until_it_is_renewed(self):
        pem = Path(self.enterContext(TemporaryDirectory())) / "server.pem"

        def issue(days):
            issued = trustme.CA().issue_cert("localhost", not_after=datetime.now(UTC) + timedelta(days=days))
            issued.private_key_and_cert_chain_pem.write_to_path(pem)

        issue(days=10)
        self.serve(amqp=f"tls://{LOOPBACK}:0", tls_certificate=str(pem))
        checks = ["certificate-expiration/9/days", "certificate-expiration/2/weeks"]
        self.assertEqual(list(map(self.check, checks)), ["ok", "failed"])
        self.assertEqual([self.check(f"protocol-listener/{each}") for each in ("amqps", "amqp")], ["ok", "failed"])
        issue(days=90)
        wait_until(lambda: self.check(checks[1]) == "ok", "the renewal")

    def test_a_full_broker_is_not_ready_for_more_clients(self):
        self.serve(amqp=0, connections_max=1)
        self.assertEqual(self.check("ready-to-serve-clients"), "ok")
        port = int(self.broker.amqp_url.rpartition(":")[2].partition("/")[0])
        self.enterContext(socket.create_connection((LOOPBACK, port)))
        wait_until(lambda: self.check("below-node-connection-limit") == "failed", "the limit")
        self.assertEqual([self.check("ready-to-serve-clients"), self.check("is-in-service")], ["failed", "ok"])
