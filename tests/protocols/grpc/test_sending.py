import gzip
import hashlib
import zlib

from qmesh.protocols.grpc.wire.codes import ClientType, Code, Encoding, MessageType, Permission, TransactionResolution
from qmesh.protocols.grpc.wire.schema import from_ms
from qmesh.protocols.rocketmq.wire.codes import SysFlag
from tests.protocols.grpc.harness import GrpcTestCase, bodies, message


class RouteTests(GrpcTestCase):
    def test_a_route_makes_its_topic_and_leads_back_to_the_callers_endpoints(self):
        [queue] = self.sdk.route().message_queues
        self.assertEqual((queue.broker.endpoints, queue.permission), (b"\x08\x01", Permission.READ_WRITE))
        self.assertEqual(list(queue.accept_message_types), list(MessageType))
        self.crash()
        self.assertIn("t", self.broker.topics.names())

    def test_a_bad_name_is_refused(self):
        self.assert_status(self.sdk.route("a/b"), Code.ILLEGAL_TOPIC, "a/b")

    def test_a_producer_is_told_the_largest_body(self):
        self.restart(message_bytes_max=5000)
        self.assertEqual(self.sdk.produce().responses[0].settings.publishing.max_body_size, 5000)


class SendingTests(GrpcTestCase):
    def test_a_message_arrives_whole_after_a_crash(self):
        system = {"tag": "a", "keys": ["k1", "k2"], "born_host": "shop", "trace_context": "00-1", "message_id": "M"}
        self.assert_status(self.sdk.send(b"\xff", properties={"é": "ü"}, born_timestamp=from_ms(1234), **system))
        self.crash()
        [got] = self.sdk.receive()
        said = got.system_properties
        self.assertEqual({name: getattr(said, name) for name in system}, system)
        self.assertEqual([(each.key, each.value) for each in got.user_properties], [("é", "ü")])
        self.assertEqual((got.body, said.born_timestamp.nanos, said.delivery_attempt), (b"\xff", 234_000_000, 1))
        self.assertEqual(said.body_digest.checksum, hashlib.md5(b"\xff").hexdigest().upper())

    def test_the_largest_body_passes_both_ways(self):
        self.assert_status(self.sdk.send(body := bytes(range(256)) * 2**14))
        self.assertEqual(bodies(self.sdk.receive()), [body])

    def test_compressed_bodies_arrive_plain(self):
        self.sdk.send(gzip.compress(b"gzip"), body_encoding=Encoding.GZIP)
        self.client.send(zlib.compress(b"zlib"), f=SysFlag.COMPRESSED)
        self.assertCountEqual(bodies(self.sdk.receive()), [b"gzip", b"zlib"])

    def test_refusals_have_their_code_and_cause(self):
        for fields, code, cause in [
            ({"body": b""}, Code.MESSAGE_BODY_EMPTY, "empty"),
            ({"body": bytes(2**22 + 1)}, Code.MESSAGE_BODY_TOO_LARGE, "4194304"),
            ({"body": gzip.compress(bytes(2**23)), "body_encoding": 2}, Code.MESSAGE_BODY_TOO_LARGE, "4194304"),
            ({"body": gzip.compress(b"x")[:-1], "body_encoding": 2}, Code.MESSAGE_CORRUPTED, "cut short"),
            ({"topic": "%DLQ%g"}, Code.ILLEGAL_TOPIC, "only the broker"),
            ({"tag": "a|b"}, Code.ILLEGAL_MESSAGE_TAG, "a|b"),
            ({"keys": ["a b"]}, Code.ILLEGAL_MESSAGE_KEY, "space"),
            ({"message_id": ""}, Code.ILLEGAL_MESSAGE_ID, "id"),
            ({"properties": {"DELAY": "3"}}, Code.ILLEGAL_MESSAGE_PROPERTY_KEY, "DELAY"),
            ({"properties": {"a": "\x02TAGS\x01b"}}, Code.BAD_REQUEST, "U+0001"),
            ({"properties": {"a": "x" * 40_000}}, Code.MESSAGE_PROPERTIES_TOO_LARGE, "into the body"),
            ({"message_type": MessageType.FIFO}, Code.MESSAGE_PROPERTY_CONFLICT_WITH_TYPE, "message group"),
            ({"message_type": 6}, Code.UNSUPPORTED, "no others"),
            ({"delivery_timestamp": {"seconds": 2**60}}, Code.ILLEGAL_DELIVERY_TIME, ""),
        ]:
            self.assert_status(self.sdk.send(**fields), code, cause)
        self.assertEqual(self.sdk.receive(), [])

    def test_a_batch_is_stored_whole_or_not_at_all(self):
        self.assert_status(self.sdk.ask("SendMessage", messages=[message(), message(b"")]), Code.MESSAGE_BODY_EMPTY)
        response = self.sdk.ask("SendMessage", messages=[message(b"a"), message(b"b")])
        self.assertEqual([entry.offset for entry in response.entries], [0, 1])
        self.assertEqual(bodies(self.sdk.receive()), [b"a", b"b"])

    def test_a_delayed_message_comes_when_due_unless_it_is_recalled(self):
        due = from_ms(int(1000 * self.now()) + 30_000)
        self.sdk.send(b"kept", delivery_timestamp=due)
        [entry] = self.sdk.send(b"recalled", delivery_timestamp=due).entries
        recall = {"topic": {"name": "t"}, "recall_handle": entry.recall_handle}
        self.assertEqual(self.sdk.ask("RecallMessage", **recall).message_id, entry.message_id)
        self.assert_status(self.sdk.ask("RecallMessage", **recall), Code.NOT_FOUND, "fallen due")
        self.advance(29)
        self.assertEqual(self.sdk.receive(), [])
        self.advance(2)
        self.assertEqual(bodies(self.sdk.receive()), [b"kept"])


