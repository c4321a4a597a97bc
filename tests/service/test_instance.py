import socket
import sys
import threading
import time

import pika
from twisted.application.service import IService, MultiService
from zope.interface.verify import verifyObject

from qmesh.broker import MemoryDisk
from qmesh.client import Message, Producer, PullConsumer
from qmesh.net import Address, Bootstrap, ChannelInitializer, EventLoopGroup, ServerBootstrap, ServerChannel
from qmesh.protocols.rocketmq.remoting import Remoting
from qmesh.protocols.rocketmq.wire.bodies import ClusterInfo
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.service import BrokerInstance, BrokerOptions, StartupError
from qmesh.testing import TestCase
from tests.support.processes import LOOPBACK, PATIENCE, free_port, is_listening, wait_until

PERSISTENT = pika.BasicProperties(delivery_mode=2)


def instance(*, clock=None, disk=None, **settings):
    return BrokerInstance(BrokerOptions(**{"data": "memory", **settings}), clock=clock, disk=disk)


def connect(broker):
    return pika.BlockingConnection(pika.URLParameters(broker.amqp_url))


def open_queue(connection, **arguments):
    channel = connection.channel()
    channel.queue_declare("jobs", durable=True, arguments=arguments)
    channel.confirm_delivery()
    return channel


def brokers_known_at(name_server):
    """Each broker's address, by name."""
    peer = Remoting()
    with EventLoopGroup(1) as group:
        Bootstrap(group, handler=ChannelInitializer(peer.install)).connect(name_server).result(PATIENCE)
        reply = peer.request(Command(Request.GET_BROKER_CLUSTER_INFO), PATIENCE).result()
    return {name: data.broker_addrs[0] for name, data in decode_body(reply.body, ClusterInfo).broker_addr_table.items()}


class LifeCycleTests(TestCase):
    def test_building_opens_nothing_and_stopping_leaves_nothing(self):
        threads, folder, port = set(threading.enumerate()), self.make_folder() / "data", free_port()
        broker = instance(data=folder, amqp=port, rocketmq=0, nameserver=0, workers=2)
        self.assertEqual((folder.exists(), is_listening(port), set(threading.enumerate()) - threads), (0, 0, set()))
        with broker:
            self.assertTrue(is_listening(port))
        self.assertFalse(is_listening(port))
        wait_until(lambda: set(threading.enumerate()) <= threads, "the broker's threads to end")

    def test_only_the_listeners_given_are_opened(self):
        with instance(amqp=0) as broker:
            self.assertEqual((broker.addresses("rocketmq"), broker.addresses("nameserver")), ([], []))
            self.assertIn("add nameserver=0", str(self.assertRaises(StartupError, lambda: broker.rocketmq_url)))
        self.assertIn("start it first", str(self.assertRaises(StartupError, lambda: broker.amqp_url)))

    def test_a_name_server_alone_has_no_data(self):
        folder = self.make_folder() / "data"
        with instance(data=folder, nameserver=0) as names:
            self.assertEqual(brokers_known_at(names.nameserver_address), {})
        self.assertFalse(folder.exists())

    def test_messages_of_both_protocols_outlive_a_restart(self):
        broker = instance(data=self.make_folder(), amqp=0, rocketmq=0, nameserver=0, workers=2)
        with broker, connect(broker) as connection, Producer(broker.rocketmq_url, timeout=PATIENCE) as producer:
            open_queue(connection).basic_publish("", "jobs", b"by AMQP", PERSISTENT)
            producer.send(Message("orders", b"by RocketMQ"))
        with broker, connect(broker) as connection:
            self.assertEqual(connection.channel().basic_get("jobs")[2], b"by AMQP")
            with PullConsumer(broker.rocketmq_url, group="g", topics={"orders": "*"}) as consumer:
                self.assertEqual([message.body for message in consumer.poll(PATIENCE)], [b"by RocketMQ"])

    def test_stopping_tells_clients_and_gives_back_what_they_held(self):
        broker = instance(amqp=0, disk=MemoryDisk())
        with broker:
            channel = open_queue(connect(broker))
            channel.basic_publish("", "jobs", b"held", PERSISTENT)
            channel.basic_get("jobs")
        error = self.assertRaises(pika.exceptions.ConnectionClosedByBroker, channel.queue_declare, "other")
        self.assertEqual(error.reply_code, 320)
        with broker, connect(broker) as connection:
            delivery, _, body = connection.channel().basic_get("jobs")
        self.assertEqual((delivery.redelivered, body), (True, b"held"))

    def test_a_consumer_that_stopped_reading_does_not_hold_up_the_stop(self):
        self.patch(sys.modules[BrokerInstance.__module__], "CLOSE_TIMEOUT_SECONDS", 0.1)
        broker = instance(amqp=0, disk=MemoryDisk())
        with broker:
            with connect(broker) as connection:
                channel = open_queue(connection)
                for _ in range(4):
                    channel.basic_publish("", "jobs", bytes(4_000_000), PERSISTENT)
            stalled = connect(broker).channel()
            stalled.basic_consume("jobs", lambda *_: None)
        with broker, connect(broker) as connection:
            self.assertEqual(connection.channel().queue_declare("jobs", passive=True).method.message_count, 4)

    def test_a_second_start_is_refused_and_a_second_stop_is_harmless(self):
        with instance() as broker:
            self.assertIn("already running", str(self.assertRaises(StartupError, broker.start)))
            broker.stop()

    async def test_it_is_a_service_whose_stop_fires_once_the_folder_is_free(self):
        application, folder = MultiService(), self.make_folder()
        broker = instance(data=folder, amqp=0)
        verifyObject(IService, broker)
        broker.setServiceParent(application)
        application.startService()
        connect(broker).close()
        await application.stopService()
        instance(data=folder).start().stop()

    def test_expiry_follows_the_clock_it_is_given(self):
        now = time.time()
        with instance(amqp=0, clock=lambda: now) as broker, connect(broker) as connection:
            channel = open_queue(connection, **{"x-message-ttl": 3_600_000})
            channel.basic_publish("", "jobs", b"first")
            channel.basic_publish("", "jobs", b"second")
            self.assertEqual(channel.basic_get("jobs", auto_ack=True)[2], b"first")
            now += 3601
            self.assertIsNone(channel.basic_get("jobs")[2])


