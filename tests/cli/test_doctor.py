import socket
from unittest import mock

from qmesh.client import Admin
from tests.cli.harness import CliTestCase
from tests.support.certificates import Certificates

LISTENERS = {"amqp": "amqp", "rocketmq": "nameserver", "http": "http"}
TLS = "tls://127.0.0.1:0"


class DoctorTestCase(CliTestCase):
    def passes(self, url, *more, **env):
        report = self.json("doctor", url, *more, **env)
        self.assertTrue(report["ok"])
        return [step["step"] for step in report["steps"]]

    def stops_at(self, step, pattern, url, *more, status=3, **env):
        report = self.json("doctor", url, *more, status=status, **env)
        [failed] = [each for each in report["steps"] if not each["ok"]]
        self.assertEqual((report["ok"], failed["step"]), (False, step), failed)
        self.assertRegex(f"{failed['server']}: {failed['detail']}: {failed['cure']}", pattern)
        return report["steps"]

    def url(self, scheme, listener=None, login=""):
        return f"{scheme}://{login}127.0.0.1:{self.port(listener or LISTENERS[scheme.removesuffix('s')])}"


class DoctorTests(DoctorTestCase):
    def test_a_sound_broker_passes_every_step(self):
        broker, reach = self.start(), ["DNS", "TCP", "protocol"]
        self.assertEqual(self.passes(broker.amqp_url), [*reach, "login", "vhost"])
        self.assertEqual(self.passes(broker.http_url), [*reach, "login", "health"])
        self.assertEqual(self.passes(broker.rocketmq_url, "--topic", "new"), [*reach, "route", *reach, "login"])
        self.assertEqual(self.json("topic list"), [])
        self.assertRegex(self.qmesh("doctor").stdout, r"(?s)ok.*login +as guest.*A client can use http://")

    def test_an_unknown_host(self):
        with mock.patch("socket.getaddrinfo", side_effect=socket.gaierror(-2, "not known")):
            self.stops_at("DNS", "nowhere.invalid has no address.*spelling", "amqp://nowhere.invalid")

    def test_a_closed_port_does_not_hide_the_other_hosts(self):
        self.start()
        url = f"{self.url('amqp')},127.0.0.1:{self.closed_port}"
        steps = self.stops_at("TCP", f"nothing listens on 127.0.0.1:{self.closed_port}", url)
        self.assertIn("vhost", [step["step"] for step in steps])
        self.assertRegex(self.qmesh("doctor", url, status=3).stdout, r"(?s)FAIL.*TCP.*cure.*Failed: TCP at broker")

    def test_each_wrong_protocol_is_named(self):
        self.start()
        for scheme in LISTENERS:
            for actual in LISTENERS.keys() - {scheme}:
                self.stops_at("protocol", f"(?i)speaks {actual}, not {scheme}", self.url(scheme, LISTENERS[actual]))

    def test_a_silent_server(self):
        port = self.enterContext(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        with (
            mock.patch("socket.socket.recv", side_effect=TimeoutError),
            mock.patch("ssl.SSLSocket.do_handshake") as tls,
        ):
            tls.side_effect = TimeoutError
            self.stops_at("protocol", "silent for 5 s", f"amqp://127.0.0.1:{port}")

    def test_a_broker_in_place_of_a_name_server(self):
        self.start()
        self.stops_at("route", "a broker, not a name server", self.url("rocketmq", "rocketmq"))

    def test_a_name_server_with_no_broker(self):
        self.start(amqp="off", rocketmq="off", http="off")
        self.stops_at("route", "no broker is registered.*--register", self.url("rocketmq"), status=1)

    def test_a_route_to_an_address_that_does_not_answer(self):
        self.start(advertise=f"127.0.0.1:{self.closed_port}")
        self.stops_at("TCP", f"broker broker-a at 127.0.0.1:{self.closed_port}.*--advertise", self.url("rocketmq"))

    def test_a_topic_that_nobody_will_make(self):
        self.start(auto_create_topics=False)
        self.stops_at("route", "no broker has the topic 't'", self.url("rocketmq"), "--topic", "t", status=1)
        self.qmesh("topic create t")
        self.passes(self.url("rocketmq"), "--topic", "t")

    def test_a_topic_with_a_broker_that_is_down(self):
        names = self.start(rocketmq="off", amqp="off", http="off")
        url, register = self.url("rocketmq"), names.nameserver_address
        with Admin(url) as admin:
            doomed = self.start(name="a", nameserver="off", register=register)
            self.wait_for(lambda: admin.queues("TBW102").result())
            admin.create_topic("on-a").result()
            self.start(name="b", nameserver="off", register=register)
            self.wait_for(lambda: len(admin.queues("TBW102").result()) == 16)
            admin.create_topic("on-both").result()
        self.passes(url, "--topic", "on-both")
        doomed.stop()
        for topic in ("on-both", "on-a"):
            steps = self.stops_at("route", "a broker that is down: a: start it", url, "--topic", topic, status=1)
            self.assertRegex(steps[-1]["server"], "^broker b at")
        self.passes(url, "--topic", "new")

    def test_logins(self):
        self.start(admin_password="right password", admin_secret_key="right secret key")
        for scheme, variable, right in [
            ("amqp", "QMESH_PASSWORD", "right password"),
            ("http", "QMESH_PASSWORD", "right password"),
            ("rocketmq", "QMESH_SIGNING_KEY", "right secret key"),
        ]:
            url = self.url(scheme, login="admin@")
            self.stops_at("login", f"name a user, as in {scheme}://USER@", self.url(scheme), status=4)
            steps = self.stops_at("login", f"wrong.*{variable}", url, status=4, **{variable: "mistyped"})
            self.assertNotIn("mistyped", str(steps))
            self.passes(url, **{variable: right})

    def test_a_missing_virtual_host(self):
        self.start()
        self.stops_at("vhost", "'shop'", f"{self.url('amqp')}/shop", status=4)

    def test_tls_on_a_plain_port(self):
        self.start()
        for scheme in ("amqp", "rocketmq"):  # HTTP is named too, but only after the timeout.
            self.stops_at("TLS", f"without TLS: use {scheme}://", self.url(f"{scheme}s"))


class TlsTests(DoctorTestCase):
    def start_with_tls(self, host="127.0.0.1", listener=TLS):
        self.certificates = Certificates(self.make_folder())
        certificate, key = self.certificates.server(host)
        listeners = dict.fromkeys(["amqp", "rocketmq", "nameserver", "http"], listener)
        self.start(**listeners, tls_certificate=certificate, tls_key=key, tls_client_ca=self.certificates.ca)

    def test_the_authority_and_the_scheme(self):
        self.start_with_tls()
        for scheme in LISTENERS:
            self.assertIn("TLS", self.passes(self.url(f"{scheme}s"), "--ca", self.certificates.ca))
            self.stops_at("TLS", "certificate is refused.*--ca", self.url(f"{scheme}s"))
            self.stops_at("protocol", f"speaks TLS: use {scheme}s://", self.url(scheme))

    def test_the_name(self):
        self.start_with_tls("other.invalid")
        self.stops_at("TLS", "a name that it lists", self.url("amqps"), QMESH_CA=self.certificates.ca)

    def test_a_client_certificate(self):
        self.start_with_tls(listener=f"{TLS}?client_certificate=required")
        url = f"{self.url('https')}?ca={self.certificates.ca}"
        self.stops_at("TLS", r"client certificate.*\?cert=", url)
        self.passes(url + "&cert={}&key={}".format(*self.certificates.client("ann")))

    def test_the_other_commands_check_the_certificate_too(self):
        self.start_with_tls()
        self.fails(3, "certificate .* is refused: .*--ca FILE", "status")
        self.fails(3, "with https://", "status --url", self.url("http"))
        self.qmesh("status --ca", self.certificates.ca)
        self.fails(2, "give readable PEM files", "status --ca", self.certificates.key)
