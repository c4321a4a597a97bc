from qmesh.client import ConfigurationError
from qmesh.client.amqp.url import Target
from qmesh.testing import TestCase


class UrlTests(TestCase):
    def read(self, url):
        target = Target.parse(url)
        return [str(address) for address in target.addresses], target.virtual_host, target.user, target.password

    def test_defaults(self):
        for url in ("amqp://mq", "amqp://mq/", "amqp://mq/%2F"):
            self.assertEqual(self.read(url), (["tcp://mq:5672"], "/", "guest", "guest"))

    def test_several_hosts_share_a_login_and_a_virtual_host(self):
        self.assertEqual(
            self.read("amqps://a%40b:p%2Fw@d@one,[::1]:9,one/shop"),
            (["tls://one:5671", "tls://[::1]:9"], "shop", "a@b", "p/w@d"),
        )

    def test_a_vm_url_has_the_same_form_and_keeps_its_settings(self):
        self.assertEqual(self.read("vm://me:pw@Shop/eu?data=memory"), (["vm://Shop/amqp"], "eu", "me", "pw"))
        self.assertEqual(Target.parse("vm://Shop?data=memory").vm.options, {"data": "memory"})
        self.assertEqual(self.read("vm://Shop/amqp")[1], "/")

    def test_a_certificate_stands_for_the_user_unless_one_is_named(self):
        urls = ["amqps://mq?cert=c.pem", "amqps://me:pw@mq?cert=c.pem", "amqps://mq?ca=ca.pem"]
        self.assertEqual([Target.parse(url).is_external for url in urls], [True, False, False])
        self.assertRaises(ConfigurationError, Target.parse, "amqps://mq?key=k.pem")

    def test_no_error_shows_the_password(self):
        for url in [
            "http://me:s3cret@mq",
            "me:s3cret@mq",
            "amqp://me:s3cret",
            "amqp://me:s3cret/x@mq",
            "amqp://me:s3cret?x@mq",
            "amqp://me:s3cret@",
            "amqp://me:s3cret@mq,",
            "amqp://me:s3cret@mq:0",
            "amqp://me:s3cret@mq:65536",
            "amqp://me:s3cret@[::1",
            "amqp://mq?password=s3cret",
            "amqp://me:s3cret@mq?ca=only-for-tls.pem",
            "vm://me:s3cret",
        ]:
            self.assertNotIn("s3cret", str(self.assertRaises(ConfigurationError, Target.parse, url)), url)
        self.assertNotIn("s3cret", repr(Target.parse("amqp://me:s3cret@mq")))
