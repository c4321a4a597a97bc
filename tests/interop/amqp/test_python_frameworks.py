"""Dramatiq (on pika) and FastStream (on aio-pika)."""

import asyncio
import queue
import time

import dramatiq
import pika
import pytest
from aiormq.exceptions import PublishError
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from faststream.exceptions import NackMessage, RejectMessage
from faststream.rabbit import Channel, ExchangeType, RabbitBroker, RabbitExchange, RabbitQueue

from tests.support.processes import PATIENCE, wait_until


class TestDramatiq:
    @pytest.fixture
    def actors(self, broker):
        actors = RabbitmqBroker(url=broker.amqp_url, confirm_delivery=True, max_priority=10)
        yield actors
        actors.close()

    @pytest.fixture
    def worker(self, actors):
        worker = dramatiq.Worker(actors, worker_threads=1, worker_timeout=100)
        yield worker
        worker.stop()

    def test_messages_run_by_priority(self, actors, worker):
        ran = queue.SimpleQueue()
        record = dramatiq.actor(lambda word: ran.put(word), actor_name="record", queue_name="ranked", broker=actors)
        for priority in (1, 9, 5):
            record.send_with_options(args=[priority], broker_priority=priority)
        worker.queue_prefetch = 1
        worker.start()
        assert [ran.get(timeout=PATIENCE) for _ in range(3)] == [9, 5, 1]

    def test_a_delay_is_kept(self, actors, worker):
        ran = queue.SimpleQueue()
        clock = dramatiq.actor(lambda: ran.put(time.time()), actor_name="clock", queue_name="delayed", broker=actors)
        worker.start()
        sent = time.time()
        clock.send_with_options(delay=1000)
        assert ran.get(timeout=PATIENCE) >= sent + 0.99

    def test_a_failing_message_is_retried_and_then_dead_lettered(self, broker, actors, worker):
        attempts = []

        @dramatiq.actor(queue_name="failing", broker=actors, max_retries=2, min_backoff=10, max_backoff=50)
        def fail():
            attempts.append(None)
            raise RuntimeError("this actor always fails")

        worker.start()
        sent = fail.send()
        wait_until(lambda: actors.get_queue_message_counts("failing")[2] == 1, "a dead letter")
        with pika.BlockingConnection(pika.URLParameters(broker.amqp_url)) as connection:
            _, properties, body = connection.channel().basic_get("failing.XQ", auto_ack=True)
        assert dramatiq.Message.decode(body).message_id == sent.message_id
        assert properties.headers["x-first-death-reason"] == "rejected"
        assert len(attempts) == 3


def on_faststream(scenario):
    """Make a test of `scenario(app)`, which declares its handlers, starts the app and uses it."""

    def test(self, broker):
        async def run():
            app = RabbitBroker(broker.amqp_url, logger=None, default_channel=Channel(on_return_raises=True))
            try:
                await asyncio.wait_for(scenario(self, app), PATIENCE)
            finally:
                await app.stop()

        asyncio.run(run())

    return test


class TestFastStream:
    @on_faststream
    async def test_requests_are_answered_by_direct_reply_to(self, app):
        @app.subscriber("square")
        async def square(number: int) -> int:
            return number**2

        await app.start()
        replies = [await app.request(number, "square", timeout=PATIENCE) for number in range(10)]
        assert [await reply.decode() for reply in replies] == [number**2 for number in range(10)]

    @on_faststream
    async def test_a_topic_exchange_feeds_a_chain_of_handlers(self, app):
        orders = RabbitExchange("orders", type=ExchangeType.TOPIC)
        shipped = asyncio.Queue()

        @app.subscriber(RabbitQueue("paid", routing_key="*.paid"), orders)
        @app.publisher("shipping")
        async def pack(order: dict) -> dict:
            return order | {"packed": True}

        @app.subscriber("shipping")
        async def ship(order: dict):
            shipped.put_nowait(order)

        await app.start()
        with pytest.raises(PublishError):
            await app.publish({"id": 1}, exchange=orders, routing_key="eu.cancelled")
        await app.publish({"id": 2}, exchange=orders, routing_key="eu.paid", persist=True)
        assert await shipped.get() == {"id": 2, "packed": True}

    @on_faststream
    async def test_a_nack_comes_again_and_a_reject_is_dead_lettered(self, app):
        verdicts = [NackMessage(), RejectMessage()]
        dead = asyncio.Queue()
        arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "refused"}

        @app.subscriber(RabbitQueue("picky", arguments=arguments))
        async def refuse(text: str):
            raise verdicts.pop(0)

        @app.subscriber("refused")
        async def bury(text: str):
            dead.put_nowait(text)

        await app.start()
        await app.publish("unwanted", "picky")
        assert await dead.get() == "unwanted"
        assert verdicts == []
