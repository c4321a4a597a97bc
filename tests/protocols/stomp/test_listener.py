"""The listener in a whole broker, with real sockets: its settings, the test kit, the HTTP API and TLS."""

import json
import socket
import ssl
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

from qmesh.service import BrokerOptions, OptionError
from qmesh.testing import TemporaryBroker, TestCase
from tests.protocols.stomp.harness import frame, frames_in
from tests.support.certificates import Certificates
from tests.support.processes import PATIENCE

GUEST = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="}


def exchange(link, *frames):
    """Send frames, and return the next one from the broker."""
    link.sendall(b"".join(frames))
    data = b""
    while not data.endswith(b"\0"):
        data += (more := link.recv(1))
        assert more, "the broker hung up"
    return frames_in(data)[0]


class ListenerTests(TestCase):
    def start(self, **settings):
        self.broker = self.enterContext(TemporaryBroker(**settings))

    def dial(self):
        address = self.broker.addresses("stomp")[0]
        return self.enterContext(socket.create_connection((address.host, address.port), PATIENCE))

    def test_it_is_off_unless_named(self):
        self.start()
        self.assertEqual(self.broker.addresses("stomp"), [])

    def test_origins_are_spelled_as_browsers_do(self):
        options = BrokerOptions(stomp_origins="HTTPS://App.Example:443/, http://[::1]:8080")
        self.assertEqual(options.stomp_origins, ("https://app.example", "http://[::1]:8080"))
        for origin in "*", "localhost:3000", "http://a/page", "null":
            self.assertIn("not an origin", str(self.assertRaises(OptionError, BrokerOptions, stomp_origins=origin)))

    def test_a_receipt_waits_for_the_sync_and_then_outlasts_a_power_cut(self):
        self.start(stomp=0)
        link = self.dial()
        exchange(link, frame("CONNECT"))
        self.broker.stall_disk()
        link.sendall(frame("SEND", b"1", destination="q", receipt=1))
        self.broker.advance(0)
        link.setblocking(False)
        self.assertRaises(BlockingIOError, link.recv, 1)
        link.settimeout(PATIENCE)
        self.broker.resume_disk()
        self.assertEqual(exchange(link).command, "RECEIPT")
        self.broker.cut_power()
        self.assertEqual([each.body for each in self.broker.queue_messages("q")], [b"1"])
        link = self.dial()
        exchange(link, frame("CONNECT"))
        self.broker.stop()
        self.assertEqual(exchange(link).body, b"the broker is stopping")

    def test_an_operator_sees_and_closes_a_connection(self):
        self.start(stomp=0)
        link = self.dial()
        exchange(link, frame("CONNECT", accept_version="1.2"))
        exchange(link, frame("SUBSCRIBE", destination="q", id="mine", ack="client", prefetch_count=7, receipt=1))

        def ask(path, method="GET"):
            with urlopen(Request(self.broker.http_url + path, headers=GUEST, method=method), timeout=PATIENCE) as reply:
                return reply.read()

        [connection], [consumer] = json.loads(ask("/api/connections")), json.loads(ask("/api/consumers"))
        self.assertEqual((connection["protocol"], connection["user"]), ("STOMP 1.2", "guest"))
        self.assertEqual((consumer["consumer_tag"], consumer["prefetch_count"]), ("mine", 7))
        self.assertIn("stomp", [each["protocol"] for each in json.loads(ask("/api/overview"))["listeners"]])
        ask("/api/connections/" + connection["name"].replace(" ", "%20"), "DELETE")
        self.assertEqual(exchange(link).command, "ERROR")

    def test_a_client_certificate_is_a_login(self):
        files = Certificates(self.enterContext(TemporaryDirectory()))
        tls = {"tls_certificate": files.certificate, "tls_key": files.key, "tls_client_ca": files.ca}
        self.start(stomp="tls://127.0.0.1:0", admin_user="ann", admin_password="a long password", **tls)
        for user, answer in ("ann", "CONNECTED"), ("bob", "ERROR"):
            context = ssl.create_default_context(cafile=files.ca)
            context.load_cert_chain(*files.client(user))
            with context.wrap_socket(self.dial(), server_hostname="localhost") as link:
                self.assertEqual(exchange(link, frame("CONNECT")).command, answer)
