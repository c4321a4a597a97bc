"""The `/management` node."""

from qmesh.protocols.amqp10.server.link_pair import REQUEST_BYTES_MAX, UNANSWERED_MAX
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.sections import VALUE, Properties, Sections, encode_section
from qmesh.protocols.amqp10.wire.values import Symbol
from tests.protocols.amqp10.server.harness import Got, ServerTestCase, accepted
from tests.support.logs import capture_log

REQUESTS, RESPONSES = 7, 8


def request(method, path, body=None):
    return Properties("id", to=path, subject=method, reply_to="$me").encode() + encode_section(VALUE, body)


def attach_pair(peer, credit=1000):
    peer.call(p.Attach("pair", REQUESTS, p.SENDER, target=p.Target("/management"), initial_delivery_count=0))
    peer.call(p.Attach("pair", RESPONSES, p.RECEIVER, source=p.Source("/management")))
    peer.flow(credit, handle=RESPONSES)


def send(peer, *requests):
    return peer.transfer(*requests, handle=REQUESTS, settled=True)


def responses(heard):
    found = [Sections(each.message) for each in heard if isinstance(each, Got)]
    return [(int(each.fields(Properties).subject), each.map(VALUE)) for each in found]


class ManagementTests(ServerTestCase):
    def start(self):
        super().start()
        attach_pair(self.peer)

    def ask(self, *parts):
        [response] = responses(send(self.peer, request(*parts)))
        return response

    def test_a_queue_is_declared_described_purged_and_deleted(self):
        body = {"arguments": {Symbol("x-queue-type"): Symbol("quorum")}}
        self.assertEqual([self.ask("PUT", "/queues/a%2Fb", body)[0] for _ in range(2)], [201, 200])
        self.restart()
        self.assertEqual(self.ask("GET", "/queues/a%2Fb")[1]["type"], "quorum")
        self.peer.publish(b"a", b"b")
        self.assertEqual(self.ask("GET", "/queues/q")[1]["message_count"], 2)
        self.assertEqual(self.ask("DELETE", "/queues/q/messages"), (200, {"message_count": 2}))
        self.assertEqual(self.ask("DELETE", "/queues/q"), (200, {"message_count": 0}))
        self.assertEqual(list(self.host.queues), ["a/b"])

    def test_a_purge_and_a_deletion_are_logged(self):
        log = capture_log(self)
        self.ask("DELETE", "/queues/q/messages"), self.ask("DELETE", "/queues/q")
        for line, verb in zip(log, ["purge", "delete"], strict=True):
            self.assertRegex(line, f"User 'guest' at .+ over AMQP 1.0 did .{verb} queue 'q'")

    def test_bindings_that_differ_in_arguments_are_removed_one_by_one(self):
        self.assertEqual(self.ask("PUT", "/exchanges/x", {"type": "headers"})[0], 204)
        for arguments in ({}, {"a": "1"}):
            body = {"source": "x", "destination_queue": "q", "binding_key": "k;= ", "arguments": arguments}
            self.assertEqual(self.ask("POST", "/bindings", body)[0], 204)
        _, (bare, other) = self.ask("GET", "/bindings?src=x&dstq=q&key=k%3B%3D+")
        self.assertEqual(bare["location"], "/bindings/src=x;dstq=q;key=k%3B%3D%20;args=")
        self.ask("DELETE", other["location"])
        self.assertEqual([each.table for each in self.host.topology.exchange("x").bindings], [{}])
        self.assertEqual(self.ask("DELETE", "/exchanges/x")[0], 204)
        self.assertNotIn("x", self.host.topology.exchanges)

    def test_a_bad_request_is_told_its_cause_and_changes_nothing(self):
        for status, cause, *parts in [
            (404, "no queue 'n'", "GET", "/queues/n"),
            (409, "durable", "PUT", "/queues/q", {"durable": False}),
            (409, "x-max-length", "PUT", "/queues/n", {"arguments": {"x-max-length": -1}}),
            (403, "amq.", "PUT", "/queues/amq.n", {}),
            (400, "colour", "PUT", "/queues/n", {"colour": 1}),
            (400, "durable", "PUT", "/queues/n", {"durable": "yes"}),
            (400, "null", "PUT", "/queues/n"),
            (400, "line break", "PUT", "/queues/n%0A", {}),
            (400, "utf-8", "PUT", "/queues/%FF", {}),
            (400, "255 bytes", "PUT", "/queues/" + "n" * 256, {}),
            (400, "there is no PUT", "PUT", "/queues/", {}),
            (400, "nonsense", "PUT", "/exchanges/n", {"type": "nonsense"}),
            (400, "no exchange 'n'", "POST", "/bindings", {"source": "n", "destination_queue": "q"}),
            (400, "one destination", "POST", "/bindings", {"source": "amq.direct"}),
            (400, "'src'", "DELETE", "/bindings/dstq=q"),
            (400, "renew", "PUT", "/auth/tokens", b"token"),
        ]:
            got, text = self.ask(*parts)
            self.assertEqual((got, cause in text), (status, True), text)
        self.assertEqual(list(self.host.queues), ["q"])

    def test_responses_wait_for_credit_and_hold_requests_back(self):
        peer = self.connect()
        attach_pair(peer, credit=0)
        self.assertEqual(send(peer, *[request("GET", "/queues/q")] * UNANSWERED_MAX), [])
        heard = peer.flow(100, handle=RESPONSES, drain=True)
        self.assertEqual((len(responses(heard)), heard[-1].drain), (UNANSWERED_MAX, True))
        self.assertEqual([each.link_credit for each in heard if getattr(each, "handle", 0) == REQUESTS][-1], 8)

    def test_a_response_waits_for_the_disk(self):
        self.syncs.hold()
        self.assertEqual(send(self.peer, request("PUT", "/queues/n", {}), request("GET", "/queues/missing")), [])
        self.syncs.release()
        self.assertEqual([status for status, _ in responses(self.peer.heard())], [201, 404])

    def test_a_queue_can_be_deleted_while_the_disk_is_nearly_full(self):
        self.broker.alarm.update("the disk is nearly full", False)
        self.assertEqual(responses(send(self.connect_pair(), request("DELETE", "/queues/q")))[0][0], 200)

    def test_a_null_body_may_come_first(self):
        backwards = encode_section(VALUE, None) + Properties(to="/queues/q", subject="GET").encode()
        self.assertEqual(responses(send(self.peer, backwards))[0][0], 200)

    def test_a_request_that_is_not_presettled_is_accepted(self):
        self.assertIn(accepted(0), self.peer.transfer(request("GET", "/queues/q"), handle=REQUESTS))

    def test_a_request_that_cannot_be_answered_ends_its_link(self):
        for bad, condition in [(b"junk", "decode-error"), (bytes(REQUEST_BYTES_MAX + 1), "message-size-exceeded")]:
            attach_pair(peer := self.connect())
            self.assert_error(send(peer, bad), p.Detach, condition)
        self.peer.call(p.Detach(RESPONSES, True))
        self.assert_error(send(self.peer, request("DELETE", "/queues/q")), p.Detach, "precondition-failed", "same name")
        self.assertIn("q", self.host.queues)

    def test_a_dynamic_node_has_the_address_that_rabbitmq_clients_send_to(self):
        [attach] = self.peer.receiver(p.Source(dynamic=True, capabilities=("rabbitmq:volatile-queue",)))
        self.assertEqual(responses(send(self.connect_pair(), request("GET", attach.source.address)))[0][0], 200)

    def connect_pair(self):
        attach_pair(peer := self.connect())
        return peer
