from qmesh.protocols.grpc.server.connection import REFUSED_LOGINS_MAX
from qmesh.protocols.grpc.wire.codes import Code
from qmesh.protocols.rocketmq.wire.signing import AccessKey
from tests.protocols.grpc.harness import GrpcTestCase, encode
from tests.protocols.rocketmq.harness import ANN, ROOT, SecuredTestCase


class UnsignedTests(GrpcTestCase):
    def test_they_pass_only_on_loopback(self):
        self.assert_status(self.dial("192.0.2.1").send(), Code.UNAUTHORIZED)
        self.assert_status(self.dial(key=AccessKey("", "")).send())  # Python's SDK signs with no credentials.

    def test_they_do_not_pass_a_proxy_on_loopback(self):
        call = self.sdk.open("Heartbeat", encode("Heartbeat"), extra_headers=[(b"x-forwarded-for", b"192.0.2.1")])
        self.assert_status(call.responses[0], Code.UNAUTHORIZED, "proxy")

    def test_they_end_with_the_first_administrator(self):
        self.assert_status(self.sdk.send())
        self.broker.users.put(ROOT.name, secret_key=ROOT.secret, tags=["administrator"])
        self.pump()
        self.assertFalse(self.sdk.channel.is_active)
        self.assert_status(self.dial().send(), Code.UNAUTHORIZED)


class SignedTests(GrpcTestCase, SecuredTestCase):
    def setUp(self):
        super().setUp()
        self.sdk = self.dial("192.0.2.1", ANN)
        self.assert_status(self.sdk.send())

    def test_every_call_needs_its_own_signature(self):
        for self.sdk.key in (None, AccessKey(ANN.name, "wrong"), AccessKey("nobody", ANN.secret)):
            self.assert_status(self.sdk.send(), Code.UNAUTHORIZED)
        self.assertIn("An unsigned gRPC call", self.logged())

    def test_guessing_ends_the_connection(self):
        guesser = self.dial(key=AccessKey(ANN.name, "wrong"))
        for _ in range(REFUSED_LOGINS_MAX):
            guesser.start("Heartbeat")
        self.assertIn("logins have failed", guesser.goodbye)

    def test_each_call_needs_its_right(self):
        [got] = self.sdk.receive()
        self.permit()
        topic = {"topic": {"name": "t"}}
        for response in [
            self.sdk.route(),
            self.sdk.send(),
            self.sdk.ask("RecallMessage", recall_handle="1-id", **topic),
            self.sdk.ask("QueryAssignment", group={"name": "g"}, **topic),
            self.sdk.subscribe().responses[0],
            self.sdk.poll().responses[0],
            self.sdk.ack(got),
            self.sdk.hide(got, 1),
            self.sdk.settle("ForwardMessageToDeadLetterQueue", got),
        ]:
            self.assert_status(response, Code.FORBIDDEN, "'ann'")

    def test_a_reader_makes_no_topic(self):
        self.permit(read=".*")
        self.assert_status(self.sdk.route("new"), Code.TOPIC_NOT_FOUND)

    def test_a_waiting_poll_ends_with_its_right(self):
        poll = self.sdk.poll(wait=20, expression="none")
        self.permit()
        self.assert_status(poll.responses[0], Code.FORBIDDEN)

    def test_a_user_at_its_quota_is_refused_by_name(self):
        self.broker.set_user_limits(ANN.name, {"max-connections": 1, "max-stored-bytes": 1})
        self.sdk.send()
        self.assert_status(self.sdk.send(), Code.TOO_MANY_REQUESTS, "stored bytes limit of user 'ann'")
        self.assert_status(self.dial(key=ANN).route(), Code.FORBIDDEN, "connection limit of user 'ann'")

    def test_a_client_counts_toward_the_connections_of_the_topics_virtual_host(self):
        self.sdk.route()
        self.broker.virtual_host("/").set_limits({"max-connections": 1})
        self.assert_status(self.dial(key=ANN).route(), Code.FORBIDDEN, "connection limit in vhost '/'")

    def test_a_new_secret_key_ends_the_connection(self):
        self.users.put(ANN.name, secret_key="another secret")
        self.sdk.exchange()
        self.assertIn("secret key", self.sdk.goodbye)

    def test_a_connection_that_never_logs_in_is_closed(self):
        silent = self.open_channel()
        self.advance(31)
        self.assertFalse(silent.is_active)
