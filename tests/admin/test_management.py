"""The routes that follow RabbitMQ's. tests/interop/admin/ holds them against a real one."""

import base64
import json
from urllib.parse import quote

from qmesh.admin.node import Node
from qmesh.broker import Connection, NeutralMessage, settle
from qmesh.net import EmbeddedChannel
from tests.admin.harness import HERE, NEARBY, HttpTestCase, request_bytes
from tests.broker import harness
from tests.support.formats import Format

Q = "/api/queues/%2F/q"
PUBLISH = "/api/exchanges/%2F/amq.default/publish"


class QueueTests(HttpTestCase):
    def test_a_queue_lives_and_dies(self):
        self.ask("PUT", Q, {"auto_delete": "false", "arguments": {"x-max-length": 5}}, status=201)
        self.restart()
        self.ask("PUT", Q, {"arguments": {"x-max-length": 5}}, status=204)
        self.assertIn("inequivalent", self.ask("PUT", Q, {"durable": False}, status=400)["reason"])
        self.put_message("", "q")
        self.assertEqual(self.get(Q + "?columns=messages,durable"), {"durable": True, "messages": 1})
        self.ask("DELETE", Q + "?if-empty=true", status=400)
        self.assertEqual(self.request("DELETE", Q + "/contents").headers["X-Message-Count"], "1")
        self.ask("DELETE", Q + "?if-empty=true", status=204)
        self.ask("DELETE", Q, status=404)

    def test_if_empty_keeps_messages_in_flight_and_is_never_overlooked(self):
        queue = self.host.declare_queue("q", None)
        self.put_message("", "q")
        self.ask("DELETE", Q + "?if-empty", status=400)
        queue.get(lambda delivery: None, self.fail)
        self.assertIn("1 message in flight", self.ask("DELETE", Q + "?if-empty=true", status=400)["reason"])
        self.assertFalse(queue.deleted)

    def test_only_a_payload_may_be_large(self):
        self.user = self.add_user("ann", configure=".*", write=".*").name
        table = {"a": [[]] * 100_000}
        self.ask("PUT", Q, {"arguments": table}, status=413)
        self.ask("POST", PUBLISH, {"routing_key": "q", "payload": "", "properties": {"headers": table}}, status=413)
        self.ask("POST", PUBLISH, {"routing_key": "q", "payload": json.dumps(table)}, status=200)

    def test_what_amqp_could_not_declare_is_refused(self):
        deep = b'{"arguments": {"a": ' + b"[" * 500 + b"]" * 500 + b"}}"
        tables = [{"a": 2**70}, {"a" * 256: 1}, {"a": "x" * 200_000}, {"x-message-ttl": "soon"}, [1]]
        for body in [b"{", b"[]", b"\xff", b"[" * 100_000, deep, {"durable": "maybe"}, {"type": "odd"}]:
            self.ask("PUT", Q, body, status=400)
        for table in tables:
            self.ask("PUT", Q, {"arguments": table}, status=400)
        self.ask("PUT", Q + "a" * 255, status=400)
        self.ask("PUT", "/api/queues/none/q", status=404)
        self.assertEqual(self.host.queues, {})

    def test_an_exclusive_queue_can_only_be_looked_at(self):
        self.host.declare_queue("q", self, exclusive=True)
        self.assertTrue(self.get(Q)["exclusive"])
        self.ask("DELETE", Q, status=400)
        self.ask("POST", Q + "/get", {"ackmode": "ack_requeue_true"}, status=400)

    def test_arguments_that_json_lacks_are_shown(self):
        self.host.declare_queue("q", None, durable=False, arguments={"raw": b"\xff", "nan": float("nan")})
        self.assertEqual(self.get("/api/queues")[0]["arguments"], {"raw": "\\xff", "nan": None})

    def test_the_figures_agree_with_the_queue(self):
        queue = self.host.declare_queue("q", None, arguments={"x-max-priority": 2})
        for number in range(9):
            self.put_message("", "q", priority=number % 3)
        consumer = harness.Consumer(queue, credit=3)
        self.patch(harness, "body_of", lambda message: b"")
        self.pump()
        settle(consumer.deliveries[:1])
        counts = {"messages": 8, "messages_ready": 6, "messages_unacknowledged": 2}
        stats = {"message_stats": {"publish": 9, "deliver_get": 3, "ack": 1}}
        columns = "columns=message_stats.publish,message_stats.deliver_get,message_stats.ack,"
        shown = self.get(f"{Q}?{columns}consumers,message_bytes,{','.join(counts)}")
        self.assertEqual(shown, counts | stats | {"consumers": 1, "message_bytes": queue.stats().stored_bytes})
        totals = ",".join(f"queue_totals.{name}" for name in counts)
        self.assertEqual(self.get(f"/api/overview?{columns}{totals}"), {"queue_totals": counts} | stats)

    def test_the_overview_finds_the_longest_queues_among_many(self):
        for number in range(1500):
            self.host.declare_queue(str(number), None, durable=False)
        for name in ["1400", "7", "1400", "1400", "7", "8"]:
            self.put_message("", name)
        longest = self.get("/api/overview?longest=2")["longest_queues"]
        self.assertEqual([(each["name"], each["messages"]) for each in longest], [("1400", 3), ("7", 2)])

    def test_the_aliveness_test_leaves_nothing(self):
        self.assertEqual(self.get("/api/aliveness-test/%2F"), {"status": "ok"})
        self.assertEqual(self.host.queues, {})

    def test_totals_cover_only_what_the_user_sees(self):
        for name in ["ann.jobs", "bob.jobs"]:
            self.host.declare_queue(name, None)
            self.put_message("", name)
        self.broker.add_virtual_host("other").declare_queue("ann.far", None)
        self.host.topology.bind("amq.direct", self.host.queues["ann.jobs"], "k", {})
        self.add_user("ann", read="^ann")
        self.add_user("eye", ["monitoring"])
        for user, queues, messages, hosts, bindings in [("ann", 1, 1, 1, 1), ("eye", 3, 2, 2, 4)]:
            self.user = user
            overview = self.get("/api/overview")
            self.assertEqual(overview["object_totals"]["queues"], queues)
            self.assertEqual(
                (overview["queue_totals"]["messages"], overview["message_stats"]["publish"]), (messages,) * 2
            )
            self.assertEqual(self.get("/api/vhosts/%2F")["messages"], messages)
            lengths = [len(self.get(f"/api/{kind}")) for kind in ["queues", "vhosts", "bindings"]]
            self.assertEqual(lengths, [queues, hosts, bindings])


