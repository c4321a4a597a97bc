import socket
import ssl

from qmesh.service import StartupError
from qmesh.testing import TemporaryBroker, TestCase

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
SETTINGS = 4


class ListenerTests(TestCase):
    def test_one_port_takes_tls_and_plain_text_with_no_certificate(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        tls.set_alpn_protocols(["h2"])
        with TemporaryBroker(grpc=0) as broker:
            address = tuple(broker.grpc_address.split(":"))
            with (
                socket.create_connection(address, 30) as plain,
                tls.wrap_socket(socket.create_connection(address, 30)) as secure,
            ):
                self.assertEqual(secure.selected_alpn_protocol(), "h2")
                for each in (plain, secure):
                    each.sendall(PREFACE)
                    self.assertEqual(each.recv(9)[3], SETTINGS)

    def test_the_test_kit_serves_it_only_on_request(self):
        with TemporaryBroker() as broker:
            self.assertIn("grpc=0", str(self.assertRaises(StartupError, lambda: broker.grpc_address)))