class TransactionTests(GrpcTestCase):
    def prepare(self, body):
        return self.sdk.send(body, message_type=MessageType.TRANSACTION).entries[0].transaction_id

    def end(self, transaction_id, resolution=TransactionResolution.COMMIT):
        return self.sdk.ask("EndTransaction", topic={"name": "t"}, transaction_id=transaction_id, resolution=resolution)

    def test_only_a_commit_delivers_and_only_once(self):
        committed, rolled_back = self.prepare(b"yes"), self.prepare(b"no")
        self.assertEqual(self.sdk.receive(), [])
        self.assert_status(self.end(committed))
        self.assert_status(self.end(rolled_back, TransactionResolution.ROLLBACK))
        for transaction_id in (committed, rolled_back, "forged"):
            self.assert_status(self.end(transaction_id), Code.INVALID_TRANSACTION_ID)
        self.assertEqual(bodies(self.sdk.receive()), [b"yes"])

    def test_another_producer_of_the_topic_is_asked_once_the_sender_has_gone(self):
        self.prepare(b"orphan")
        self.sdk.channel.finish()
        self.sdk = self.dial()
        telemetry = self.sdk.produce()
        self.live(70)
        check = telemetry.responses[1].recover_orphaned_transaction_command
        self.assertEqual(check.message.body, b"orphan")
        self.assert_status(self.end(check.transaction_id))
        self.assertEqual(bodies(self.sdk.receive()), [b"orphan"])

    def test_a_producer_that_reconnects_is_asked_before_it_repeats_its_settings(self):
        self.prepare(b"orphan")
        self.sdk.channel.finish()
        self.sdk, consumer = self.dial(), self.dial()
        unasked = consumer.open("Telemetry", b"", end=False)
        for _ in range(10):  # Python's SDK takes up to five minutes to open its stream, and ten to write to it.
            for sdk, kind in (consumer, ClientType.SIMPLE_CONSUMER), (self.sdk, ClientType.PRODUCER):
                sdk.ask("Heartbeat", client_type=kind)
                sdk.route()
            self.live(30, consumer)
        telemetry = self.sdk.open("Telemetry", b"", end=False)
        self.live(70, consumer)
        self.assertEqual(telemetry.responses[0].recover_orphaned_transaction_command.message.body, b"orphan")
        self.assertEqual(unasked.responses, [])
