"""What outside clients can't easily show: logins, errors, receipts, rights and the end of a connection.

tests/interop/stomp has the everyday scenarios.
"""

from datetime import UTC, datetime
from decimal import Decimal

from qmesh.broker import ExchangeDefinition, NeutralMessage, Permission
from qmesh.broker.session import transaction
from qmesh.broker.session.handler import LOGIN_BYTES_MAX, LOGIN_SECONDS
from qmesh.net import Address
from qmesh.protocols.stomp.server.publisher import TRANSACTIONS_MAX
from tests.broker.test_users import EVERYTHING, cheap
from tests.protocols.stomp.harness import StompTestCase, frame


class LoginTests(StompTestCase):
    def setUp(self):
        super().setUp()
        self.broker.users.put("ann", password_hash=cheap(b"a:b\\c"))
        self.broker.users.permit("ann", "/", EVERYTHING)

    def test_the_highest_common_version_is_chosen_and_shown(self):
        self.assertEqual(self.connect("1.0,1.1,2.0").connected.headers["version"], "1.1")
        self.assertEqual(self.open().send("CONNECT")[0].headers["version"], "1.0")
        self.assertEqual([each.protocol for each in self.broker.connections], ["STOMP 1.1", "STOMP 1.0"])
        client = self.open()
        self.assert_refused(client, received := client.send("CONNECT", accept_version="2.0"), "none of 1.0")
        self.assertEqual(received[0].headers["version"], "1.0,1.1,1.2")

    def test_refusals(self):
        for headers, cause in [
            ({"login": "ann", "passcode": "no"}, "wrong user name or password"),
            ({"host": "staging"}, "staging"),
            ({"heart_beat": "1000"}, "two numbers"),
        ]:
            client = self.open()
            self.assert_refused(client, client.send("CONNECT", **headers), cause)
        client = self.open(Address("tcp", "192.0.2.1", 5))
        self.assert_refused(client, client.send("CONNECT"), "only from loopback")
        client = self.open()
        self.assert_refused(client, client.send("SEND", destination="q"), "send CONNECT first")
        client = self.connect()
        self.assert_refused(client, client.send("CONNECT"), "only once")
        self.assertEqual((self.host.queues, len(self.broker.connections)), ({}, 0))

    def test_the_dialled_address_stands_for_the_default_virtual_host(self):
        self.restart(virtual_hosts=("staging",))
        for host in "127.0.0.1", "localhost", "staging":
            self.connect(host=host)
        self.assertEqual([each.virtual_host for each in self.broker.connections], ["/", "/", "staging"])

    def test_limits_before_the_login(self):
        silent, talkative = self.open(), self.open()
        self.assert_refused(talkative, talkative.write(b"CONNECT\n\n" + b"x" * LOGIN_BYTES_MAX), "before it has logged")
        self.advance(LOGIN_SECONDS + 1)
        self.assert_refused(silent, silent.read(), "must log in within")

    def test_what_is_sent_behind_a_password_is_stored_even_if_the_client_leaves(self):
        client, body = self.open(), b"early"
        client.channel.received(frame("CONNECT", login="ann", passcode="a:b\\c") + frame("SEND", body, destination="q"))
        self.assertFalse(client.channel.inbox.is_reading)  # or else more would count against the limits
        client.channel.finish()
        self.pump()
        self.assertEqual(self.bodies_in("q"), [body])

    def test_rights_are_checked_and_a_refused_subscription_leaves_no_queue(self):
        self.fill("q", b"secret")
        self.broker.users.permit("ann", "/", Permission("^stomp-.*", "^stomp-.*", "^stomp-.*"))
        for request, cause in [
            (frame("SEND", destination="/queue/q"), "write access"),
            (frame("SEND", destination="/queue/new"), "configure access"),
            (frame("SUBSCRIBE", destination="/queue/q", id=1), "read access"),
            (frame("SUBSCRIBE", destination="/topic/#", id=1), "read access to 'amq.topic'"),
        ]:
            client = self.connect(login="ann", passcode="a:b\\c")
            self.assert_refused(client, client.write(request), cause)
        self.assertEqual(list(self.host.queues), ["q"])

    def test_losing_a_right_ends_the_subscription_and_requeues(self):
        self.fill("q", b"m")
        client = self.connect(login="ann", passcode="a:b\\c")
        client.send("SUBSCRIBE", destination="q", id="s", ack="client")
        self.broker.users.permit("ann", "/", Permission("", "", ""))
        self.assert_refused(client, client.read(), "'s' was cancelled: read access")
        self.assertEqual(self.bodies_in("q"), [b"m"])


