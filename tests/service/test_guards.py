"""What holds before a login, on every listener."""

import base64
import hmac
import socket

from twisted.internet.task import Clock
from wsproto import ConnectionType, WSConnection, events

from qmesh import BrokerInstance, amqp_connect
from qmesh.broker import AccessRefusedError, Signed
from qmesh.broker.access.throttle import FREE_GUESSES, GuessThrottle
from qmesh.net import Address
from qmesh.testing import TestCase

FORWARDED = [
    ("X-Forwarded-For", "203.0.113.9"),
    ("x-forwarded-proto", "https"),
    ("Forwarded", "for=127.0.0.1"),
    ("X-Real-IP", "127.0.0.1"),
    ("Via", "1.1 proxy"),
    ("CF-Connecting-IP", "203.0.113.9"),
    ("Host", "mq.example.org"),
]


class GuardTests(TestCase):
    def start(self, **settings):
        self.broker = self.enterContext(BrokerInstance(data="memory", http_hosts="mq.example.org", **settings))

    def connect(self, listener):
        address = self.broker.addresses(listener)[0]
        return self.enterContext(socket.create_connection((address.host, address.port), 30))

    def status(self, path, headers, version="1.1"):
        lines = "".join(f"{name}: {value}\r\n" for name, value in ({"Host": "localhost"} | headers).items())
        (client := self.connect("http")).sendall(f"GET {path} HTTP/{version}\r\n{lines}\r\n".encode())
        return int(client.recv(100).split()[1])

    def stomp_answer(self, headers):
        client, websocket = self.connect("stomp"), WSConnection(ConnectionType.CLIENT)
        extra = [(name.encode(), value.encode()) for name, value in headers.items() if name != "Host"]
        client.sendall(websocket.send(events.Request(headers.get("Host", "localhost"), "/", extra_headers=extra)))
        while data := client.recv(4096):
            websocket.receive_data(data)
            for event in websocket.events():
                if isinstance(event, events.TextMessage):
                    return event.data
                client.sendall(websocket.send(events.TextMessage("CONNECT\naccept-version:1.2\nhost:/\n\n\0")))

    def test_a_forwarded_request_is_not_guest_in_the_api_the_console_or_a_websocket(self):
        self.start(http=0, stomp=0)
        guest = {"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode()}
        self.assertEqual([self.status("/api/whoami", guest), self.status("/", {})], [200, 200])
        self.assertIn("CONNECTED", self.stomp_answer({}))
        for name, value in FORWARDED:
            statuses = [self.status(path, {name: value} | login) for path, login in [("/api/whoami", guest), ("/", {})]]
            self.assertEqual(statuses, [401, 401], name)
            self.assertIn("not through a proxy", self.stomp_answer({name: value}))
        self.assertEqual(self.status("/api/whoami", guest, version="1.0"), 401)

    def test_the_probes_take_any_host_and_no_login(self):
        self.start(http=0, admin_password="secret")
        for path in ["/livez", "/readyz"]:
            self.assertEqual(self.status(path, {"Host": "qmesh.default.svc:15672", "Via": "1.1 mesh"}), 200)

    def test_an_address_loses_its_oldest_connection_that_has_not_logged_in(self):
        self.start(amqp=0, rocketmq=0, nameserver=0, stomp=0, http=0, pending_logins_max=2)
        logged_in = [self.enterContext(amqp_connect(self.broker.amqp_url)) for _ in range(3)]
        for listener in ["amqp", "rocketmq", "nameserver", "stomp", "http"]:
            if listener == "http":
                self.status("/livez", {})  # which has the server built, so that the next three are taken in order
            oldest, _, _ = (self.connect(listener) for _ in range(3))
            oldest.settimeout(5)  # less than the time to log in
            self.assertEqual(oldest.recv(1), b"", listener)
        self.assertEqual(len(self.broker.core.connections), len(logged_in))

    def test_guesses_at_a_secret_key_hold_up_only_that_name_from_that_host(self):
        self.start(users={name: {"secret_key": "the right key"} for name in ["ann", "bob"]})
        users, clock = self.broker.core.users, Clock()
        users._checker._throttle = GuessThrottle(clock.seconds)

        def log_in(key, name="ann", host="2001:db8::1"):
            outcomes, signed = [], Signed(name, b"request", hmac.digest(key, b"request", "sha1"))
            login = self.broker.core.loop.submit(users.log_in, signed, Address("tcp", host, 1)).result()
            login.addCallbacks(lambda user: user.name, lambda why: why.trap(AccessRefusedError) and str(why.value))
            login.addCallback(outcomes.append)
            return outcomes[0]

        for number in range(FREE_GUESSES):
            self.assertIn("refused: wrong access key", log_in(b"guess", host=f"2001:db8::{number}"))
        self.assertIn("too many requests", log_in(b"the right key"))
        self.assertEqual(log_in(b"the right key", host="192.0.2.1"), "ann")
        self.assertEqual(log_in(b"the right key", name="bob"), "bob")
        clock.advance(1)
        self.assertEqual(log_in(b"the right key"), "ann")
        self.assertEqual(["too many" in log_in(b"guess") for _ in range(2)], [False, True])
