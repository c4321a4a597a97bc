import contextlib
import queue

from twisted.application.service import IService
from twisted.plugin import getPlugins
from zope.interface.verify import verifyObject

from qmesh.broker import MemoryDisk
from qmesh.client import Message, Producer, PullConsumer
from qmesh.net import Bootstrap, ConnectError, EventLoopGroup, InboundHandler, IVmProvider, hold_vm
from qmesh.service import OptionError, VmBroker, registry
from qmesh.testing import TestCase
from tests.support.processes import PATIENCE


def send(url, body):
    with Producer(url, timeout=PATIENCE) as producer:
        producer.send(Message("orders", body))


def receive(url):
    with PullConsumer(url, group="billing", topics={"orders": "*"}) as consumer:
        return [message.body for message in consumer.poll(PATIENCE)]


class VmTests(TestCase):
    def setUp(self):
        self.folder = self.make_folder()
        self.enterContext(contextlib.chdir(self.folder))

    def refusal(self, url):
        return str(self.assertRaises(ConnectError, hold_vm, url))

    def test_the_provider_is_a_plugin(self):
        [provider] = getPlugins(IVmProvider)
        verifyObject(IVmProvider, provider)

    def test_a_broker_runs_from_its_first_holder_to_its_last(self):
        first, second = hold_vm("vm://shop?data=memory"), hold_vm("vm://shop")
        broker = registry.brokers()["shop"]
        first.release()
        self.assertTrue(broker.running)
        second.release()
        self.assertFalse(broker.running)
        self.assertNotIn("shop", registry.brokers())

    def test_it_stores_under_its_name_and_opens_no_socket(self):
        send("vm://shop", b"kept")
        self.assertEqual(receive("vm://shop"), [b"kept"])
        self.assertTrue((self.folder / "qmesh-data" / "vm" / "shop" / "log").is_dir())
        with VmBroker("vm://shop") as shop:
            bound = [
                address
                for listener in ("amqp", "rocketmq", "nameserver")
                for address in shop.instance.addresses(listener)
            ]
        self.assertEqual(list(map(str, bound)), ["vm://shop/amqp", "vm://shop/rocketmq", "vm://shop/nameserver"])

    def test_a_service_keeps_memory_between_clients_and_brokers_stay_apart(self):
        with VmBroker("vm://shop?data=memory"), VmBroker("depot", data="memory") as depot:
            send("vm://shop", b"for the shop")
            send(depot.url, b"for the depot")
            self.assertEqual((receive("vm://shop"), receive(depot.url)), ([b"for the shop"], [b"for the depot"]))
        self.assertEqual(list(self.folder.iterdir()), [])

    async def test_clients_may_outlast_the_service(self):
        service = VmBroker("vm://shop?data=memory")
        verifyObject(IService, service)
        service.startService()
        with hold_vm("vm://shop"):
            await service.stopService()
            self.assertTrue(service.instance.running)
        self.assertFalse(service.instance.running)

    def test_an_amqp_connection_alone_starts_and_stops_it(self):
        received = queue.SimpleQueue()

        class Receiver(InboundHandler):
            def channel_read(self, ctx, data):
                received.put(data)

        group = self.enterContext(EventLoopGroup(1))
        channel = Bootstrap(group, handler=Receiver()).connect("vm://shop/amqp?data=memory").result(PATIENCE)
        channel.write_and_flush(b"AMQP\0\0\x09\x01")
        self.assertIn(b"PLAIN", received.get(timeout=PATIENCE))
        channel.close().result(PATIENCE)
        self.assertNotIn("shop", registry.brokers())

    def test_tcp_clients_share_it_through_listeners(self):
        with VmBroker("vm://shop?data=memory&rocketmq=0&nameserver=0") as shop:
            send(shop.instance.rocketmq_url, b"over TCP")
            self.assertEqual(receive(shop.url), [b"over TCP"])

    def test_a_later_url_must_agree_with_the_running_broker(self):
        with hold_vm("vm://shop?data=here&queues_max=5"):
            hold_vm(f"vm://shop?queues-max=5&data={self.folder / 'here'}").release()
            self.assertIn("already runs with data = 'here', not 'memory'", self.refusal("vm://shop?data=memory"))
            self.assertRaises(OptionError, VmBroker("vm://shop", disk=MemoryDisk()).start)
        self.assertNotIn("shop", registry.brokers())

    def test_bad_urls_are_refused_and_make_no_folder(self):
        self.assertIn("did you mean data?", self.refusal("vm://shop?dat=memory"))
        self.assertIn("vm://shop: workers: 'many'", self.refusal("vm://shop?workers=many"))
        self.assertIn("is not a name", self.refusal("vm://.."))
        self.assertRaises(OptionError, VmBroker, "amqp://localhost")
        self.assertEqual(list(self.folder.iterdir()), [])