class ReceiptTests(StompTestCase):
    def test_receipts_keep_their_order_and_come_before_an_error(self):
        for fault in frame("SEND", destination="/no/where", receipt=3), frame("SEND", content_length="x", receipt=3):
            client = self.connect()
            received = client.write(
                frame("SEND", b"1", destination="q", receipt=1),
                frame("BEGIN", transaction="t", receipt=2),
                fault,
                frame("SEND", b"4", destination="q", receipt=4),
            )
            self.assertEqual(
                [(each.command, each.headers["receipt-id"]) for each in received],
                [("RECEIPT", "1"), ("RECEIPT", "2"), ("ERROR", "3")],
            )
            self.assertEqual(self.bodies_in("q"), [b"1"])

    def test_a_subscriptions_receipt_comes_before_its_messages(self):
        self.fill("q", b"m")
        received = self.connect().write(
            frame("SEND", destination="other"), frame("SUBSCRIBE", destination="q", id=1, receipt=1)
        )
        self.assertEqual([each.command for each in received], ["RECEIPT", "MESSAGE"])

    def test_a_full_queue_is_an_error_and_not_silence(self):
        client, limit = self.connect(), {"x_max_length": 1, "x_overflow": "reject-publish"}
        received = client.write(*(frame("SEND", destination="q", receipt=each, **limit) for each in (1, 2)))
        self.assert_refused(client, received, "a full queue refused")
        self.assertEqual([each.headers["receipt-id"] for each in received], ["1", "2"])


