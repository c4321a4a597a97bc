from qmesh.client import ConfigurationError, Message, PullConsumer, PushConsumer, State
from qmesh.protocols.rocketmq.wire.codes import Request
from tests.client.rocketmq.fakes import FakeClusterCase
from tests.support.processes import wait_until

ORDER = Message("orders", b"order")


class InstanceTests(FakeClusterCase):
    def test_clients_share_an_id_and_connections_until_the_last_one_leaves(self):
        first, second = self.producer(group="one"), self.producer(group="two")
        consumer = self.started(PullConsumer(self.url, group="one", topics={"orders": "*"}))
        self.assertEqual(len({first.client_id, second.client_id, consumer.client_id}), 1)
        first.send(ORDER, order_key=0)
        first.shutdown(), consumer.shutdown()
        second.send(ORDER, order_key=0)
        second.shutdown()
        self.assertEqual((len(self.names.peers), len(self.a.peers)), (1, 1))
        wait_until(lambda: self.a.peers[0].is_closed, "the connection to close")

    def test_settings_of_the_wrong_kind_are_refused(self):
        for setting in {"timeout": None}, {"timeout": "3"}, {"order_queues": ["orders"]}:
            self.assertRaises(ConfigurationError, self.producer, **setting)
        with self.assertRaisesRegex(ConfigurationError, "remove its yield"):
            PushConsumer(self.url, group="one", topics={"orders": "*"}, handler=lambda message: (yield))

    def test_a_second_member_of_a_group_gets_an_id_of_its_own(self):
        self.assertNotEqual(self.producer().client_id, self.producer().client_id)

    def test_a_chosen_id_takes_one_producer_for_each_group(self):
        first = self.producer(client_id="till-1")
        error = self.assertRaises(ConfigurationError, self.producer, client_id="till-1")
        self.assertIn("'till-1' has a producer in the group 'default' already", str(error))
        self.assertIs(first.state, State.RUNNING)
        first.shutdown()
        self.assertEqual(self.producer(client_id="till-1").client_id, "till-1")

    def test_a_producer_sends_heartbeats_to_every_broker_of_its_topics(self):
        self.producer().send(ORDER)
        wait_until(lambda: self.a.requests[Request.HEART_BEAT] and self.b.requests[Request.HEART_BEAT], "heartbeats")
