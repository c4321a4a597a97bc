import os
from unittest import mock

from qmesh.client import ConfigurationError
from qmesh.client.rocketmq.url import Cluster
from qmesh.testing import TestCase


def name_servers(url, environment=""):
    with mock.patch.dict(os.environ, NAMESRV_ADDR=environment):
        return [address.authority for address in Cluster.parse(url).name_servers]


class UrlTests(TestCase):
    def test_name_servers(self):
        self.assertEqual(name_servers("rocketmq://a:1,b;[::1]:3/", "c:4"), ["a:1", "b:9876", "[::1]:3"])
        self.assertEqual(name_servers(None, "a:1;b:2"), ["a:1", "b:2"])
        self.assertEqual(name_servers("rocketmq://?lookup=http://127.0.0.1/list", "a:1"), [])

    def test_there_is_no_default_place_to_look(self):
        self.assertIn("set NAMESRV_ADDR", str(self.assertRaises(ConfigurationError, name_servers, None)))

    def test_bad_urls(self):
        for url in [
            "",
            "a:1",
            "amqp://a",
            "vm://",
            "rocketmq://a:0",
            "rocketmq://a?x=1",
            "rocketmq://?lookup=file:///x",
        ]:
            self.assertRaises(ConfigurationError, name_servers, url)

    def test_a_password_is_not_shown(self):
        self.assertNotIn("secret", str(self.assertRaises(ConfigurationError, name_servers, "amqp://me:secret@host")))

    def test_a_route_can_name_only_a_host_and_a_port(self):
        cluster = Cluster.parse("rocketmq://a")
        self.assertEqual(str(cluster.broker_address("0:0:0:0:0:0:0:1:10911")), "tcp://[0:0:0:0:0:0:0:1]:10911")
        self.assertRaises(ConfigurationError, cluster.broker_address, "vm://shop/rocketmq?data=elsewhere")
