"""The client and the registrar with credentials and TLS, against servers in this process."""

import shutil

from qmesh import BrokerInstance, BrokerOptions
from qmesh.client import Admin, BrokerError, LoginRefusedError, Message, NoRouteError, Producer, PullConsumer
from qmesh.plugin.errors import StartupError
from qmesh.testing import TestCase
from tests.client.rocketmq.contract import Clients, bodies, poll
from tests.support.certificates import Certificates
from tests.support.logs import capture_log
from tests.support.processes import PATIENCE, wait_until

ANN, ROOT = "ann:secret-of-ann@", "root:secret-of-root@"
USERS = {
    "root": {"administrator": True, "secret_key": "secret-of-root"},
    "ann": {"secret_key": "secret-of-ann", "configure": "shop", "write": "shop", "read": "shop"},
}
TLS = "tls://127.0.0.1:0"


class SecuredCase(Clients, TestCase):
    def setUp(self):
        super().setUp()
        self.certificates = Certificates(self.make_folder())

    def serve(self, **options):
        files = {"tls_certificate": self.certificates.certificate, "tls_key": self.certificates.key}
        return self.enterContext(BrokerInstance(BrokerOptions(**{"data": "memory", "users": USERS} | files | options)))

    def url(self, server, login=ANN, **options):
        query = "&".join(f"{name}={value}" for name, value in ({"ca": self.certificates.ca} | options).items() if value)
        return f"{server.rocketmq_url.replace('//', f'//{login}')}?{query}"

    def send(self, url, topic="shop"):
        with Producer(url, timeout=PATIENCE) as producer:
            return producer.send(Message(topic, "hello"))

    def assert_unreachable(self, url, cause):
        with Admin(url) as admin, self.assertRaisesRegex(NoRouteError, cause):
            admin.queues("shop").result()


class ClientTests(SecuredCase):
    def test_a_user_sends_and_consumes_over_tls_beside_a_plain_listener(self):
        url = self.url(self.serve(rocketmq=["127.0.0.1:0", TLS], nameserver=TLS, workers=2))
        self.send(url)
        consumer = self.started(PullConsumer(url, group="shop", topics={"shop": "*"}))
        self.assertEqual(bodies(poll(consumer, 1)), ["hello"])
        consumer.commit()

    def test_a_refusal_is_raised_at_once(self):
        server = self.serve(rocketmq=TLS, nameserver=TLS)
        self.send(self.url(server))
        for login, cause in [("ann:guessed@", "wrong access key or secret key"), ("", "log in as a user")]:
            self.assertIn(cause, str(self.assertRaises(LoginRefusedError, self.send, self.url(server, login))))
            consumer = PullConsumer(self.url(server, login), group="shop", topics={"shop": "*"})
            self.assertRaises(LoginRefusedError, consumer.start)
        refusal = self.assertRaises(BrokerError, self.send, self.url(server), "payroll")
        self.assertNotIsInstance(refusal, LoginRefusedError)
        with self.assertRaisesRegex(BrokerError, "qmesh.group.payroll"):
            PullConsumer(self.url(server), group="payroll", topics={"shop": "*"}).start()

    def test_a_poll_raises_once_the_login_is_refused(self):
        server = self.serve(rocketmq=TLS, nameserver=TLS)
        self.send(self.url(server))
        consumer = self.started(PullConsumer(self.url(server), group="shop", topics={"shop": "*"}))
        poll(consumer, 1)
        server.core.loop.execute(server.core.users.delete, "ann")
        self.assertRaises(LoginRefusedError, consumer.poll, PATIENCE)

    def test_the_authority_and_the_name_servers_name_are_verified(self):
        certificate, key = self.certificates.server("elsewhere.invalid")
        server = self.serve(rocketmq=TLS, nameserver=TLS, tls_certificate=certificate, tls_key=key)
        self.assert_unreachable(self.url(server, ca=None, check_hostname="false"), "certificate verify failed")
        self.assert_unreachable(self.url(server), "not for 127.0.0.1")
        self.send(self.url(server, check_hostname="false"))

    def test_a_broker_is_verified_by_the_name_in_its_route(self):
        certificate, key = self.certificates.server("127.0.0.1")
        server = self.serve(
            rocketmq=TLS, nameserver=TLS, advertise="localhost", tls_certificate=certificate, tls_key=key
        )
        with Admin(self.url(server)) as admin, self.assertRaisesRegex(ConnectionError, "not for localhost"):
            admin.create_topic("shop").result()

    def test_a_client_certificate_is_shown(self):
        strict = f"{TLS}?client_certificate=required"
        server = self.serve(rocketmq=strict, nameserver=strict, tls_client_ca=self.certificates.ca)
        self.assert_unreachable(self.url(server), "no name server answered")
        certificate, key = self.certificates.client("ann")
        self.send(self.url(server, cert=certificate, key=key))

    def test_a_renewed_client_certificate_is_taken_up(self):
        strict = f"{TLS}?client_certificate=required"
        server = self.serve(rocketmq=strict, nameserver=strict, tls_client_ca=self.certificates.ca)
        certificate, key = Certificates(self.make_folder()).client("ann")
        admin = self.started(Admin(self.url(server, cert=certificate, key=key)))
        self.assertIsInstance(admin.queues("shop").exception(), NoRouteError)
        for renewed, path in zip(self.certificates.client("ann"), (certificate, key), strict=True):
            shutil.copy(renewed, path)
        self.assertEqual(admin.queues("shop").result(), [])


class RegistrationTests(SecuredCase):
    def setUp(self):
        super().setUp()
        self.names = self.serve(nameserver=TLS)
        self.joining = {"register": f"tls://{self.names.nameserver_address}", "tls_ca": self.certificates.ca}

    def test_a_broker_joins_and_leaves_as_an_administrator(self):
        broker = self.serve(rocketmq=TLS, register_as="root", **self.joining)
        self.send(self.url(self.names))
        broker.__exit__(None, None, None)
        self.assertEqual(self.started(Admin(self.url(self.names, ROOT))).queues("TBW102").result(), [])

    def test_a_broker_that_is_refused_says_why(self):
        lines = capture_log(self)
        for options, cause in [
            ({}, "log in as a user"),
            ({"register_as": "ann"}, "log in as an administrator"),
            ({"register_as": "root", "tls_ca": None}, "certificate verify failed"),
        ]:
            self.serve(rocketmq=TLS, **self.joining | options)
            wait_until(
                lambda cause=cause: any(line.startswith("Not registered") and cause in line for line in lines), cause
            )
        self.assertEqual(self.started(Admin(self.url(self.names, ROOT))).queues("TBW102").result(), [])

    def test_the_user_must_have_a_secret_key(self):
        with self.assertRaisesRegex(StartupError, "no user 'nobody' with a secret key"):
            self.serve(rocketmq=TLS, register_as="nobody", **self.joining)
