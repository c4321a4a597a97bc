"""Reloads and renewed certificates. tests/system/test_reload.py has the signal, the command and the load."""

import json
import shutil
import socket
import ssl
from pathlib import Path

import attrs
import pika
from click.testing import CliRunner
from pika.exceptions import ChannelClosedByBroker

from qmesh import BrokerInstance
from qmesh.cli import main
from qmesh.service import OptionError
from qmesh.testing import TemporaryCluster, TestCase
from qmesh.testing.cluster import NODES
from tests.support.certificates import Certificates
from tests.support.logs import capture_log

LISTENERS = ("amqp", "rocketmq", "nameserver", "http", "stomp")


def is_trusted(address, ca):
    with socket.create_connection((address.host, address.port), 30) as plain:
        try:
            ssl.create_default_context(cafile=ca).wrap_socket(plain, server_hostname="localhost").close()
        except ssl.SSLCertVerificationError:
            return False
    return True


class ReloadTests(TestCase):
    def start(self, **settings):
        self.broker = self.enterContext(BrokerInstance(data="memory", **settings))
        return self.broker

    def reload(self, **changes):
        return self.broker.reload(attrs.evolve(self.broker.options, **changes))

    def start_with_tls(self):
        self.old, self.new = Certificates(self.make_folder()), Certificates(self.make_folder())
        listeners = dict.fromkeys(LISTENERS, "tls://127.0.0.1:0")
        self.start(**listeners, tls_certificate=self.old.certificate, tls_key=self.old.key)

    def trusting(self, files):
        return {is_trusted(self.broker.addresses(name)[0], files.ca) for name in LISTENERS}

    def test_a_limit_holds_at_once_for_an_open_connection_and_the_rest_is_named(self):
        connection = self.enterContext(pika.BlockingConnection(pika.URLParameters(self.start(amqp=0).amqp_url)))
        connection.channel().queue_declare("first")
        report = self.reload(queues_max=1, workers=2, amqp=1)
        self.assertEqual((report.changed, report.needs_restart), (["queues_max"], ["amqp", "workers"]))
        self.assertRaisesRegex(ChannelClosedByBroker, "limit of 1 queues", connection.channel().queue_declare, "second")
        self.assertEqual(self.broker.options.workers, 1)
        self.assertEqual(self.reload(queues_max=100_000).changed, ["queues_max"])
        connection.channel().queue_declare("second")

    def test_no_restart_is_asked_for_a_password_that_it_would_not_change(self):
        data, log = str(self.make_folder()), capture_log(self)
        self.broker = self.enterContext(BrokerInstance(data=data, http=0, admin_password="the old one"))
        self.broker.read_options = lambda: attrs.evolve(self.broker.options, admin_password="the new one")
        url = self.broker.http_url.replace("//", "//admin@")
        result = CliRunner().invoke(main, ["reload", "--url", url], env={"QMESH_PASSWORD": "the old one"})
        self.assertEqual(result.exit_code, 5)
        self.assertIn("admin_password in the settings changed no stored user", result.output)
        self.assertNotIn("restart", result.output + "".join(log))
        self.start(http=0)
        self.assertEqual(self.reload(admin_password="the first").needs_restart, ["admin_password"])

    def test_one_bad_part_leaves_every_other_as_it_was(self):
        self.start_with_tls()
        good = {"queues_max": 1, "tls_certificate": self.new.certificate, "tls_key": self.new.key}
        for bad, cause in [({"definitions": "missing.json"}, "cannot read"), ({"tls_key": self.old.key}, "PEM key")]:
            report = self.reload(**good | bad)
            self.assertIn(cause, report.error)
            self.assertEqual((report.changed, self.broker.core.settings.queues_max), ([], 100_000))
            self.assertEqual(self.trusting(self.old), {True})
        self.assertIsNone(self.reload(**good).error)
        self.assertEqual(self.trusting(self.new), {True})

    def test_every_listener_takes_up_a_renewal_once_the_key_has_followed(self):
        self.start_with_tls()
        lines, check = capture_log(self), self.broker._ports.certificates.check
        shutil.copy(self.new.certificate, self.old.certificate)
        check(), check()
        self.assertEqual(self.trusting(self.old), {True})
        self.assertEqual(sum("old TLS files stay in use for amqp" in line for line in lines), 1)
        shutil.copy(self.new.key, self.old.key)
        check()
        self.assertEqual(self.trusting(self.new), {True})

    def test_definitions_are_imported_again_only_if_they_have_changed(self):
        path = Path(self.make_folder()) / "definitions.json"
        path.write_text('{"queues": [{"name": "a"}]}')
        self.assertEqual(self.start(definitions=path).reload().changed, [])
        path.write_text('{"queues": [{"name": "b"}]}')
        self.assertEqual(self.broker.reload().changed, ["definitions"])
        self.assertEqual([queue.name for queue in self.broker.core.queues()], ["a", "b"])

    def test_the_command_says_when_definitions_were_left_out(self):
        path = Path(self.make_folder()) / "definitions.json"
        path.write_text('{"queues": []}')
        arguments = ["reload", "--url", self.start(http=0, definitions=path).http_url]
        path.write_text('{"queues": [{"name": "a", "vhost": "none"}, {"name": "b"}]}')
        result = CliRunner().invoke(main, arguments)
        self.assertEqual(result.exit_code, 5)
        self.assertIn("left out 1 definition:", result.stderr)
        self.assertEqual(CliRunner().invoke(main, arguments).exit_code, 0)

    def test_the_command_reloads_every_member_and_the_next_leader_keeps_the_result(self):
        cluster = self.enterContext(TemporaryCluster())
        members = {each.options.node: each for each in cluster._environment.members}
        for member in members.values():
            member.read_options = lambda member=member: attrs.evolve(member.options, queues_max=7)
        follower = next(node for node in NODES if node != cluster.leader)
        arguments = ["reload", "--json", "--url", cluster.http_urls[NODES.index(follower)]]
        result = CliRunner().invoke(main, arguments)
        self.assertEqual(result.exit_code, 0, result.output)
        changed = {each["node"]: each["changed"] for each in json.loads(result.stdout)}
        self.assertEqual(changed, {node: ["queues_max"] for node in NODES})

        def unreadable():
            raise OptionError("qmesh.toml is not TOML")

        members[follower].read_options = unreadable
        result = CliRunner().invoke(main, arguments)
        self.assertEqual(
            (result.exit_code, result.stderr), (1, f"qmesh: {follower} was not reloaded: qmesh.toml is not TOML\n")
        )
        cluster.fail_over()
        self.assertEqual(members[cluster.leader].host.leading.core.settings.queues_max, 7)