class SubscriptionTests(StompTestCase):
    def test_mistakes_name_their_cause(self):
        self.fill("q", b"m")
        subscribe = frame("SUBSCRIBE", destination="other", id=1)
        for request, cause in [
            (frame("SEND"), "SEND needs the header 'destination'"),
            (frame("SEND", destination="q", priority=256), "from 0 to 255"),
            (frame("SEND", destination="q", expiration="soon"), "'expiration' is 'soon'"),
            (frame("SEND", destination="q", persistent="yes"), "true or false"),
            (frame("SEND", destination="q", type="t" * 256), "255"),
            (frame("SEND", destination="q", transaction="t"), "send BEGIN first"),
            (frame("SUBSCRIBE", destination="q", ack="manual"), "client-individual"),
            (frame("SUBSCRIBE", destination="q", selector="a = 1"), "no selectors"),
            (frame("SUBSCRIBE", destination="q", x_max_length=1), "x-max-length"),
            (frame("SUBSCRIBE", destination="q", id="/temp-queue/a"), "are the broker's"),
            (frame("SUBSCRIBE", destination="/topic/t", durable="true"), "needs the header 'id'"),
            (frame("SUBSCRIBE", destination="/exchange/missing"), "no exchange"),
            (subscribe * 2, "exists already"),
            (frame("ACK", id="7"), "awaits no ACK"),
            (frame("NACK"), "needs the header 'id'"),
            (frame("BEGIN", transaction="t") * 2, "has begun already"),
            (b"".join(frame("BEGIN", transaction=n) for n in range(TRANSACTIONS_MAX + 1)), "open transactions"),
        ]:
            client = self.connect()
            self.assert_refused(client, client.write(request), cause)
        self.assertEqual((self.bodies_in("q"), set(self.host.queues)), ([b"m"], {"q", "other"}))

    def test_an_id_from_an_earlier_connection_settles_nothing(self):
        self.fill("q", b"1", b"2")
        first, second = self.connect(), self.connect()
        [old] = first.send("SUBSCRIBE", destination="q", id=1, ack="client", prefetch_count=1)
        second.send("SUBSCRIBE", destination="q", id=1, ack="client", prefetch_count=1)
        self.assert_refused(second, second.send("ACK", id=old.headers["ack"]), "on the connection that it came by")
        self.assertEqual(self.bodies_in("q"), [b"2"])

    def test_a_cumulative_ack_stays_within_its_subscription(self):
        self.fill("a", b"a")
        self.fill("b", b"b1", b"b2")
        client = self.connect("1.0")
        client.send("SUBSCRIBE", destination="a", ack="client")
        _, last = client.send("SUBSCRIBE", destination="b", ack="client")
        client.write(frame("ACK", message_id=last.headers["message-id"]), frame("UNSUBSCRIBE", destination="a"))
        client.channel.finish()
        self.assertEqual((self.bodies_in("a"), self.bodies_in("b")), ([b"a"], []))

    def test_a_message_can_be_acknowledged_after_unsubscribing(self):
        self.fill("q", b"acked", b"left")
        client = self.connect()
        first, _ = client.send("SUBSCRIBE", destination="q", id=1, ack="client")
        self.assertEqual(client.write(frame("UNSUBSCRIBE", id=1), frame("ACK", id=first.headers["ack"])), [])
        client.send("DISCONNECT")
        self.assertEqual(self.bodies_in("q"), [b"left"])

    def test_a_message_can_be_settled_after_its_queue_has_gone(self):
        client = self.connect()
        client.send("SUBSCRIBE", destination="/topic/t", id=1, ack="client-individual", durable="true")
        first, second = client.write(frame("SEND", destination="/topic/t") * 2)
        client.send("UNSUBSCRIBE", id=1, durable="true")
        received = client.write(
            frame("ACK", id=first.headers["ack"]), frame("NACK", id=second.headers["ack"], receipt=1)
        )
        self.assertEqual(([each.command for each in received], self.host.queues), (["RECEIPT"], {}))

    def test_a_queue_is_used_as_it_is_and_made_again_if_it_has_gone(self):
        self.declare("q", max_length=5)
        client = self.connect()
        client.send("SEND", b"1", destination="q", persistent="false")
        self.host.delete_queue("q", self)
        client.send("SEND", b"2", destination="q")
        self.restart()
        self.assertEqual(self.bodies_in("q"), [b"2"])

    def test_only_durable_subscriptions_outlive_the_connection_and_the_broker(self):
        client = self.connect()
        client.send("SUBSCRIBE", destination="/topic/t", id=1)
        client.send("SUBSCRIBE", destination="/exchange/amq.fanout", id=2)
        client.send("SEND", destination="/topic/none", reply_to="/temp-queue/a")
        client.send("SUBSCRIBE", destination="/topic/t", id=3, durable="true", auto_delete="false")
        self.assertEqual(len(self.host.queues), 4)
        client.channel.finish()
        self.assertEqual(len(self.host.queues), 1)
        self.restart()
        self.connect().send("SEND", b"m", destination="/topic/t")
        received = self.connect().send("SUBSCRIBE", destination="/topic/t", id=3, durable="true", auto_delete="false")
        self.assertEqual([each.body for each in received], [b"m"])

    def test_other_protocols_headers_become_text_and_forge_nothing(self):
        self.declare("q")
        forged = dict.fromkeys(["user-id", "ack", "subscription", "content-length", "destination", ""], "forged")
        moment = datetime(2030, 1, 2, tzinfo=UTC)
        typed = {"yes": True, "none": None, "price": Decimal("1.5"), "raw": b"\xff", "list": [1, {"at": moment}]}
        neutral = NeutralMessage(body=b"", routing_key="q", headers=forged | typed)
        self.host.publish("", "q", self.broker.codecs.encode(neutral))
        [message] = self.connect("1.0").send("SUBSCRIBE", destination="q", id=1)
        as_json = '[1,{"at":"2030-01-02T00:00:00+00:00"}]'
        self.assertNotIn("forged", message.headers.values())
        self.assertEqual(
            {name: message.headers.get(name) for name in typed},
            {
                "yes": "true",
                "none": None,
                "price": "1.5",
                "raw": "\\xff",
                "list": as_json,
            },
        )

    def test_a_delayed_exchange_reads_its_header(self):
        self.host.topology.declare_exchange(
            ExchangeDefinition(name="later", type="x-delayed-message", table={"x-delayed-type": "direct"})
        )
        client = self.connect()
        client.send("SUBSCRIBE", destination="/exchange/later/k", id=1)
        self.assertEqual(client.send("SEND", destination="/exchange/later/k", x_delay=5000, timestamp=17 * 10**11), [])
        self.advance(5.01)
        self.assertEqual([each.headers["timestamp"] for each in client.read()], ["1700000000"])


