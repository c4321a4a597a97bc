"""The client on a name server and two brokers of qmesh's, in this process."""

from qmesh import BrokerInstance, BrokerOptions
from qmesh.client import Admin, Message, Producer, UnreachableError
from qmesh.testing import TestCase
from tests.support.processes import PATIENCE, wait_until

ORDER = Message("orders", "o-17")


class OrderTests(TestCase):
    def serve(self, **options):
        return self.enterContext(BrokerInstance(BrokerOptions(data="memory", **options)))

    def test_a_producer_that_starts_while_a_broker_is_down_moves_no_key(self):
        names = self.serve(nameserver=0)
        a, _ = (self.serve(name=name, rocketmq=0, register=names.nameserver_address) for name in "ab")
        with Admin(names.rocketmq_url) as admin:
            wait_until(lambda: len(admin.queues("TBW102").result()) == 16, "both brokers")
            admin.create_topic("orders", queues=1).result()
            wait_until(lambda: len(admin.queues("orders").result()) == 2, "both queues")
        a.__exit__(None, None, None)
        with Producer(names.rocketmq_url, timeout=PATIENCE) as producer:
            self.assertEqual(producer.send(ORDER, order_key=1).queue.broker_name, "b")
            with self.assertRaisesRegex(UnreachableError, "no master of the broker 'a' is registered: start it"):
                producer.send(ORDER, order_key=0, timeout=0.1)
            self.assertEqual({producer.send(ORDER).queue.broker_name for _ in range(2)}, {"b"})
