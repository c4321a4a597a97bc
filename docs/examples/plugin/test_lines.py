"""Run these with `python -m twisted.trial test_lines`. They pass the plugins in, so nothing needs installing."""

import json
import socket
from urllib.request import Request, urlopen

import qmesh_lines
from qmesh_lines.passwords import FolderChecker

from qmesh import amqp_connect
from qmesh.testing import TemporaryBroker, TestCase


class LineTests(TestCase):
    def setUp(self):
        passwords = self.make_folder()
        (passwords / "ann").write_text("open sesame\n")
        plugins = [qmesh_lines.listener, qmesh_lines.round_robin, qmesh_lines.routes, FolderChecker(passwords)]
        self.broker = self.enterContext(TemporaryBroker(plugins=plugins, lines=0, lines_bytes_max=100))
        with amqp_connect(self.broker.vm_url) as amqp:
            amqp.declare_exchange("work", "x-round-robin")
            for queue in ["a", "b"]:
                amqp.declare_queue(queue)
                amqp.bind(queue, "work")
        self.connect()

    def connect(self):
        address = self.broker.addresses("lines")[0]
        with socket.create_connection((address.host, address.port), timeout=60) as peer:
            self.stream = self.enterContext(peer.makefile("rw", encoding="latin-1"))

    def say(self, line):
        print(line, file=self.stream, flush=True)
        return self.stream.readline().strip()

    def bodies(self, queue):
        return [message.body for message in self.broker.queue_messages(queue)]

    def test_acknowledged_messages_are_dealt_in_turn_and_survive_a_power_cut(self):
        self.say("LOGIN ann open sesame")
        self.assertEqual([self.say(f"PUB work key {number}") for number in range(4)], ["OK"] * 4)
        self.broker.cut_power()
        self.assertEqual((self.bodies("a"), self.bodies("b")), ([b"0", b"2"], [b"1", b"3"]))

    def test_what_a_consumer_does_not_acknowledge_comes_back(self):
        self.say("LOGIN ann open sesame")
        self.assertEqual([self.say(f"PUB  a {body}") for body in ["one", "tw\xf6"]], ["OK", "OK"])
        self.assertEqual(self.say("SUB a"), "OK")
        self.assertEqual([self.stream.readline() for _ in range(2)], ["MSG 1 one\n", "MSG 2 tw\xf6\n"])
        print("ACK 1", file=self.stream, flush=True)
        self.broker.drop_connections()
        self.assertEqual(self.bodies("a"), [b"tw\xf6"])

    def test_a_full_disk_holds_up_publishes_but_not_acknowledgements(self):
        self.say("LOGIN ann open sesame")
        self.assertEqual([self.say("PUB  a one"), self.say("SUB a")], ["OK", "OK"])
        self.assertEqual(self.stream.readline(), "MSG 1 one\n")
        self.broker.fill_disk()
        print("PUB  b held\nACK 1", file=self.stream, flush=True)
        self.broker.drop_connections()
        self.assertEqual((self.bodies("a"), self.bodies("b")), ([], []))

    def test_refusals_name_their_cause(self):
        for line, cause in [
            ("PUB work key early", "log in first"),
            ("LOGIN ann wrong", "wrong user name or password"),
            ("PUB \xff key body", "utf-8"),
            ("HELLO", "send LOGIN"),
            ("x" * 101, "limit of 100 bytes"),
        ]:
            self.connect()
            self.assertRegex(self.say(line), f"^ERR .*{cause}")

    def test_the_route_lists_who_has_logged_in(self):
        self.say("LOGIN ann open sesame")
        as_guest = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="}
        with urlopen(Request(f"{self.broker.http_url}/api/lines/users", headers=as_guest)) as reply:
            self.assertEqual(json.load(reply), ["ann"])
