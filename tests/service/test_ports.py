import socket
import ssl
from contextlib import closing
from http.client import HTTPConnection

import attrs
from cryptography.hazmat.primitives import serialization

from qmesh.listeners import LISTENERS
from qmesh.net import Address, EmbeddedEventLoop, ServerChannel
from qmesh.plugin.values import MEMORY
from qmesh.service import BrokerInstance, BrokerOptions, StartupError
from qmesh.service.certificates import Certificates
from qmesh.service.ports import Ports
from tests.net.support import PATIENCE, Echo, NetTestCase, certificates, eventually
from tests.support.logs import capture_log
from tests.support.processes import LOOPBACK

PLAIN, TLS = f"{LOOPBACK}:0", f"tls://{LOOPBACK}:0"


class PortsTestCase(NetTestCase):
    def setUp(self):
        self.declared = {each.name: each for each in LISTENERS}

    def make_ports(self, boss, workers, options):
        return Ports(boss, workers, options, self.enterContext(closing(Certificates(options))))

    def serve(self, listeners, guarded=False, **settings):
        """Echo on each listener's address."""
        self.ports = self.make_ports(self.group.next(), self.group, BrokerOptions(**settings))
        for listener, address in listeners.items():
            self.ports.check(listener, [address], guarded)
            self.ports.bind(self.declared[listener], [address], lambda channel: channel.pipeline.add_last(Echo()))

    def dial(self, listener):
        peer = socket.create_connection((LOOPBACK, self.ports.addresses(listener)[0].port), PATIENCE)
        self.addCleanup(peer.close)
        return peer

    def is_served(self, peer):
        try:
            peer.sendall(b"x")
            return peer.recv(1) == b"x"
        except (ConnectionError, ssl.SSLError):
            return False


class WidthTests(PortsTestCase):
    def test_a_wide_address_needs_an_administrator_or_allow_anonymous(self):
        def check(guarded, **settings):
            self.make_ports(EmbeddedEventLoop(), None, BrokerOptions(**settings)).check("http", ["0.0.0.0:0"], guarded)

        self.assert_refused(StartupError, "define an administrator", check, False)
        check(True)
        check(False, allow_anonymous=True)

    def test_so_does_one_that_turns_out_wide(self):
        self.patch(ServerChannel, "addresses", [Address("tcp", "192.0.2.1", 1)])
        self.assert_refused(StartupError, "open to other machines", self.serve, {"amqp": PLAIN})
        self.serve({"amqp": PLAIN}, guarded=True)

    def test_nobody_behind_a_proxy_is_on_loopback(self):
        self.serve({"amqp": f"haproxy:tcp:0:interface={LOOPBACK}"})
        for claim, host in [("TCP4 192.0.2.7", "192.0.2.7"), ("TCP4 127.0.0.1", LOOPBACK), ("UNKNOWN", LOOPBACK)]:
            peer = self.dial("amqp")
            (channel,) = eventually(self.ports.connections)
            self.assertFalse(channel.remote_address.is_loopback)
            peer.sendall(f"PROXY {claim} 127.0.0.1 4000 5672\r\n".encode())
            self.assertTrue(self.is_served(peer))
            self.assertEqual((channel.remote_address.host, channel.remote_address.is_loopback), (host, False))
            peer.close()
            eventually(lambda: not self.ports.connections())