class VirtualHostTests(HttpTestCase):
    def test_a_large_one_is_deleted_over_several_turns(self):
        host, counts = self.broker.add_virtual_host("shop"), []
        for number in range(1000):
            host.declare_queue(f"q{number}", None)
        yield_to_loop = Node.yield_to_loop
        self.patch(Node, "yield_to_loop", lambda node: counts.append(len(host.queues)) or yield_to_loop(node))
        self.ask("DELETE", "/api/vhosts/shop")
        self.assertGreater(len(set(counts)), 2)
        self.restart()
        self.assertEqual(self.broker.add_virtual_host("shop").queues, {})
        self.restart()
        self.assertEqual(self.broker.virtual_host("shop").queues, {})


class BindingTests(HttpTestCase):
    def test_each_binding_is_found_and_removed_at_its_location(self):
        self.ask("PUT", Q)
        self.ask("PUT", "/api/exchanges/%2F/x", {"type": "headers"})
        bodies = [{}, {"routing_key": "~"}, {"routing_key": "a/#"}, {"arguments": {"a": 1}}, {"arguments": {"a": 2}}]
        for base, name in [("/api/bindings/%2F/e/x/q/", "q"), ("/api/bindings/%2F/e/x/e/", "amq.fanout")]:
            places = [base + self.request("POST", base + name, body).headers["Location"] for body in bodies]
            self.assertEqual(len(self.get("/api/exchanges/%2F/x/bindings/source")), len(bodies))
            for place, body in zip(places, bodies, strict=True):
                self.assertEqual(self.get(place), self.get(place) | body)
                self.ask("DELETE", place, status=204)
                self.get(place, status=404)
            self.assertEqual(self.get(base + name), [])

    def test_the_default_exchange_is_only_listed(self):
        self.ask("PUT", Q)
        self.assertEqual([each["source"] for each in self.get(Q + "/bindings")], [""])
        self.ask("POST", "/api/bindings/%2F/e/amq.default/q/q", status=401)
        self.ask("DELETE", "/api/exchanges/%2F/amq.default", status=401)


