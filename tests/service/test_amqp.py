import socket

from qmesh.protocols.amqp.versions import HEADERS
from qmesh.service import BrokerInstance, BrokerOptions
from qmesh.testing import TestCase


def answer(address, version):
    with socket.create_connection((address.host, address.port), timeout=60) as link:
        link.sendall(HEADERS[version][0])
        return link.recv(8, socket.MSG_WAITALL)


class ExcludeTests(TestCase):
    def test_each_listener_has_its_own_versions(self):
        listeners = ["127.0.0.1:0", "tcp://127.0.0.1:0"]
        options = BrokerOptions(data="memory", amqp=listeners, exclude=["0-10", f"0-9-1@{listeners[1]}"])
        with BrokerInstance(options) as broker:
            answers = [answer(address, "0-10") for address in broker.addresses("amqp")]
        self.assertEqual(answers, [HEADERS["0-9-1"][0], HEADERS["0-9"][0]])
