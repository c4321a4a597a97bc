"""What clients of 0-8 and 0-9, and Qpid's own client on 0-9-1, expect."""

from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.dialects import AMQP_0_8, AMQP_0_9, AMQP_0_9_1
from tests.broker.harness import numbered
from tests.protocols.amqp09.server.harness import ServerTestCase


class Version08Tests(ServerTestCase):
    dialect = AMQP_0_8

    def test_messages_cross_versions(self):
        self.assertEqual(self.peer.call(m.AccessRequest()), m.AccessRequestOk(1))
        self.connect(AMQP_0_9_1).publish(b"m")
        self.assertEqual(self.peer.consume(), [b"m"])
        self.assertEqual(self.peer.call(m.ConnectionClose(), 0), m.ConnectionCloseOk())

    def test_refusals(self):
        self.assert_refused(m.ExchangeDeclare(0, "amq.direct", "topic"), 530)
        self.assert_refused(m.ExchangeDeclare(0, "amq.mine"), 530)
        self.assert_refused(m.QueueDelete(0, "missing"), 404)
        self.assert_refused(m.ExchangeDelete(0, "missing"), 404)

    def test_built_in_exchanges_may_be_declared_and_bound_again(self):
        self.assertEqual(self.peer.call(m.ExchangeDeclare(0, "amq.direct")), m.ExchangeDeclareOk())
        self.assertEqual(self.peer.call(m.QueueBind(0, "q", "", "q")), m.QueueBindOk())

    def test_rollback_and_recover_redeliver(self):
        self.peer.publish(b"1", b"2")
        self.peer.call(m.TxSelect())
        self.peer.consume()
        for methods in ([m.BasicAck(1), m.TxRollback()], [m.BasicRecover()]):
            self.peer.send(*methods)
            self.assertEqual(self.peer.bodies(), [b"1", b"2"])

    def test_prefetch_size(self):
        self.peer.publish(*numbered(9, size=10))
        self.peer.call(m.BasicQos(prefetch_size=30))
        self.assertEqual(len(self.peer.consume()), 3)
        self.peer.send(m.BasicAck(2, multiple=True))
        self.assertEqual(len(self.peer.bodies()), 2)

    def test_immediate(self):
        self.peer.publish(b"1", immediate=True)
        self.assertEqual([each.method.reply_code for each in self.peer.heard()], [313])
        self.peer.consume()
        self.peer.publish(b"2", immediate=True)
        self.assertEqual([(type(each.method), each.body) for each in self.peer.heard()], [(m.BasicDeliver, b"2")])

    def test_no_local(self):
        other = self.connect()
        self.peer.publish(b"own 1")
        self.peer.consume(no_local=True)
        other.publish(b"foreign")
        self.peer.publish(b"own 2")
        self.assertEqual(self.peer.bodies(), [b"foreign"])
        self.assertEqual(other.consume(), [b"own 1", b"own 2"])

    def test_no_local_drops_what_nobody_else_could_get(self):
        self.peer.consume(no_local=True, exclusive=True)
        self.peer.publish(b"own")
        self.assertEqual((self.peer.bodies(), self.depth(), self.host.queues["q"].unsettled_count), ([], 0, 0))

    def test_exchange_bound(self):
        self.peer.call(m.QueueBind(0, "q", "amq.direct", "k"))
        for question, code in [
            (("amq.direct", "k", "q"), 0),
            (("amq.direct", "", "q"), 0),
            (("", "q", "q"), 0),
            (("missing", "", ""), 1),
            (("amq.direct", "", "missing"), 2),
            (("amq.topic", "", ""), 3),
            (("amq.topic", "", "q"), 4),
            (("amq.direct", "j", ""), 5),
            (("amq.direct", "j", "q"), 6),
        ]:
            self.assertEqual(self.peer.call(m.ExchangeBound(*question)).reply_code, code, question)


class Version09Tests(Version08Tests):
    dialect = AMQP_0_9


class QpidClientTests(Version08Tests):
    dialect = AMQP_0_9_1

    def connect(self, dialect=None):
        return super().connect(dialect, properties={"product": "qpid"})
