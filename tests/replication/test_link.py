import socket
import ssl
from queue import Queue

from twisted.trial.unittest import SynchronousTestCase

from qmesh.broker.store.segments import Segment
from qmesh.net import ThreadEventLoop
from qmesh.replication import messages
from qmesh.replication.link import Links
from tests.support.processes import LOOPBACK, PATIENCE, free_port

SECRET = "correct horse battery staple"


class Handler:
    def __init__(self):
        self._events = Queue()
        self.message_received = self.link_closed = self._events.put

    def next(self):
        return self._events.get(timeout=PATIENCE)


class LinkTests(SynchronousTestCase):
    def setUp(self):
        self.loop = ThreadEventLoop("links")
        self.addCleanup(self.loop.shutdown)
        self.leader, self.follower, self.accepted = Handler(), Handler(), []
        self.port = Links(self.loop, SECRET, "set").listen(f"{LOOPBACK}:0", self.accept).port

    def accept(self, link):
        self.accepted.append(link)
        return self.leader

    def connect(self, *to_send, secret=SECRET, port=None):
        links = Links(self.loop, secret, "set")

        def connect():
            link = links.connect(f"{LOOPBACK}:{port or self.port}", self.follower)
            for message in to_send:
                link.send(message)

        self.loop.submit(connect).result()

    def test_messages_arrive_whole_and_in_order(self):
        sent = [messages.Pong(1.5), messages.Piece(Segment(7, epoch=2), 0, bytes(3 << 20), False), messages.Done()]
        self.connect(*sent)
        self.assertEqual([self.leader.next() for _ in sent], sent)

    def test_the_last_words_arrive_before_the_close(self):
        self.connect(messages.Done())
        self.leader.next()
        [link] = self.accepted
        self.loop.execute(lambda: (link.send(messages.Refusal("why")), link.close()))
        self.assertEqual([self.follower.next(), self.follower.next()], [messages.Refusal("why"), "the peer closed it"])

    def test_a_wrong_secret_is_named_and_reaches_no_node(self):
        self.connect(messages.Done(), secret="another secret altogether")
        self.assertIn("another replication_secret", self.follower.next())
        self.assertEqual(self.accepted, [])

    def test_plain_text_reaches_no_node(self):
        frame = messages.encode(messages.Done())
        with socket.create_connection((LOOPBACK, self.port), PATIENCE) as plain:
            plain.sendall(len(frame).to_bytes(4) + frame)
            while plain.recv(1000):
                pass
        self.assertEqual(self.accepted, [])

    def test_a_peer_without_the_certificate_reaches_no_node(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        frame = messages.encode(messages.Done())
        with tls.wrap_socket(socket.create_connection((LOOPBACK, self.port), PATIENCE)) as stranger:
            stranger.sendall(len(frame).to_bytes(4) + frame)
            self.assertRaises(OSError, stranger.recv, 1)
        self.assertEqual(self.accepted, [])

    def test_a_closed_port_is_named(self):
        self.connect(port=(port := free_port()))
        self.assertIn(f"{LOOPBACK}:{port}", self.follower.next())
