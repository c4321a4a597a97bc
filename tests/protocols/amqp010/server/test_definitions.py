from qmesh.protocols.amqp010.wire import methods as m
from tests.protocols.amqp010.server.harness import ServerTestCase, transfer


class DefinitionTests(ServerTestCase):
    def test_durable_definitions_complete_once_synced_and_survive(self):
        self.syncs.hold()
        self.peer.send(m.ExchangeDeclare("x", "topic", durable=True), m.ExchangeBind("q", "x", "a.#"))
        self.assertEqual(self.peer.incomplete, 2)
        self.syncs.release()
        self.assertEqual((self.peer.heard(), self.peer.incomplete), ([], 0))
        self.restart()
        self.peer.send(transfer(b"m", "a.b", "x"), m.ExchangeUnbind("q", "x", "a.#"), transfer(b"m", "a.b", "x"))
        self.assertEqual(self.peer.ask(m.QueueQuery("q")), m.QueueQueryResult("q", durable=True, message_count=1))
        self.assertEqual(self.peer.ask(m.ExchangeQuery("x")), m.ExchangeQueryResult("topic", durable=True))

    def test_an_empty_key_undoes_a_binding_that_had_none(self):
        self.peer.send(m.ExchangeBind("q", "amq.fanout"), transfer(b"m", exchange="amq.fanout"))
        self.peer.send(m.ExchangeUnbind("q", "amq.fanout", ""), transfer(b"m", exchange="amq.fanout"))
        self.assertEqual(self.depth(), 1)

    def test_queries(self):
        self.peer.send(m.ExchangeBind("q", "amq.direct", "k"), m.QueueDeclare("other"))
        for query, result in [
            (m.QueueQuery("none"), m.QueueQueryResult()),
            (m.ExchangeQuery("none"), m.ExchangeQueryResult(not_found=True)),
            (m.ExchangeBound("none", "none"), m.ExchangeBoundResult(True, True)),
            (m.ExchangeBound("amq.direct", "q", "k"), m.ExchangeBoundResult()),
            (m.ExchangeBound("", "q", "q"), m.ExchangeBoundResult()),
            (m.ExchangeBound("amq.direct", "other", "k"), m.ExchangeBoundResult(queue_not_matched=True)),
            (m.ExchangeBound("amq.direct", "q", "j"), m.ExchangeBoundResult(key_not_matched=True)),
            (m.ExchangeBound("amq.direct", "q", "k", {"a": 1}), m.ExchangeBoundResult(args_not_matched=True)),
        ]:
            self.assertEqual(self.peer.ask(query), result)

    def test_refusals(self):
        self.peer.send(m.QueueDeclare("kept", "amq.fanout"), transfer(b"m", "kept"), transfer(b"m"))
        for command, code in [
            (m.ExchangeDeclare("amq.direct", "topic"), 530),
            (m.ExchangeDeclare("amq.new", "topic"), 530),
            (m.ExchangeDeclare("x", "xml"), 404),
            (m.ExchangeDeclare("x", "direct", "none"), 404),
            (m.ExchangeDelete("none"), 404),
            (m.ExchangeBind("q", "", "k"), 542),
            (m.QueueDeclare(""), 531),
            (m.QueueDeclare("none", passive=True), 404),
            (m.QueueDeclare("n", "amq.fanout", auto_delete=True), 540),
            (m.QueueDeclare("n", arguments={"qpid.max_count": "many"}), 406),
            (m.QueueDelete("q", if_empty=True), 406),
            (m.QueueDelete("kept"), 540),
        ]:
            self.assert_refused(command, code)

    def test_an_exclusive_queue_ends_with_its_session_only_if_auto_delete(self):
        self.peer.send(m.QueueDeclare("brief", exclusive=True, auto_delete=True))
        self.peer.send(m.QueueDeclare("lasting", exclusive=True, durable=True), transfer(b"m", "lasting"))
        for name in "brief", "lasting":
            self.assert_refused(m.MessageSubscribe(name), 405)
        self.peer.send(m.SessionDetach(b"s"))
        self.assertNotIn("brief", self.host.queues)
        self.assertEqual(self.connect().send(m.QueueDeclare("lasting", exclusive=True)), [])
        self.restart()
        self.assertEqual(self.peer.subscribe("lasting"), [b"m"])

    def test_qpids_arguments(self):
        arguments = {"qpid.max_count": 2, "qpid.policy_type": "ring"}
        self.peer.send(m.QueueDeclare("ring", arguments=arguments), *(transfer(b"%d" % n, "ring") for n in range(3)))
        self.assertEqual(self.connect().subscribe("ring"), [b"1", b"2"])
        self.peer.send(m.QueueDeclare("ranked", arguments={"qpid.priorities": 10}))
        self.peer.send(transfer(b"low", "ranked", priority=8), transfer(b"high", "ranked", priority=9))
        self.assertEqual(self.peer.subscribe("ranked"), [b"high", b"low"])