class RefusalTests(TestCase):
    def refusal(self, **settings):
        return str(self.assertRaises(StartupError, instance(**settings).startService))

    def forbid_binding(self):
        self.patch(ServerBootstrap, "bind", lambda _, address: self.fail(f"{address} was about to be bound"))

    def test_a_taken_port_leaves_nothing_open(self):
        taken = self.enterContext(socket.create_server((LOOPBACK, 0))).getsockname()[1]
        folder, first = self.make_folder(), free_port()
        self.assertRegex(self.refusal(data=folder, amqp=first, rocketmq=taken), f"^rocketmq: .*{taken}.*already in use")
        self.assertFalse(is_listening(first))
        instance(data=folder).start().stop()

    def test_a_folder_in_use(self):
        folder = self.make_folder()
        with instance(data=folder):
            self.assertRegex(self.refusal(data=folder), "in use by process [0-9]+")

    def test_a_file_where_the_folder_should_be(self):
        file = self.make_folder() / "file"
        file.touch()
        self.assertRegex(self.refusal(data=file), "^data: cannot use .*file")

    def test_a_wide_listener_is_refused_before_anything_listens(self):
        self.forbid_binding()
        wide = ["0.0.0.0:0", "[::]:0", "0:0", "192.0.2.1:0", "tcp://0.0.0.0:0", "tls://0.0.0.0:0", "tcp:0", "tcp6:0"]
        wide += ["tcp:port=0:backlog=5", "tcp:0:interface=", r"tcp6:0:interface=\:\:", "ssl:0:privateKey=k.pem"]
        for address in wide:
            for listener in ("amqp", "rocketmq", "nameserver", "http"):
                refusal = self.refusal(**{listener: [0, address]})
                self.assertRegex(refusal, f"^{listener}: .*open to other machines.*--allow-anonymous")

    def test_a_listener_that_turns_out_wide_is_closed_again(self):
        port = free_port()
        self.patch(ServerChannel, "addresses", [Address("tcp", "192.0.2.1", port)])
        self.assertIn("open to other machines", self.refusal(amqp=port))
        self.assertFalse(is_listening(port))

    def test_allow_anonymous_lets_a_wide_listener_through(self):
        asked, bind = [], ServerBootstrap.bind
        self.patch(ServerBootstrap, "bind", lambda bootstrap, address: asked.append(address) or bind(bootstrap, 0))
        self.patch(ServerChannel, "addresses", [Address("tcp", "0.0.0.0", 1)])
        with instance(amqp="0.0.0.0:1", allow_anonymous=True):
            self.assertEqual(asked, ["0.0.0.0:1"])

    def test_every_way_to_write_loopback_is_allowed(self):
        unix = f"unix:{self.make_folder() / 'amqp'}"
        forms = ["0", "localhost:0", "127.0.0.1:0", "tcp:0:interface=127.0.0.1", "tcp:0:backlog=5:interface=127.0.0.1"]
        for address in forms:
            with instance(amqp=[address, unix]) as broker:
                connect(broker).close()

    def test_a_wildcard_is_not_advertised(self):
        with instance(nameserver=0) as names:
            refusal = self.refusal(rocketmq=0, register=names.nameserver_address, advertise="0.0.0.0")
        self.assertRegex(refusal, "^register: .*advertise")


class RouteTests(TestCase):
    def test_each_route_names_the_address_that_the_client_reached(self):
        both = ["127.0.0.1:0", "127.0.0.2:0"]
        with instance(rocketmq=both, nameserver=both) as broker:
            routes = [brokers_known_at(address) for address in broker.addresses("nameserver")]
            self.assertEqual(routes, [{"broker-a": address.authority} for address in broker.addresses("rocketmq")])

    def test_a_broker_joins_its_name_servers_and_leaves_them_when_it_stops(self):
        servers = [self.enterContext(instance(nameserver=0)).nameserver_address for _ in range(2)]
        with instance(rocketmq=0, name="broker-b", register=servers, advertise="localhost") as broker:
            expected = {"broker-b": f"localhost:{broker.addresses('rocketmq')[0].port}"}
            wait_until(lambda: [brokers_known_at(server) for server in servers] == [expected] * 2, "registration")
        self.assertEqual([brokers_known_at(server) for server in servers], [{}, {}])
