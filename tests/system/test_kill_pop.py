"""A real broker process, killed again and again under popping consumers."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from qmesh.broker.groups.settings import GroupSettings
from qmesh.testing import TestCase
from tests.support.pop_client import PopClient
from tests.support.processes import PATIENCE, wait_until
from tests.system.test_kill import RespawningBroker, body_of

KILLS = 12
CONSUMERS = 4
INVISIBLE_MS = 200


class Load:
    """Each method works until its connection is lost. Messages go by their numbers."""

    def __init__(self, address):
        self._address = address
        self._numbers, self._clock = itertools.count(), itertools.count()
        self.confirmed, self.acknowledged, self.unanswered = set(), {}, set()
        self.returned, self.repeat_count = [], 0
        self.progress = threading.Semaphore(0)

    def produce(self):
        with contextlib.suppress(ConnectionError), PopClient(self._address) as client:
            for turn in itertools.count():
                numbers = [next(self._numbers) for _ in range(5)]
                client.send(map(body_of, numbers), turn % client.QUEUE_COUNT)
                self.confirmed.update(numbers)

    def consume(self, seed):
        chance = random.Random(seed)
        with contextlib.suppress(ConnectionError), PopClient(self._address) as client:
            while True:
                self.pop_once(client, lambda: chance.random() < 0.8)

    def pop_once(self, client, acknowledges=lambda: True):
        asked_at = next(self._clock)
        for popped in client.pop(INVISIBLE_MS, count_max=4, wait_ms=20):
            number = int.from_bytes(popped.record.body[:8])
            assert popped.record.body == body_of(number)
            self.repeat_count += popped.record.reconsume_times > 0
            if self.acknowledged.get(number, asked_at) < asked_at:
                self.returned.append(number)
            if acknowledges():
                self._acknowledge(client, popped, number)

    def _acknowledge(self, client, popped, number):
        try:
            if client.ack([popped]):
                self.acknowledged[number] = next(self._clock)
                self.progress.release()
        except ConnectionError:
            self.unanswered.add(number)
            raise


class KillTests(TestCase):
    timeout = 600

    def test_nothing_is_lost_and_nothing_acknowledged_comes_back(self):
        broker = self.enterContext(RespawningBroker(off="amqp"))
        load, chance = Load(broker.broker_address), random.Random(9)
        with PopClient(broker.broker_address) as client:
            client.declare_group(GroupSettings("g", retry_max_times=10**6))
            client.send([body_of(10**9)])

        for kills in range(1, KILLS + 1):
            load.progress = threading.Semaphore(0)
            with ThreadPoolExecutor(CONSUMERS + 1) as threads:
                workers = [threads.submit(load.consume, chance.random()) for _ in range(CONSUMERS)]
                workers.append(threads.submit(load.produce))
                has_worked = all(load.progress.acquire(timeout=PATIENCE) for _ in range(chance.randint(1, 150)))
                broker.kill_current_run()
            for worker in workers:
                worker.result()
            self.assertTrue(has_worked)
            broker.wait_for_run(kills + 1)
            self.assertEqual(broker.log.count("A run ended with -9"), kills, broker.log)

        with PopClient(broker.broker_address) as client:
            wait_until(lambda: load.pop_once(client) or client.has_finished(), "the rest", interval=0)
        self.assertEqual(load.returned, [])
        self.assertEqual(load.confirmed - load.acknowledged.keys() - load.unanswered, set())
        self.assertTrue(load.unanswered and load.repeat_count, "no kill struck an acknowledgement or a lease")
