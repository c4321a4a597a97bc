from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.errors import ErrorCode
from tests.protocols.amqp010.server.harness import ServerTestCase, transfer


class StreamTests(ServerTestCase):
    def test_it_is_read_from_an_offset_and_not_browsed(self):
        self.peer.send(m.QueueDeclare("s", durable=True, arguments={"x-queue-type": "stream"}))
        self.peer.send(*[transfer(body, "s") for body in (b"a", b"b", b"c")])
        self.assertEqual(self.peer.subscribe("s", arguments={"x-stream-offset": 1}), [b"b", b"c"])
        browse = m.MessageSubscribe("s", "c", acquire_mode=m.NOT_ACQUIRED)
        self.assert_refused(browse, ErrorCode.PRECONDITION_FAILED, "browsing not supported")
