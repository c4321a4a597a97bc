import os
from unittest import mock

from qmesh.client import ConfigurationError
from qmesh.client.rocketmq.url import Cluster
from qmesh.client.tls import Tls
from qmesh.protocols.rocketmq.wire.signing import AccessKey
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
            "vm://:1]",
            "rocketmq://?lookup=[",
            "rocketmq://a:0",
            "rocketmq://a?x=1",
            "rocketmq://?lookup=file:///x",
        ]:
            self.assertRaises(ConfigurationError, name_servers, url)

    def test_credentials(self):
        for login, secret in [("ann:s%3F%25", "s?%"), ("ann:a/b+c=:@d", "a/b+c=:@d")]:
            for url in f"rocketmq://{login}@a,b", f"vm://{login}@shop?data=memory":
                self.assertEqual(Cluster.parse(url).access_key, AccessKey("ann", secret))
        self.assertEqual(name_servers("rocketmq://ann:secret@", "a:1"), ["a:1"])
        self.assertNotEqual(Cluster.parse("rocketmq://ann:one@a"), Cluster.parse("rocketmq://ann:two@a"))

    def test_a_secret_is_not_shown(self):
        self.assertNotIn("hush", repr(Cluster.parse("rocketmq://ann:hush@a")))
        for url in [
            "amqp://ann:hush/hush@a",
            "amqp://ann:hush?hush@a",
            "ann:hush@a",
            "rocketmq://hush@a",
            "rocketmq://ann:hush@a:0",
            "rocketmq://ann:hush?hush@a",
            "rocketmqs://ann:hush@a?x=1",
            "rocketmq://ann:hush",
            "rocketmq:ann:hush",
            "vm://ann:hush",
            "vm://ann:hush?hush@shop",
            "rocketmq://?lookup=http://ann:hush@a/list",
            "rocketmq://?lookup=ftp://a/list?token=hush",
            "rocketmq://?lookup=http://a/list?token=hush+hush",
        ]:
            self.assertNotIn("hush", str(self.assertRaises(ConfigurationError, name_servers, url)), url)
        self.assertNotIn("hush", str(self.assertRaises(ConfigurationError, name_servers, None, "ann:hush@a")))
        self.assertNotIn("hush", repr(Cluster.parse("rocketmq://?lookup=http://a/list?token=hush")))

    def test_tls_holds_for_name_servers_and_brokers(self):
        cluster = Cluster.parse("rocketmqs://a?ca=ca.pem")
        self.assertEqual(cluster.tls, Tls("ca.pem", None, None, check_hostname=True))
        self.assertEqual(
            [str(*cluster.name_servers), str(cluster.broker_address("b:1"))], ["tls://a:9876", "tls://b:1"]
        )
        self.assertIn("cannot read ca.pem", str(self.assertRaises(ConfigurationError, cluster.tls.load)))
        for url, words in [
            ("rocketmq://a?ca=ca.pem", "use rocketmqs://"),
            ("rocketmqs://a?check_hostname=no", "true or false"),
            ("rocketmqs://a?key=key.pem", "add cert="),
        ]:
            self.assertIn(words, str(self.assertRaises(ConfigurationError, name_servers, url)))

    def test_a_route_can_name_only_a_host_and_a_port(self):
        cluster = Cluster.parse("rocketmq://a")
        self.assertEqual(str(cluster.broker_address("0:0:0:0:0:0:0:1:10911")), "tcp://[0:0:0:0:0:0:0:1]:10911")
        self.assertRaises(ConfigurationError, cluster.broker_address, "vm://shop/rocketmq?data=elsewhere")