class LimitTests(PortsTestCase):
    def test_the_data_listeners_share_one_limit_and_silent_peers_count(self):
        log = capture_log(self)
        self.serve({"amqp": PLAIN, "nameserver": f"tcp:0:backlog=9:interface={LOOPBACK}"}, connections_max=2)
        silent, _ = self.dial("amqp"), self.dial("nameserver")
        eventually(lambda: len(self.ports.connections()) == 2)
        self.assertEqual([self.is_served(self.dial(listener)) for listener in ("amqp", "nameserver") * 2], [False] * 4)
        self.assertEqual(sum("raise connections_max" in line for line in log), 1)
        silent.close()
        eventually(lambda: self.is_served(self.dial("nameserver")))

    def test_http_is_counted_apart(self):
        self.patch(self, "declared", self.declared | {"http": attrs.evolve(self.declared["http"], connections_max=2)})
        self.serve({"amqp": PLAIN, "http": PLAIN}, connections_max=1)
        served = [self.is_served(self.dial(listener)) for listener in ("amqp", "amqp", "http", "http", "http")]
        self.assertEqual(served, [True, False, True, True, False])

    def test_the_idlest_http_connection_makes_room(self):
        broker = self.enterContext(BrokerInstance(BrokerOptions(data=MEMORY, http=PLAIN)))
        port = broker.addresses("http")[0].port

        def check_health(client):
            client.request("GET", "/healthz")
            with client.getresponse() as response:
                return response.read() and response.status

        most = self.declared["http"].connections_max
        clients = [self.enterContext(closing(HTTPConnection(LOOPBACK, port, PATIENCE))) for _ in range(most + 1)]
        self.assertEqual(set(map(check_health, [*clients[:-1], clients[0], clients[-1]])), {200})
        self.assertEqual([clients[1].sock.recv(1), check_health(clients[0]), check_health(clients[2])], [b"", 200, 200])


class TlsTests(PortsTestCase):
    def setUp(self):
        super().setUp()
        self.files = certificates()

    def served(self, listener):
        """For a client with no certificate, a trusted one and a stranger's."""
        outcomes = []
        for certificate in (None, self.files.client, self.files.other_client):
            context = ssl.create_default_context(cafile=self.files.ca)
            if certificate:
                context.load_cert_chain(certificate)
            with context.wrap_socket(self.dial(listener), server_hostname="localhost") as peer:
                outcomes.append(self.is_served(peer))
        return outcomes

    def test_every_listener_uses_the_settings(self):
        listeners = dict.fromkeys(("amqp", "rocketmq", "nameserver", "http"), TLS)
        self.serve(listeners, tls_certificate=self.files.server)
        for listener in listeners:
            self.assertEqual(self.served(listener), [True, True, True])

    def test_a_certificate_is_verified_when_shown_and_required_when_the_address_says_so(self):
        listeners = {"amqp": TLS, "http": f"{TLS}?client_certificate=required"}
        self.serve(listeners, tls_certificate=self.files.server, tls_client_ca=self.files.ca)
        self.assertEqual(self.served("amqp"), [True, True, False])
        self.assertEqual(self.served("http"), [False, True, False])

    def test_an_address_may_name_its_own_files(self):
        address = f"{TLS}?cert={self.files.server}&ca={self.files.other_ca}"
        self.serve({"amqp": address}, tls_certificate=self.files.wrong_name, tls_key=self.files.wrong_name)
        self.assertEqual(self.served("amqp"), [False, False, True])

    def test_mistakes_are_found_before_anything_listens(self):
        folder, good = self.make_folder(), {"tls_certificate": self.files.server}
        key = serialization.load_pem_private_key(self.files.server.read_bytes(), None)
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        (folder / "locked.pem").write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"x")))
        (folder / "empty.pem").touch()
        for query, settings, expected in [
            ("", {}, "set tls_certificate"),
            ("", {"tls_certificate": folder / "missing.pem"}, "cannot read .*missing.pem"),
            ("", {"tls_certificate": folder / "empty.pem"}, "empty.pem as a PEM certificate.*BEGIN CERT"),
            ("", good | {"tls_key": folder}, "cannot read"),
            ("", good | {"tls_key": self.files.client}, "the certificate's PEM key.*give the key"),
            ("", good | {"tls_key": folder / "locked.pem"}, "has a passphrase"),
            ("", good | {"tls_client_ca": folder / "empty.pem"}, "as a PEM authority"),
            ("?client_certificate=required", good, "set tls_client_ca"),
            ("?client_certificate=yes", good, "write optional or required"),
            ("?verify=1", good, "'verify' is unknown"),
        ]:
            check = self.make_ports(EmbeddedEventLoop(), None, BrokerOptions(**settings)).check
            error = self.assertRaises(StartupError, check, "http", [TLS + query], False)
            self.assertRegex(str(error), f"^http: tls://.*{expected}")
