"""What the AMQP client does on every broker, in every version."""

import asyncio
import queue
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import attrs

from qmesh import AmqpMessage, amqp_connect
from qmesh.client import BrokerError, ClientStateError, ConfigurationError, InvalidMessageError, UnroutableError
from tests.support.processes import PATIENCE, wait_until


class AmqpCase:
    """Mix into a TestCase that has a `url`, the `version` to expect there, and perhaps keywords in `client`."""

    client = {"timeout": PATIENCE, "connect_timeout": PATIENCE}  # noqa: RUF012

    def connect(self, url=None, **settings):
        """What its listener hears is in the queue `errors`."""
        errors = queue.SimpleQueue()
        connection = amqp_connect(url or self.url, **{"on_error": errors.put, **self.client, **settings})
        connection.errors = errors
        self.addCleanup(connection.shutdown)
        return connection.start()

    def name(self):
        return f"test-{uuid.uuid4().hex}"

    def with_queue(self, *bodies, **settings):
        connection = self.connect()
        name = connection.declare_queue(self.name(), **settings)
        for future in [connection.publish_async("", name, body) for body in bodies]:
            future.result()
        return connection, name

    def take(self, consumer, count):
        deliveries = [consumer.receive(PATIENCE) for _ in range(count)]
        self.assertNotIn(None, deliveries)
        return deliveries

    def drain(self, connection, name):
        bodies = []
        while (delivery := connection.get(name)) is not None:
            delivery.ack()
            bodies.append(delivery.body)
        return bodies

    def wait_for_count(self, connection, name, count):
        wait_until(lambda: connection.message_count(name) == count, f"{count} messages in {name}")

    def assert_refused(self, code, request, *args, **kwargs):
        error = self.assertRaises(BrokerError, request, *args, **kwargs)
        self.assertEqual(error.code, code, str(error))


