import uuid

from twisted.internet.defer import Deferred
from twisted.logger import LogLevel, capturedLogs, formatEvent

from qmesh.broker import Users
from qmesh.nameserver import NameServer, Registrar, RegistrationError, check_advertised
from qmesh.net import ChannelInitializer, EmbeddedEventLoop, ServerBootstrap
from qmesh.protocols.rocketmq.remoting import Remoting
from qmesh.protocols.rocketmq.wire.bodies import RegisterBroker
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.testing import TestCase
from tests.nameserver.support import Peer, Topics


class AdvertisedAddressTests(TestCase):
    def test_reachable_addresses(self):
        for address, name_server in [
            ("127.0.0.1:10911", "localhost:9876"),
            ("[::1]:10911", "127.0.0.1:9876"),
            ("192.0.2.1:10911", "127.0.0.1:9876"),
            ("2001:db8::1:10911", "names.example:9876"),
            ("broker.example:10911", "names.example:9876"),
        ]:
            self.assertIsNone(check_advertised(address, [name_server]))

    def test_unreachable_addresses(self):
        for address, cause in [
            ("127.0.0.1:10911", "loopback"),
            ("localhost:10911", "loopback"),
            ("[::1]:10911", "loopback"),
            ("0.0.0.0:10911", "wildcard"),
            ("[::]:10911", "wildcard"),
            ("192.0.2.1:0", "HOST:PORT"),
            ("192.0.2.1", "HOST:PORT"),
        ]:
            error = self.assertRaises(RegistrationError, check_advertised, address, ["127.0.0.1:1", "names.example:1"])
            self.assertRegex(str(error), f"{cause}.*--advertise")

    def test_registrar_checks_when_it_is_built(self):
        with self.assertRaisesRegex(RegistrationError, "not an address"):
            Registrar(EmbeddedEventLoop(), ["nowhere"], cluster="c", name="a", address="127.0.0.1:1", source=Topics())


class RegistrarTests(TestCase):
    def setUp(self):
        self.loop = EmbeddedEventLoop()
        self.addresses = [f"vm://{uuid.uuid4()}/names" for _ in range(2)]
        self.topics = Topics(orders=4)
        self.registrar = Registrar(
            self.loop, self.addresses, cluster="main", name="a", address="127.0.0.1:10911", source=self.topics
        )
        self.listeners = {}
        self.addCleanup(self.loop.advance, 0)

    def listen(self, index, initialize):
        bootstrap = ServerBootstrap(self.loop, self.loop, child_handler=ChannelInitializer(initialize))
        self.listeners[index] = listener = bootstrap.bind(self.addresses[index])
        self.addCleanup(listener.close)

    def name_server(self, index):
        """Start a name server, and return a way to ask it how many queues each broker has in a topic."""
        names = NameServer(self.loop, Users(self.loop, self.loop))
        names.start()
        self.listen(index, names.initialize)
        return lambda topic="orders": Peer(names, self.loop).queue_counts(topic)

    def mute_server(self, index):
        """Start a name server that answers nothing by itself, and return the list of its (connection, request)."""
        requests = []
        codes = (Request.REGISTER_BROKER, Request.UNREGISTER_BROKER)
        handlers = dict.fromkeys(codes, lambda *asked: requests.append(asked))
        self.listen(index, lambda channel: Remoting(handlers).install(channel))
        return requests

    def start(self):
        self.registrar.start()
        self.loop.advance(0)

    def test_a_topics_queues_are_asked_of_the_first_name_server_that_answers(self):
        def ask():
            result = Deferred.fromCoroutine(self.registrar.queues_of("orders"))
            self.loop.advance(2)
            return result

        self.mute_server(0)
        self.name_server(1)
        self.assertIn("no name server", str(self.failureResultOf(ask(), Refusal).value))
        self.start()
        self.assertEqual([(each.broker_name, each.read_queue_nums) for each in self.successResultOf(ask())], [("a", 4)])

    def test_every_name_server_follows_the_topics_and_never_expires_the_broker(self):
        servers = [self.name_server(0), self.name_server(1)]
        self.start()
        self.assertEqual([queues() for queues in servers], [{"a": 4}] * 2)
        self.topics.become(mail=2)
        self.loop.advance(0)
        for _ in range(60):
            self.assertEqual([(queues("orders"), queues("mail")) for queues in servers], [({}, {"a": 2})] * 2)
            self.loop.advance(5)

    def test_restarted_name_server_is_told_within_a_second(self):
        self.name_server(0)
        self.name_server(1)
        self.start()
        self.listeners[0].close()
        self.listeners[0].close_children()
        self.loop.advance(0)
        queues = self.name_server(0)
        self.loop.advance(1)
        self.assertEqual(queues(), {"a": 4})

    def test_mute_name_server_holds_up_no_other_and_is_dialled_again(self):
        requests, queues = self.mute_server(0), self.name_server(1)
        self.start()
        self.topics.become(orders=8)
        self.loop.advance(0)
        self.assertEqual(queues(), {"a": 8})
        with capturedLogs() as events:
            self.loop.advance(60)
        self.assertEqual([connection.is_closed for connection, _ in requests], [True, True, False])
        [warning] = [formatEvent(event) for event in events if event["log_level"] is LogLevel.warn]
        self.assertIn("did not answer in time", warning)

    def test_changes_during_a_registration_share_the_next_under_a_new_version(self):
        requests = self.mute_server(0)
        self.name_server(1)
        self.start()
        for count in (5, 6, 7):
            self.topics.become(orders=count)
            self.loop.advance(0)
        [(connection, request)] = requests
        connection.answer(request, request.reply())
        self.loop.advance(0)
        old, new = (decode_body(request.body, RegisterBroker).topic_config_serialize_wrapper for _, request in requests)
        self.assertEqual(new.topic_config_table["orders"].write_queue_nums, 7)
        self.assertNotEqual(old.data_version, new.data_version)

    def test_a_long_list_of_topics_is_not_sent_again_at_once(self):
        queues, many = self.name_server(0), {f"t{number}": 1 for number in range(2000)}
        self.name_server(1)
        self.topics.become(**many)
        self.start()
        self.topics.become(orders=8, **many)
        self.loop.advance(0.1)
        self.assertEqual((queues("t0"), queues()), ({"a": 1}, {}))
        self.loop.advance(0.3)
        self.assertEqual(queues(), {"a": 8})

    def test_refusal_is_logged_with_its_remark(self):
        taken = NameServer(self.loop, Users(self.loop, self.loop))
        taken.add_local_broker("main", "a", Topics(), str)
        self.listen(0, taken.initialize)
        self.name_server(1)
        with capturedLogs() as events:
            self.start()
        self.assertIn("choose another --name", "".join(map(formatEvent, events)))

    def test_stop_unregisters_for_good_and_waits_briefly_for_a_mute_name_server(self):
        self.mute_server(0)
        queues = self.name_server(1)
        self.start()
        stopped = self.registrar.stop()
        self.loop.advance(0)
        self.assertEqual((queues(), stopped.done()), ({}, False))
        self.loop.advance(3)
        self.assertTrue(stopped.done())
        self.topics.become(orders=8)
        self.loop.advance(100)
        self.assertEqual(queues(), {})

    def test_stop_while_connecting(self):
        queues = self.name_server(0)
        self.name_server(1)
        self.registrar.start()
        self.loop.clock.advance(0)
        stopped = self.registrar.stop()
        self.loop.advance(100)
        self.assertEqual((queues(), stopped.done(), self.listeners[0].children), ({}, True, []))
