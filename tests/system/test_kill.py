"""A real broker process, killed again and again under load, loses nothing that it confirmed."""

import random
import sys

import pika
import psutil

from qmesh.testing import TestCase
from tests.support.processes import PATIENCE
from tests.support.server import QmeshProcess
from tests.system import respawn

KILLS = 50
WINDOW = 100
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def body_of(number):
    """Bodies differ in length and in every byte, so a torn or misplaced one shows."""
    chance = random.Random(number)
    return number.to_bytes(8) + chance.randbytes(chance.choice([0, 100, 1000, 5000]))


class RespawningBroker(QmeshProcess):
    def __init__(self, off="rocketmq"):
        super().__init__(plugin="qmesh-broker", off=[off])
        self.command[:1] = sys.executable, "-P", respawn.__file__

    def kill_current_run(self):
        (run,) = psutil.Process(self.pid).children()
        run.kill()

    def wait_for_run(self, number):
        self.wait_for(lambda: self.log.count(" is ready") == number, f"run {number} to be ready")


class Load:
    """Publishes numbered messages to the queues `kept` and `worked`, consumes `worked`, and remembers what it saw."""

    def __init__(self):
        self.published = 0
        self.confirmed = set()
        self.worked = []

    def run_until_killed(self, broker, confirms, seconds_more):
        """Kill the broker `seconds_more` after it has confirmed `confirms` messages."""
        self._first = self.published + 1
        self._unconfirmed = set()
        self._kill_at = len(self.confirmed) + confirms
        self._kill = lambda: connection.ioloop.call_later(seconds_more, broker.kill_current_run)
        connection = pika.SelectConnection(
            pika.URLParameters(broker.amqp_url),
            on_open_callback=lambda _: connection.channel(on_open_callback=self._begin),
            on_open_error_callback=lambda *_: connection.ioloop.stop(),
            on_close_callback=lambda *_: connection.ioloop.stop(),
        )
        connection.ioloop.call_later(PATIENCE, connection.ioloop.stop)
        connection.ioloop.start()
        connection.ioloop.close()

    def _begin(self, channel):
        self._channel = channel
        channel.basic_qos(prefetch_count=WINDOW)
        channel.basic_consume("worked", self._delivered)
        channel.confirm_delivery(self._answered, lambda _: self._publish())

    def _publish(self):
        while len(self._unconfirmed) < WINDOW:
            self.published += 1
            self._unconfirmed.add(self.published)
            self._channel.basic_publish("amq.fanout", "", body_of(self.published), PERSISTENT)

    def _answered(self, frame):
        assert isinstance(frame.method, pika.spec.Basic.Ack), frame
        last = self._first + frame.method.delivery_tag - 1
        covered = {number for number in self._unconfirmed if number <= last} if frame.method.multiple else {last}
        if len(self.confirmed) < self._kill_at <= len(self.confirmed) + len(covered):
            self._kill()
        self._unconfirmed -= covered
        self.confirmed |= covered
        self._publish()

    def _delivered(self, channel, delivery, properties, body):
        self.worked.append(body)
        channel.basic_ack(delivery.delivery_tag)


def drain(channel, queue):
    waiting = channel.queue_declare(queue, passive=True).method.message_count
    deliveries = channel.consume(queue, auto_ack=True, inactivity_timeout=PATIENCE)
    bodies = [next(deliveries)[2] for _ in range(waiting)]
    channel.cancel()
    return bodies


class KillTests(TestCase):
    timeout = 600

    def test_confirmed_messages_survive_fifty_kills(self):
        broker = self.enterContext(RespawningBroker())
        with pika.BlockingConnection(pika.URLParameters(broker.amqp_url)) as connection:
            channel = connection.channel()
            for queue in ("kept", "worked"):
                channel.queue_declare(queue, durable=True)
                channel.queue_bind(queue, "amq.fanout")

        load, chance = Load(), random.Random(9)
        for kills in range(1, KILLS + 1):
            load.run_until_killed(broker, confirms=chance.randint(1, 500), seconds_more=chance.uniform(0, 0.02))
            broker.wait_for_run(kills + 1)
            self.assertEqual(broker.log.count("A run ended with -9"), kills, broker.log)

        with pika.BlockingConnection(pika.URLParameters(broker.amqp_url)) as connection:
            kept = self.numbers_of(drain(connection.channel(), "kept"))
            worked = self.numbers_of(load.worked + drain(connection.channel(), "worked"))
        self.assertEqual(load.confirmed - set(kept), set())
        self.assertEqual(kept, sorted(set(kept)), "out of order or repeated")
        # An acknowledgement that a kill cut off brings its message again, so only first deliveries are in order.
        self.assertEqual(load.confirmed - set(worked), set())
        self.assertEqual(list(dict.fromkeys(worked)), sorted(set(worked)), "out of order")

    def numbers_of(self, bodies):
        numbers = [int.from_bytes(body[:8]) for body in bodies]
        damaged = [number for number, body in zip(numbers, bodies, strict=True) if body != body_of(number)]
        self.assertEqual(damaged, [])
        return numbers
