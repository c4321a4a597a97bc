import socket
import ssl

from qmesh.net import EmbeddedChannel, ThrottledLogger
from qmesh.protocols.rocketmq.wire.frames import Command, encode_command
from qmesh.service.wrong_protocol import KNOWN_LISTENERS, WrongProtocolDetector
from qmesh.testing import TemporaryBroker, TestCase
from tests.net.support import PATIENCE
from tests.support.certificates import Certificates
from tests.support.logs import capture_log
from tests.support.processes import LOOPBACK


def client_hello():
    output = ssl.MemoryBIO()
    try:
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), output, server_hostname="localhost").do_handshake()
    except ssl.SSLWantReadError:
        return output.read()


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
OPENINGS = [
    ("gRPC", PREFACE, {"grpc"}),
    ("TLS", client_hello(), {"grpc"}),
    ("HTTP", b"GET / HTTP/1.1\r\n\r\n", {"http", "stomp"}),
    ("AMQP", b"AMQP\0\0\x09\x01", {"amqp"}),
    ("STOMP", b"CONNECT\r\nhost:/\r\n\r\n\0", {"stomp"}),
    ("RocketMQ's remoting", encode_command(Command(105, {"topic": "t"})), {"rocketmq", "nameserver"}),
    ("RocketMQ's remoting", b'\0\0\0\x10\0\0\0\x0c{"code":105}', {"rocketmq", "nameserver"}),
]


class WrongProtocolTests(TestCase):
    def setUp(self):
        self.lines = capture_log(self)

    def test_each_protocol_is_named_on_every_port_but_its_own_however_it_is_split(self):
        for title, opening, own in OPENINGS:
            for listener in KNOWN_LISTENERS:
                for cut in (1, 5, len(opening) - 1):
                    self.lines.clear()
                    channel = EmbeddedChannel(WrongProtocolDetector(listener, ThrottledLogger()))
                    channel.write_inbound(opening[:cut], opening[cut:])
                    if listener in own:
                        self.assertEqual((self.lines, b"".join(channel.inbound)), ([], opening))
                        self.assertEqual(channel.pipeline.names, [])
                    else:
                        [line] = self.lines
                        self.assertIn(f"on the {listener} port: this looks like {title}: ", line)

    def knock(self, broker, listener, opening):
        self.lines.clear()
        with socket.create_connection((LOOPBACK, broker.addresses(listener)[0].port), PATIENCE) as peer:
            peer.sendall(opening)
            while peer.recv(4096):
                pass
        broker.advance(0)
        [line] = self.lines
        return line

    def test_the_log_has_one_line_with_the_cure(self):
        with TemporaryBroker() as broker:
            self.assertIn("this looks like gRPC: start with --grpc", self.knock(broker, "nameserver", PREFACE))
            self.assertIn("give --rocketmq a tls:// address", self.knock(broker, "rocketmq", client_hello()))

    def test_a_client_without_tls_is_named_at_a_tls_address(self):
        files = Certificates(self.make_folder())
        tls = {"tls_certificate": files.certificate, "tls_key": files.key}
        with TemporaryBroker(amqp=f"tls://{LOOPBACK}:0", **tls) as broker:
            self.assertIn("AMQP: this address is tls://", self.knock(broker, "amqp", b"AMQP\0\0\x09\x01"))
            self.assertIn("gRPC: start with --grpc", self.knock(broker, "amqp", PREFACE))
