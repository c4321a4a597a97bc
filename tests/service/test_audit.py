"""Each administrative action is logged with its user and address, whichever way it came."""

import base64
import contextlib
import re
import urllib.error
import urllib.request

import pika

from qmesh import BrokerInstance
from qmesh.broker import StoreError
from qmesh.client import Admin
from qmesh.protocols.rocketmq.server import audit
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.testing import TestCase
from tests.support.logs import capture_log

SECRET = "c0rrect-horse"
_LINE = re.compile(r"User '(\w+)' at 127\.0\.0\.1:\d+ (.*)")


class AuditTests(TestCase):
    def setUp(self):
        listeners = dict.fromkeys(["amqp", "rocketmq", "nameserver", "http"], "127.0.0.1:0")
        users = {"ann": {"password": SECRET, "read": "^$"}}
        self.broker = self.enterContext(
            BrokerInstance(data="memory", admin_password=SECRET, admin_secret_key=SECRET, users=users, **listeners)
        )
        self.log, self.audit_log = capture_log(self), capture_log(self, "qmesh.audit")

    def actions(self):
        self.assertNotIn(SECRET, "".join(self.log))
        return [" ".join(found.groups()) for line in self.audit_log if (found := _LINE.fullmatch(line))]

    def ask(self, method, path, body=b"", user="admin", **headers):
        headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:{SECRET}".encode()).decode()
        request = urllib.request.Request(self.broker.http_url + path, body, headers, method=method)
        with contextlib.suppress(urllib.error.HTTPError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def test_http_logs_changes_and_refusals_but_no_looking_publishing_or_secret(self):
        self.ask("PUT", "/api/users/bob", b'{"password": "%s"}' % SECRET.encode())
        self.ask("GET", "/api/users/bob")
        self.ask("POST", "/api/exchanges/%2F/amq.direct/publish", b'{"routing_key": "", "payload": ""}')
        self.ask("PUT", "/api/queues/%2F/a%0Ab", Forwarded="for=203.0.113.9")
        self.ask("DELETE", "/api/users/bob", user="ann")
        made, declared, refused = self.actions()
        self.assertEqual(made, "admin over HTTP did 'PUT /api/users/bob'")
        self.assertRegex(
            declared, r"admin \(forwarded for 'for=203.0.113.9'\) over HTTP .* 'PUT /api/queues/%2F/a%0Ab'"
        )
        self.assertRegex(refused, "ann over HTTP was refused 'DELETE /api/users/bob': .*log in as an administrator")

    def test_http_logs_an_action_that_fails_partway(self):
        def fail(user):
            raise StoreError("the disk failed")

        self.patch(self.broker.core.users, "on_change", fail)
        self.ask("DELETE", "/api/users/ann")
        self.assertEqual(self.actions(), ["admin over HTTP began 'DELETE /api/users/ann', which failed partway"])

    def test_amqp_logs_the_purge_or_deletion_of_what_is_durable(self):
        url = f"amqp://admin:{SECRET}@{self.broker.addresses('amqp')[0].authority}/%2F"
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            channel = connection.channel()
            for name, durable in ("kept", True), ("passing", False):
                channel.queue_declare(name, durable=durable), channel.exchange_declare(name, durable=durable)
                channel.queue_purge(name), channel.queue_delete(name), channel.exchange_delete(name)
        self.assertEqual(
            self.actions(),
            [
                f"admin over AMQP 0-9-1 did \"{what} 'kept' in vhost '/'\""
                for what in ("purge queue", "delete queue", "delete exchange")
            ],
        )

    def test_rocketmq_logs_its_admin_requests(self):
        with Admin(f"rocketmq://admin:{SECRET}@{self.broker.nameserver_address}") as admin:
            admin.create_topic("orders").result()
            admin.queues("orders").result()
            admin.delete_group("billing").result()
        self.assertEqual(
            self.actions(),
            [
                "admin over RocketMQ did 'UPDATE_AND_CREATE_TOPIC topic=orders'",
                "admin over RocketMQ did 'DELETE_SUBSCRIPTIONGROUP groupName=billing'",
            ],
        )

    def test_a_rocketmq_action_is_named_by_its_own_fields_or_its_body(self):
        padded = Command(Request.DELETE_SUBSCRIPTIONGROUP, fields={"topic": "x" * 1000, "groupName": "billing"})
        self.assertEqual(audit.describe(padded), "DELETE_SUBSCRIPTIONGROUP groupName=billing")
        mode = Command(Request.SET_MESSAGE_REQUEST_MODE, body=b'{"topic": "t", "consumerGroup": "g", "mode": "POP"}')
        self.assertEqual(audit.describe(mode), "SET_MESSAGE_REQUEST_MODE topic=t consumerGroup=g mode=POP")
