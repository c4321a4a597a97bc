"""A topic as the exchange `qmesh.topic.t`, between RocketMQ's clients and queues."""

from qmesh.broker import NeutralMessage
from qmesh.broker.routing import publisher
from qmesh.broker.routing.publisher import PublishAddress
from qmesh.broker.session.session import Session
from qmesh.broker.topics.errors import TopicClosedError
from qmesh.protocols.amqp010.server.errors import code_of
from qmesh.protocols.amqp010.wire.errors import ErrorCode
from qmesh.protocols.amqp09.server.codec import AmqpCodec
from qmesh.protocols.rocketmq.server.codec import RocketMQCodec
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.ids import decode_offset_id
from qmesh.protocols.rocketmq.wire.records import BatchEntry, encode_batch
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of
from tests.support.formats import Format

EXCHANGE = "qmesh.topic.t"


class BoundQueueTestCase(FrontTestCase):
    def load_codec(self, format):
        return RocketMQCodec() if format == Format.ROCKETMQ else AmqpCodec()

    def start(self, **settings):
        super().start(**settings)
        self.host = self.broker.virtual_host("/")

    def bind(self, name="q", key="#", **arguments):
        self.client.update_topic()
        self.host.topology.bind(EXCHANGE, self.declare(name, **arguments), key, {})

    def drain(self, name="q"):
        bodies = []
        while delivery := self.get(name):
            bodies.append(self.broker.codecs.decode(delivery.message).body)
            delivery.queue.settle([delivery])
        return bodies


class FullQueueTests(BoundQueueTestCase):
    def setUp(self):
        super().setUp()
        self.bind(key="paid", max_length=2, overflow="reject-publish")

    def send(self, body, **properties):
        return self.client.send(body, {"TAGS": "paid"} | properties)

    def send_batch(self, *bodies):
        entries = [BatchEntry(body, "TAGS\1paid\2", 0) for body in bodies]
        return self.client.send(encode_batch(entries), code=Request.SEND_BATCH_MESSAGE)

    def test_a_send_is_refused_and_stored_nowhere_until_the_queue_has_room(self):
        self.bind("roomy")
        self.assertEqual([self.send(body).code for body in (b"a", b"b")], [0, 0])
        self.assert_refused(self.send(b"c"), 14, "queue 'q'")
        self.assertEqual((self.send(b"d", TAGS="other").code, self.drain()), (0, [b"a", b"b"]))
        self.assertEqual((self.send(b"e").code, self.drain()), (0, [b"e"]))
        self.assertEqual((bodies_of(self.client.records()), self.drain("roomy")), ([b"a", b"b", b"d", b"e"],) * 2)

    def test_a_batch_is_refused_whole(self):
        self.assert_refused(self.send_batch(b"a", b"b", b"c"), 14, "full")
        self.assertEqual(self.send_batch(b"d", b"e").code, 0)
        self.assertEqual((bodies_of(self.client.records()), self.drain()), ([b"d", b"e"],) * 2)

    def test_a_batch_may_not_make_too_many_copies(self):
        self.patch(publisher, "BATCH_COPIES_MAX", 3)
        self.bind("roomy")
        self.assert_refused(self.send_batch(b"a", b"b"), 13, "split it")

    def test_nor_have_too_many_messages(self):
        self.assert_refused(self.send_batch(*[b"a"] * 5001), 13, "may have 5000 messages")

    def test_what_was_accepted_earlier_joins_the_full_queue(self):
        self.send(b"delayed", TIMER_DELAY_SEC="1")
        half = self.send(b"half", TRAN_MSG="true").fields
        self.send_batch(b"a", b"b")
        verdict = {"commitLogOffset": decode_offset_id(half["msgId"])[1], "tranStateTableOffset": half["queueOffset"]}
        self.client.ask(Request.END_TRANSACTION, producerGroup="makers", commitOrRollback=8, **verdict)
        self.advance(2)
        self.assertEqual(self.drain(), [b"a", b"b", b"half", b"delayed"])


class TopicSettingsTests(BoundQueueTestCase):
    def setUp(self):
        super().setUp()
        self.bind()
        self.session = Session(self.broker, self.broker.users.guest)

    def configure(self, write_count, perm=6):
        self.client.ask(
            Request.UPDATE_AND_CREATE_TOPIC, topic="t", readQueueNums=4, writeQueueNums=write_count, perm=perm
        )

    def amqp_message(self):
        return AmqpCodec().encode(NeutralMessage(body=b"m"))

    def test_a_publish_goes_only_to_writable_queues(self):
        self.configure(write_count=2)
        for number in range(40):
            self.session.publish(EXCHANGE, str(number), self.amqp_message())
        self.pump()
        self.assertEqual([each.end > 0 for each in self.broker.topics.get("t").partitions], [True, True, False, False])

    def test_a_closed_topic_refuses_every_way_in(self):
        self.client.update_topic("upstream")
        self.host.topology.bind("qmesh.topic.upstream", self.host.topology.exchange(EXCHANGE), "#", {})
        for write_count, perm in (4, 4), (0, 6):
            self.configure(write_count, perm)
            self.assert_refused(self.client.send(), 16, "may not be written")
            self.assert_refused(self.client.send(topic="upstream"), 16, "may not be written")
            self.assertRaises(TopicClosedError, self.session.topics.send, "t", b"m")
            self.assertRaises(TopicClosedError, self.session.publish, EXCHANGE, "k", self.amqp_message())
            refusals = []
            publishes = [(PublishAddress(EXCHANGE, "k"), self.amqp_message())]
            self.session.publish_many(publishes, lambda *details, to=refusals: to.append(type(details[-1])))
            self.assertEqual(refusals, [TopicClosedError])
            transaction = self.session.transaction()
            transaction.publish("", "q", self.amqp_message())
            transaction.publish(EXCHANGE, "k", self.amqp_message())
            self.assertRaises(TopicClosedError, transaction.commit)
        self.assertEqual(([each.message_count for each in self.broker.topics], self.drain()), ([0, 0], []))

    def test_amqp_0_10_reports_a_closed_topic_as_a_failed_precondition(self):
        self.assertEqual(code_of(TopicClosedError()), ErrorCode.PRECONDITION_FAILED)


class DeadLetterTests(BoundQueueTestCase):
    def test_a_body_that_will_not_decompress_is_dead_lettered_as_it_is(self):
        self.declare("dead")
        self.bind(message_ttl=1000, dead_letter_exchange="", dead_letter_routing_key="dead")
        self.client.send(b"not zlib", {"TAGS": "paid", "shop": "north"}, f=1)
        self.advance(2)
        letter = self.broker.codecs.decode(self.get("dead").message)
        self.assertEqual((letter.body, letter.content_encoding), (b"not zlib", "deflate"))
        self.assertEqual((letter.headers["shop"], letter.headers["x-death"][0]["routing-keys"]), ("north", ["paid"]))
        self.assertEqual(self.host.queues["q"].message_count(), 0)
