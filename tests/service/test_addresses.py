from qmesh.listeners import addresses
from qmesh.net import Address
from qmesh.testing import TestCase


def bound(*texts):
    return [Address.parse(text) for text in texts]


def route(listeners, asked_at, advertise=None):
    return addresses.for_route(bound(*listeners), advertise, Address.parse(asked_at))


class AddressTests(TestCase):
    def test_a_url_names_loopback_for_a_wildcard(self):
        self.assertEqual(addresses.amqp_url(*bound("0.0.0.0:1"), as_guest=True), "amqp://guest:guest@127.0.0.1:1/%2F")
        self.assertEqual(addresses.rocketmq_url(*bound("[::]:1")), "rocketmq://[::1]:1")

    def test_a_route_names_the_address_that_the_client_reached(self):
        self.assertEqual(route(["127.0.0.1:1", "[::1]:1"], "[::1]:9"), "[::1]:1")
        self.assertEqual(route(["0.0.0.0:1"], "192.0.2.7:9"), "192.0.2.7:1")
        self.assertEqual(route(["127.0.0.1:1", "vm://shop/rocketmq"], "vm://shop/nameserver"), "vm://shop/rocketmq")

    def test_a_route_falls_back_on_the_first_listener(self):
        self.assertEqual(route(["192.0.2.7:1"], "127.0.0.1:9"), "192.0.2.7:1")
        self.assertEqual(route(["0.0.0.0:1"], "[::1]:9"), "127.0.0.1:1")

    def test_the_advertised_address_wins(self):
        self.assertEqual(route(["0.0.0.0:1"], "192.0.2.7:9", "broker.example"), "broker.example:1")
        self.assertEqual(route(["0.0.0.0:1"], "192.0.2.7:9", "broker.example:2"), "broker.example:2")
        self.assertEqual(addresses.advertised(bound("[::]:1"), "[2001:db8::1]"), "[2001:db8::1]:1")

    def test_a_tls_listener_has_a_secure_url(self):
        self.assertEqual(addresses.amqp_url(*bound("tls://0.0.0.0:1"), as_guest=False), "amqps://127.0.0.1:1/%2F")
        self.assertEqual(addresses.rocketmq_url(*bound("tls://127.0.0.1:1")), "rocketmqs://127.0.0.1:1")
        self.assertEqual(addresses.http_url(*bound("tls://127.0.0.1:1")), "https://127.0.0.1:1")
        self.assertEqual(addresses.http_url(*bound("[::]:1")), "http://[::1]:1")

    def test_a_route_names_a_tls_listener_to_a_client_that_uses_tls(self):
        both = ["127.0.0.1:1", "tls://127.0.0.1:2"]
        self.assertEqual(route(both, "tls://127.0.0.1:9"), "127.0.0.1:2")
        self.assertEqual(route(both, "tls://127.0.0.1:9", "broker.example"), "broker.example:2")
        self.assertEqual(route(both[::-1], "127.0.0.1:9"), "127.0.0.1:1")
