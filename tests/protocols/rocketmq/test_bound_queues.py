"""A topic as the exchange `qmesh.topic.t`, between RocketMQ's clients and queues."""

from qmesh.protocols.amqp09.server.codec import AmqpCodec
from qmesh.protocols.rocketmq.server.codec import RocketMQCodec
from tests.protocols.rocketmq.harness import FrontTestCase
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
