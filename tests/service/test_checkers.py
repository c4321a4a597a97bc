import base64
from http.client import HTTPConnection

import pika
from twisted.cred.checkers import AllowAnonymousAccess, InMemoryUsernamePasswordDatabaseDontUse

from qmesh.plugin import StartupError
from qmesh.service import BrokerInstance
from qmesh.testing import TestCase


class CheckerTests(TestCase):
    def test_a_stock_checker_is_honoured_over_amqp_and_http(self):
        checker = InMemoryUsernamePasswordDatabaseDontUse(ann=b"one")
        with BrokerInstance(data="memory", amqp=0, http=0, plugins=[checker], auth="memory:bob:two") as broker:
            amqp, http = broker.addresses("amqp")[0], broker.addresses("http")[0]

            def connect(login):
                return pika.BlockingConnection(pika.URLParameters(f"amqp://{login}@{amqp.authority}/%2F"))

            def status(login):
                connection = HTTPConnection(http.authority, timeout=10)
                self.addCleanup(connection.close)
                headers = {"Authorization": b"Basic " + base64.b64encode(login.encode())}
                connection.request("GET", "/api/whoami", headers=headers)
                return connection.getresponse().status

            for login in ("ann:one", "bob:two"):
                with connect(login) as connection:
                    self.assertEqual(connection.channel().queue_declare("q").method.queue, "q")
            self.assertRaises(pika.exceptions.ProbableAuthenticationError, connect, "ann:two")
            self.assertEqual([status(each) for each in ("ann:one", "bob:two", "ann:two")], [200, 200, 401])

    def test_a_checker_that_cannot_be_used_stops_the_start(self):
        for settings, text in [
            ({"auth": "ldpa:secret"}, "no checker 'ldpa': use one of"),
            ({"auth": "memory:secret"}, "format"),
            ({"plugins": [AllowAnonymousAccess()]}, "takes no passwords"),
        ]:
            error = self.assertRaises(StartupError, BrokerInstance(data="memory", **settings).__enter__)
            self.assertIn(text, str(error))
            self.assertNotIn("secret", str(error))