class TransactionTests(StompTestCase):
    def start_work(self, destination):
        """A client that has, in an open transaction, acknowledged the message in `in` and sent a result."""
        self.fill("in", b"job")
        client = self.connect()
        [job] = client.send("SUBSCRIBE", destination="in", id=1, ack="client")
        client.send("BEGIN", transaction="t")
        client.send("SEND", b"result", destination=destination, transaction="t")
        client.write(frame("ACK", id=job.headers["ack"], transaction="t") * 2)
        return client

    def test_nothing_happens_before_the_commit(self):
        client = self.start_work("out")
        self.assertNotIn("out", self.host.queues)
        self.assertEqual([each.command for each in client.send("COMMIT", transaction="t", receipt=1)], ["RECEIPT"])
        self.crash()
        self.assertEqual((self.bodies_in("in"), self.bodies_in("out")), ([], [b"result"]))

    def test_a_large_commit_ends_before_its_receipt_and_the_next_frame(self):
        self.patch(transaction, "SMALL_COUNT_MAX", 1)
        client = self.start_work("out")
        client.send("SEND", b"more", destination="out", transaction="t")
        replies = client.write(frame("COMMIT", transaction="t", receipt=1) + frame("SEND", b"next", destination="out"))
        self.assertEqual([each.command for each in replies], ["RECEIPT"])
        self.crash()
        self.assertEqual((self.bodies_in("in"), self.bodies_in("out")), ([], [b"result", b"more", b"next"]))

    def test_a_commit_whose_exchange_has_gone_acknowledges_nothing(self):
        self.exchange("x")
        client = self.start_work("/exchange/x")
        self.host.topology.delete_exchange("x", False)
        self.assert_refused(client, client.send("COMMIT", transaction="t"), "no exchange 'x'")
        self.assertEqual(self.bodies_in("in"), [b"job"])

    def test_a_commit_that_a_full_queue_refuses_acknowledges_nothing(self):
        self.declare("out", max_length=0, overflow="reject-publish")
        client = self.start_work("out")
        self.assert_refused(client, client.send("COMMIT", transaction="t"), "a full queue refused")
        self.assertEqual(self.bodies_in("in"), [b"job"])


class HeartbeatTests(StompTestCase):
    def test_each_direction_has_its_own_interval(self):
        listener, speaker = self.connect(heart_beat="0,10"), self.connect(heart_beat="4000,0")
        self.assertEqual([each.connected.headers["heart-beat"] for each in (listener, speaker)], ["1000,0", "0,4000"])
        for _ in range(20):
            self.advance(1)
            self.assertIn(listener.channel.read_outbound_bytes(), (b"\n", b"\n\n", b"\n\n\n"))
            self.assertEqual(speaker.channel.read_outbound_bytes(), b"")
            speaker.channel.write_inbound(b"\n")
        self.advance(7.9)
        self.assertTrue(speaker.channel.is_active)
        self.advance(0.2)
        self.assert_refused(speaker, speaker.read(), "no heartbeat for 8")
        self.assertTrue(listener.channel.is_active)
