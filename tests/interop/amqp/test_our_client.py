"""qmesh's AMQP client on RabbitMQ and on Qpid Broker-J."""

import pytest

from qmesh.client import UnreachableError
from qmesh.testing import TestCase
from tests.client.amqp.contract import AmqpContract
from tests.support.processes import PATIENCE
from tests.support.qpid_broker import QpidBroker
from tests.support.relay import Relay


@pytest.fixture(scope="module")
def broker_j():
    with QpidBroker() as broker:
        yield broker


class PeerSuite(AmqpContract):
    def test_a_cut_connection_is_restored(self):
        with Relay(self.port) as relay:
            connection = self.connect(self.url.replace(f":{self.port}/", f":{relay.port}/"))
            work, private = connection.declare_queue(self.name()), connection.declare_queue()
            connection.bind(private, "amq.topic", private)
            workers, listeners = connection.consume(work), connection.consume(private)
            connection.publish("", work, "unsettled")
            (old,) = self.take(workers, 1)
            relay.mute()
            confirm = connection.publish_async("amq.topic", private, "unconfirmed")
            relay.cut()
            confirm.result()
            self.assertIsInstance(connection.errors.get(timeout=PATIENCE), UnreachableError)
            self.assertEqual(self.take(listeners, 1)[0].body, b"unconfirmed")
            (new,) = self.take(workers, 1)
            self.assertEqual((new.body, new.redelivered, old.ack(), new.ack()), (b"unsettled", True, False, True))
            connection.shutdown()


def on(peer, version, is_pinned=False):
    """A base class that runs the suite on the broker of the fixture `peer`."""

    class Peer(PeerSuite):
        @pytest.fixture(autouse=True)
        def _find_broker(self, request):
            broker = request.getfixturevalue(peer)
            self.url, self.port, self.version = broker.amqp_url, broker.amqp_port, version
            self.client = self.client | {"version": version if is_pinned else None}

    return Peer


class TestRabbitMQ(on("rabbitmq", "0-9-1"), TestCase):
    pass


class TestBrokerJ(on("broker_j", "0-10"), TestCase):
    pass


class TestBrokerJOn09(on("broker_j", "0-9", is_pinned=True), TestCase):
    """Before 0-10, Broker-J closes the connection over a missing queue, and keeps a rejected message."""

    test_a_refusal_disturbs_nothing_else = test_ack_requeue_and_reject = None


class TestBrokerJOn08(on("broker_j", "0-8", is_pinned=True), TestCase):
    """RabbitMQ 4 no longer speaks 0-8. Broker-J has the same habits there as on 0-9."""

    test_a_refusal_disturbs_nothing_else = test_ack_requeue_and_reject = None