class AmqpContract(AmqpCase):
    def test_speaks_the_brokers_version(self):
        self.assertEqual(self.connect().version, self.version)

    def test_a_message_keeps_its_properties(self):
        connection, name = self.with_queue()
        message = AmqpMessage(
            "naïve",
            headers={"text": "é", "number": -(2**40), "flag": True, "real": 1.5, "nested": {"raw": b"\xff"}},
            priority=3,
            content_type="text/plain",
            content_encoding="identity",
            message_id="m-1",
            correlation_id="c-1",
            reply_to="answers",
            timestamp=datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC),
            type="greeting",
            user_id="guest",
            app_id="tests",
        )
        connection.publish("", name, message)
        delivery = connection.get(name)
        self.assertEqual(attrs.asdict(delivery.message), attrs.asdict(message))
        self.assertEqual((delivery.exchange, delivery.routing_key, delivery.redelivered), ("", name, False))

    def test_a_plain_body_is_persistent_and_has_an_id(self):
        connection, name = self.with_queue(b"one", b"one")
        first, second = connection.get(name).message, connection.get(name).message
        self.assertTrue(first.persistent)
        self.assertNotEqual(uuid.UUID(first.message_id), uuid.UUID(second.message_id))

    def test_bodies_of_no_frame_and_of_many(self):
        bodies = [b"", bytes(range(256)) * 2000]
        connection, name = self.with_queue(*bodies)
        self.assertEqual(self.drain(connection, name), bodies)

    def test_messages_arrive_in_order_past_both_bounds(self):
        connection, name = self.connect(pending_max=20), self.name()
        connection.declare_queue(name)
        bodies = [b"%d" % number for number in range(150)]
        confirms = [connection.publish_async("", name, body) for body in bodies]
        connection.flush()
        self.assertEqual([confirm.result(0) for confirm in confirms], [None] * 150)
        consumer = connection.consume(name, prefetch=7)
        for body in bodies:
            (delivery,) = self.take(consumer, 1)
            self.assertEqual((delivery.body, delivery.ack()), (body, True))

    def test_prefetch_bounds_what_is_unsettled(self):
        connection, name = self.with_queue(*"abcde")
        consumer = connection.consume(name, prefetch=2)
        first, _ = self.take(consumer, 2)
        self.assertIsNone(consumer.receive(0.02))
        self.assertEqual(connection.get(name).body, b"c")
        first.ack()
        self.assertEqual(self.take(consumer, 1)[0].body, b"d")
        self.assertEqual(connection.get(name).body, b"e")

    def test_each_kind_of_exchange_routes(self):
        connection, name = self.with_queue()
        for kind, key, arguments in [
            ("direct", "a.b", None),
            ("topic", "a.*", None),
            ("fanout", "", None),
            ("headers", "", {"x-match": "all", "colour": "red"}),
        ]:
            connection.declare_exchange(exchange := self.name(), kind)
            connection.bind(name, exchange, key, arguments=arguments)
            connection.publish(exchange, "a.b", AmqpMessage("hit", headers={"colour": "red"}))
            connection.publish(exchange, "b.b", "miss", mandatory=False)
            self.assertEqual(self.drain(connection, name), [b"hit", b"miss"] if kind == "fanout" else [b"hit"], kind)

    def test_unbind(self):
        connection, name = self.with_queue()
        connection.bind(name, "amq.direct", name)
        if self.version == "0-8":
            self.assertRaises(ConfigurationError, connection.unbind, name, "amq.direct", name)
        else:
            connection.unbind(name, "amq.direct", name)
            self.assertRaises(UnroutableError, connection.publish, "amq.direct", name, "lost")

    def test_only_the_unroutable_messages_of_a_batch_fail(self):
        connection, name = self.with_queue("first")
        keys = [name, "nowhere", name, "nowhere", "nowhere", name]
        confirms = [connection.publish_async("", key, "same") for key in keys]
        expected = [type(None) if key == name else UnroutableError for key in keys]
        self.assertEqual([type(confirm.exception()) for confirm in confirms], expected)
        self.assertIn("'nowhere'", str(confirms[1].exception()))
        self.assertEqual(connection.message_count(name), 4)

    def test_a_missing_exchange_fails_only_its_own_message(self):
        connection, name = self.with_queue("a")
        before = connection.publish_async("", name, "b")
        bad = connection.publish_async(self.name(), "key", "c")
        after = connection.publish_async("", name, "d")
        self.assertIsInstance(bad.exception(), BrokerError)
        self.assertEqual((before.result(), after.result()), (None, None))
        self.assertEqual(self.drain(connection, name), [b"a", b"b", b"d"])

    def test_a_header_that_cannot_be_sent_fails_only_its_own_message(self):
        connection, name = self.with_queue("a")
        messages = [AmqpMessage("x", headers={"set": {1}}), AmqpMessage("x", headers={"big": bytes(2**19)}), "b"]
        odd, big, good = (connection.publish_async("", name, message) for message in messages)
        self.assertRaises(InvalidMessageError, odd.result)
        self.assertRaises(InvalidMessageError, big.result)
        good.result()
        self.assertEqual(self.drain(connection, name), [b"a", b"b"])

    def test_ack_requeue_and_reject(self):
        connection, name = self.with_queue("done", "again", "dropped")
        done, again, dropped = self.take(consumer := connection.consume(name), 3)
        done.ack(), dropped.reject(), again.requeue()
        self.assertRaises(ClientStateError, done.requeue)
        (second_time,) = self.take(consumer, 1)
        self.assertEqual((second_time.body, second_time.redelivered), (b"again", True))
        connection.shutdown()
        self.assertFalse(second_time.ack())
        other = self.connect()
        self.wait_for_count(other, name, 1)
        self.assertEqual(self.drain(other, name), [b"again"])

    def test_cancelling_gives_back_what_was_fetched_ahead(self):
        connection, name = self.with_queue(*"abc")
        with connection.consume(name) as consumer:
            (taken,) = self.take(consumer, 1)
        self.assertEqual(list(consumer), [])
        self.assertTrue(taken.ack())
        self.wait_for_count(connection, name, 2)
        self.assertEqual(sorted(self.drain(connection, name)), [b"b", b"c"])

    def test_a_refusal_disturbs_nothing_else(self):
        connection, name = self.with_queue(*"abc")
        fetched, consumer = connection.get(name), connection.consume(name, prefetch=1)
        (consumed,) = self.take(consumer, 1)
        for request in (connection.get, connection.consume, connection.purge, connection.message_count):
            self.assert_refused(404, request, "missing")
        self.assertEqual((fetched.ack(), consumed.ack()), (True, True))
        self.assertEqual(self.take(consumer, 1)[0].body, b"c")
        self.assertTrue(connection.errors.empty())

    def test_a_refused_declaration_leaves_the_connection_usable(self):
        connection, name = self.with_queue()
        connection.declare_exchange(exchange := self.name(), "topic")
        self.assertRaises(BrokerError, connection.declare_exchange, exchange, "fanout")
        self.assertRaises(ConfigurationError, connection.declare_queue, self.name(), arguments={"set": {1}})
        connection.publish("", name, "still")
        self.assertEqual(self.drain(connection, name), [b"still"])

    def test_an_unnamed_queue_is_private_and_ends_with_its_connection(self):
        owner, other = self.connect(), self.connect()
        name = owner.declare_queue()
        owner.bind(name, "amq.topic", name)
        other.publish("amq.topic", name, "for you")
        self.assertRaises(BrokerError, owner.bind, name, self.name())
        self.assertRaises(BrokerError, other.consume, name)
        self.assertEqual(self.take(owner.consume(name), 1)[0].body, b"for you")
        owner.shutdown()
        wait_until(lambda: other.publish_async("amq.topic", name, "").exception(), "the queue to go")

    def test_purge_and_delete(self):
        connection, name = self.with_queue(*"ab")
        connection.purge(name)
        self.assertEqual(connection.message_count(name), 0)
        consumer = connection.consume(name)
        connection.declare_exchange(exchange := self.name())
        for _ in range(2):
            connection.delete_queue(name)
            connection.delete_exchange(exchange)
        self.assertIsNone(consumer.receive())
        self.assert_refused(404, connection.message_count, name)

    def test_shutdown_sends_what_was_published_and_wakes_consumers(self):
        connection, name = self.with_queue()
        consumer = connection.consume(connection.declare_queue())
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(list, consumer)
            for number in range(30):
                connection.publish_async("", name, str(number))
            connection.shutdown()
            self.assertEqual(waiting.result(PATIENCE), [])
        self.assertRaises(ClientStateError, connection.publish, "", name, "late")
        self.assertEqual(self.connect().message_count(name), 30)

    def test_a_wrong_password_is_refused_and_not_shown(self):
        url = self.url.replace("guest:guest@", "").replace("://", "://guest:s3cret@")
        error = self.assertRaises(BrokerError, self.connect, url)
        self.assertNotIn("s3cret", repr(error))

    def test_with_asyncio(self):
        async def main():
            async with amqp_connect(self.url, **self.client) as connection:
                name = await connection.declare_queue_async()
                async with await connection.consume_async(name) as consumer:
                    with self.assertRaises(TimeoutError):
                        await asyncio.wait_for(consumer.receive_async(), 0.01)
                    await connection.publish_async("", name, "hello")
                    return (await anext(aiter(consumer))).body

        with ThreadPoolExecutor(1) as pool:
            self.assertEqual(pool.submit(asyncio.run, main()).result(PATIENCE), b"hello")

    async def test_with_twisted(self):
        async with amqp_connect(self.url, **self.client) as connection:
            name = await connection.declare_queue_async()
            await connection.publish_async("", name, "hello").as_deferred()
            consumer = await connection.consume_async(name)
            self.assertEqual((await consumer.receive_async(PATIENCE)).body, b"hello")
