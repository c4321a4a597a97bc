import socket
import ssl

from twisted.internet.endpoints import quoteStringArgument

from qmesh import net
from qmesh.net import TlsContext
from tests.net.support import PATIENCE, Echo, NetTestCase, Probe, certificates, pipeline_of

ADDRESS = "tls://127.0.0.1:0"


class TransportTests(NetTestCase):
    def setUp(self):
        self.files = certificates()
        self.trusting = TlsContext.client(self.files.ca)

    def test_the_host_name_is_checked_by_default(self):
        server = self.listen(Echo(), ADDRESS, tls=TlsContext.server(self.files.wrong_name))
        for host in ("localhost", "127.0.0.1"):
            address = f"tls://{host}:{server.port}"
            self.assert_refused(net.ConnectError, f"not for {host}", self.connect, Probe(), address, tls=self.trusting)
        self.assert_echoes(server.local_address, tls=TlsContext.client(self.files.ca, check_hostname=False))

    def test_an_unknown_authority_is_refused(self):
        address = self.listen(Echo(), ADDRESS, tls=TlsContext.server(self.files.server)).local_address
        for context in (None, TlsContext.client(self.files.other_ca)):
            self.assert_refused(net.ConnectError, "verify failed", self.connect, Probe(), address, tls=context)

    def test_client_certificates(self):
        far = Probe()
        address = self.listen(far, f"{ADDRESS}?cert={self.files.server}&ca={self.files.ca}").local_address
        for certificate in (None, self.files.other_client):
            client = self.connect(Probe(), address, tls=TlsContext.client(self.files.ca, certificate))
            client.write_and_flush(b"intruder")
            self.assertIsInstance(far.error(), net.TlsError)
            client.close_future.result(PATIENCE)
            far.channel()
        self.connect(Probe(), address, tls=TlsContext.client(self.files.ca, self.files.client)).write_and_flush(b"ok")
        self.assertEqual(far.message(), b"ok")
        self.assertIn("CN=alice", far.channel().connection.peer_certificate.subject.rfc4514_string())

    def test_the_standard_library_as_a_client(self):
        server = self.listen(Echo(), f"{ADDRESS}?cert={self.files.server}")
        context = ssl.create_default_context(cafile=self.files.ca)
        plain = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        with context.wrap_socket(plain, server_hostname="localhost", suppress_ragged_eofs=False) as peer:
            peer.sendall(b"hello")
            self.assertEqual(peer.recv(5), b"hello")
            server.close_children()
            self.assertEqual(peer.recv(5), b"")

    def test_plain_text_closes_only_that_connection(self):
        far = Probe()
        server = self.listen(far, f"{ADDRESS}?cert={self.files.server}")
        plain = self.connect(Probe(), f"127.0.0.1:{server.port}")
        plain.write_and_flush(b"GET / HTTP/1.1\r\n\r\n")
        self.assertIsInstance(far.error(), net.TlsError)
        plain.close_future.result(PATIENCE)
        self.connect(Probe(), server.local_address, tls=self.trusting).write_and_flush(b"ok")
        self.assertEqual(far.message(), b"ok")

    def test_connect_timeout_covers_the_handshake(self):
        address = f"tls://127.0.0.1:{self.listen(Probe()).port}"
        self.assert_refused(
            net.ConnectError, "no answer in 0.05 s", self.connect, Probe(), address, connect_timeout=0.05
        )

    def test_bad_settings(self):
        self.assert_refused(net.AddressError, "needs a certificate", self.listen, Echo(), ADDRESS)
        self.assert_refused(net.AddressError, "'crt'", self.listen, Echo(), f"{ADDRESS}?crt=x")
        self.assert_refused(net.TlsError, "TlsContext.server", self.listen, Echo(), ADDRESS, tls=self.trusting)
        self.assert_refused(net.TlsError, "cannot read missing.pem", TlsContext.server, "missing.pem")
        self.assert_refused(net.TlsError, "PEM key", TlsContext.server, self.files.server, self.files.client)
        self.assert_refused(ValueError, "server's name", net.TlsHandler, self.trusting)

    def test_a_client_with_a_missing_file_fails_cleanly(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"tls://127.0.0.1:{server.getsockname()[1]}?ca=missing.pem"
            self.assert_refused(net.TlsError, "cannot read missing.pem", self.connect, Probe(), address)

    def test_twisted_endpoint_strings(self):
        key, folder = (quoteStringArgument(str(path)) for path in (self.files.server, self.files.ca.parent))
        server = self.listen(Echo(), f"ssl:0:interface=127.0.0.1:privateKey={key}")
        self.assert_echoes(f"tls://localhost:{server.port}", tls=self.trusting)
        self.assert_echoes(f"ssl:127.0.0.1:{server.port}:caCertsDir={folder}:hostname=localhost")
        self.assert_echoes(f"tls:127.0.0.1:{server.port}:trustRoots={folder}")


class HandlerTests(NetTestCase):
    def pair(self, name="localhost", **options):
        files = certificates()
        client = net.TlsHandler(TlsContext.client(files.ca, files.client), name)
        server = net.TlsHandler(TlsContext.server(files.server, client_ca=files.ca))
        self.client = net.EmbeddedChannel(client, options=net.ChannelOptions(**options))
        self.server = net.EmbeddedChannel(server)

    def exchange(self):
        while self.client.outbound or self.server.outbound:
            for source, target in ((self.client, self.server), (self.server, self.client)):
                data = source.read_outbound_bytes()
                self.assertNotIn(b"secret", data)
                target.write_inbound(*(data[at : at + 7] for at in range(0, len(data), 7)))

    def test_early_writes_and_a_close_wait_for_the_handshake(self):
        self.pair()
        sent = self.client.send(b"secret")
        closed = self.client.close()
        self.assertFalse(sent.done())
        self.exchange()
        self.assertEqual(self.server.inbound, [b"secret"])
        self.assertIn("CN=alice", self.server.events[0].peer_certificate.subject.rfc4514_string())
        self.assertTrue(sent.result() is None and closed.done() and self.server.close_future.done())

    def test_held_writes_count_against_the_watermark(self):
        self.pair(write_high_watermark=5000)
        self.client.write_outbound(bytes(6000))
        self.assertFalse(self.client.is_writable)
        self.exchange()
        self.assertTrue(self.client.is_writable)

    def test_the_wrong_server_gets_no_data(self):
        self.pair("elsewhere.test")
        sent = self.client.send(b"secret")
        self.assert_refused(net.TlsError, "not for elsewhere.test", self.exchange)
        self.exchange()
        self.assertEqual((self.server.inbound, self.server.events), ([], []))
        self.assertIsInstance(sent.exception(), net.ClosedChannelError)

    def test_a_silent_peer_is_dropped(self):
        self.pair()
        self.assert_refused(net.TlsError, "took over 10 s", self.server.advance, 10)
        self.assertTrue(self.server.close_future.done())

    def test_the_handler_talks_to_the_transport(self):
        server = self.listen(pipeline_of(lambda: net.TlsHandler(TlsContext.server(certificates().server)), Echo))
        self.assert_echoes(f"tls://localhost:{server.port}?ca={certificates().ca}")
