from unittest.mock import Mock

from qmesh.net import Address
from qmesh.net.pace import READ_SECONDS
from qmesh.net.transports import stream
from qmesh.net.transports.stream import LARGE_READ_BYTES, READS_MAX, SocketConnection
from qmesh.testing import TestCase


class FullSocketTests(TestCase):
    """The socket always has more, and time stands still unless a test moves it."""

    def setUp(self):
        self.now = 0
        self.patch(stream, "monotonic", lambda: self.now)
        self.socket, self.receiver, address = Mock(recv=bytes), Mock(), Address("tcp", "127.0.0.1")
        self.connection = SocketConnection(self.socket, address, address)
        self.connection.start(Mock(), self.receiver)
        self.connection.doRead()  # The first read is a small one.

    def reads_in_a_turn(self, on_each=None):
        self.receiver.received = Mock(side_effect=on_each)
        self.connection.doRead()
        return self.receiver.received.call_count

    def test_a_turn_has_several_reads_and_an_end(self):
        self.assertEqual(self.reads_in_a_turn(), READS_MAX)

    def test_slow_reads_end_the_turn(self):
        def dawdle(_):
            self.now += READ_SECONDS

        self.assertEqual(self.reads_in_a_turn(dawdle), 2)

    def test_a_pause_ends_the_turn(self):
        self.assertEqual(self.reads_in_a_turn(lambda _: self.connection.pause_reading()), 1)

    def test_an_abort_ends_the_turn(self):
        self.assertEqual(self.reads_in_a_turn(lambda _: self.connection.abort()), 1)

    def test_a_short_read_ends_the_turn(self):
        self.socket.recv = Mock(side_effect=[bytes(LARGE_READ_BYTES), b"short", b"next turn"])
        self.assertEqual(self.reads_in_a_turn(), 2)