class TransferTests(HttpTestCase):
    def setUp(self):
        super().setUp()
        self.queue = self.host.declare_queue("q", None, arguments={"x-dead-letter-exchange": "amq.fanout"})

    def publish(self, payload="hi", status=None, **fields):
        return self.ask("POST", PUBLISH, {"routing_key": "q", "payload": payload} | fields, status)

    def take(self, ackmode="ack_requeue_false", queue=Q, **fields):
        return self.ask("POST", queue + "/get", {"ackmode": ackmode, "count": 10} | fields)

    def test_a_message_comes_back_as_it_went_after_a_crash(self):
        properties = {"headers": {"a": [1, {"b": True}]}, "priority": 3, "expiration": "9000", "timestamp": 5}
        self.assertEqual(self.publish("/wA=", payload_encoding="base64", properties=properties), {"routed": True})
        self.assertEqual(self.publish(routing_key="nowhere"), {"routed": False})
        self.crash()
        [got] = self.take()
        self.assertEqual((got["payload"], got["payload_encoding"], got["properties"]), ("/wA=", "base64", properties))

    def test_each_ackmode(self):
        dead = self.host.declare_queue("dead", None)
        self.host.topology.bind("amq.fanout", dead, "", {})
        for ackmode, left, buried in [
            ("ack_requeue_true", 2, 0),
            ("reject_requeue_true", 2, 0),
            ("ack_requeue_false", 0, 0),
            ("reject_requeue_false", 0, 2),
        ]:
            self.queue.purge()
            self.publish("one"), self.publish("two")
            self.assertEqual([(m["payload"], m["message_count"]) for m in self.take(ackmode)], [("one", 1), ("two", 0)])
            self.assertEqual(
                (self.queue.waiting_count, self.queue.unsettled_count, dead.waiting_count), (left, 0, buried)
            )

    def test_looking_costs_no_delivery_attempt(self):
        self.host.declare_queue("strict", None, arguments={"x-delivery-limit": 1})
        self.publish(routing_key="strict")
        self.assertEqual([len(self.take("ack_requeue_true", "/api/queues/%2F/strict")) for _ in range(4)], [1] * 4)

    def test_a_get_converts_and_truncates(self):
        neutral = NeutralMessage(body=b"hello", routing_key="q", message_id="m1")
        self.host.publish("", "q", self.broker.codecs[Format.AMQP_1_0].encode(neutral))
        [got] = self.take(truncate=2)
        self.assertEqual((got["payload"], got["payload_bytes"], got["properties"]["message_id"]), ("he", 5, "m1"))

    def test_a_get_is_bounded_in_bytes(self):
        for _ in range(3):
            self.put_message("", "q", bytes(9 << 20))
        self.assertEqual(len(self.take(truncate=0)), 2)

    def test_large_replies_that_nobody_reads_are_bounded(self):
        self.broker.alarm.memory.limit_bytes = 5 << 20
        self.put_message("", "q", b"x" * (2 << 20))
        idlers = [self.connect() for _ in range(4)]
        for channel in idlers:
            channel.stall()
            channel.write_inbound(request_bytes("POST", Q + "/get", {"ackmode": "ack_requeue_true"}))
            self.pump()
        self.assertLess(sum(channel.buffered_bytes for channel in idlers), 5 << 20)
        impatient = self.connect()
        get = request_bytes("POST", Q + "/get", {"ackmode": "ack_requeue_false"})
        self.assertEqual(self.exchange_bytes(impatient, get), [])
        impatient.finish()
        self.get(Q + "/messages?body_bytes=3000000", status=503)
        self.assertEqual(self.get(Q)["messages_ready"], 1)
        for channel in idlers:
            channel.abort()
        self.pump()
        self.assertEqual(len(self.take()), 1)

    def test_expiration_and_bcc_work(self):
        other = self.host.declare_queue("other", None)
        self.publish(properties={"expiration": "1000", "headers": {"BCC": ["other"]}})
        self.assertNotIn("headers", self.take("ack_requeue_true")[0]["properties"])
        self.assertEqual(other.waiting_count, 1)
        self.loop.advance(2)
        self.assertEqual(other.waiting_count, 0)

    def test_bad_messages_are_refused(self):
        for properties in [
            {"user_id": "ann"},
            {"priority": 256},
            {"expiration": "soon"},
            {"type": "x" * 256},
            {"headers": {"CC": "q"}},
        ]:
            self.publish(properties=properties, status=400)
        self.publish("!", payload_encoding="base64", status=400)
        self.publish(routing_key="k" * 256, status=400)
        self.restart(message_bytes_max=10)
        self.publish(base64.b64encode(bytes(11)).decode(), payload_encoding="base64", status=413)
        self.assertEqual(self.take(), [])

    def test_a_rejected_message_is_not_called_routed(self):
        self.host.declare_queue("full", None, arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
        self.publish(routing_key="full", status=400)


class ConnectionTests(HttpTestCase):
    def test_a_user_sees_and_closes_only_its_own(self):
        reasons, channel = [], EmbeddedChannel(loop=self.loop, local_address=HERE, remote_address=NEARBY)
        ann, _ = self.add_user("ann", read=".*"), self.add_user("bob", read=".*")
        connection = Connection(
            protocol="AMQP 0-9-1", channel=channel, user=ann, virtual_host="/", evict=reasons.append
        )
        self.broker.connections.add(connection)
        path = "/api/connections/" + quote(connection.name)
        self.assertEqual([len(self.get("/api/connections", user=user)) for user in ["ann", "bob", "guest"]], [1, 0, 1])
        self.ask("DELETE", path, user="bob", status=401)
        self.assertEqual(self.get(path + "0", user="bob", status=401), self.get(path, user="bob", status=401))
        self.get(path + "0", status=404)
        self.ask("DELETE", path, user="ann", headers={"X-Reason": "enough\x1b"})
        self.assertEqual(reasons, ["enough"])


class UserTests(HttpTestCase):
    def test_absent_fields_stay_and_empty_secrets_go(self):
        self.ask("PUT", "/api/users/ann", {"password": "pw", "tags": "monitoring, x"}, status=201)
        self.ask("PUT", "/api/users/ann", {"secret_key": "12345678"}, status=204)
        shown = {"name": "ann", "tags": ["monitoring", "x"], "has_password": True, "has_secret_key": True}
        self.assertEqual(self.get("/api/users"), [shown | {"limits": {}}])
        self.get("/api/whoami", user="ann", password="pw")
        self.ask("PUT", "/api/users/ann", {"password": "", "secret_key": "", "tags": []})
        self.assertEqual(
            self.get("/api/users/ann"),
            shown | {"tags": [], "limits": {}, "has_password": False, "has_secret_key": False},
        )
        self.get("/api/whoami", user="ann", password="pw", status=401)

    def test_nobody_can_lock_everyone_out(self):
        self.ask("PUT", "/api/users/root", {"tags": "administrator"}, status=400)
        self.add_user("root", ["administrator"])
        self.user = "root"
        self.ask("PUT", "/api/users/signer", {"tags": "administrator", "secret_key": "12345678"})
        for method, body in [("PUT", {"password": ""}), ("PUT", {"tags": ""}), ("DELETE", None)]:
            self.assertIn("no administrator", self.ask(method, "/api/users/root", body, status=400)["reason"])
        self.ask("DELETE", "/api/users/signer")

    def test_permissions_hold_at_once_and_go_with_their_vhost(self):
        self.add_user("ann")
        path, rights = "/api/permissions/shop/ann", {"configure": "^q", "write": "", "read": ""}
        self.ask("PUT", path, rights, status=400)
        self.ask("PUT", "/api/vhosts/shop", status=201)
        self.ask("PUT", path, rights | {"read": "*"}, status=400)
        self.ask("PUT", path, rights, status=201)
        for listed in ["permissions", "users/ann/permissions", "vhosts/shop/permissions"]:
            self.assertEqual(self.get("/api/" + listed), [{"user": "ann", "vhost": "shop"} | rights])
        self.assertEqual(self.get("/api/vhosts/%2F/permissions"), [])
        self.ask("PUT", "/api/queues/shop/q", user="ann")
        self.ask("DELETE", "/api/vhosts/shop")
        self.get(path, status=404)

    def test_a_declaration_that_diverts_messages_needs_the_rights_of_a_binding(self):
        self.add_user("ann", configure=".*", read=".*")
        self.ask("PUT", Q, {"arguments": {"x-dead-letter-exchange": "x"}}, user="ann", status=401)
        self.ask("PUT", "/api/exchanges/%2F/y", {"arguments": {"alternate-exchange": "x"}}, user="ann", status=401)
