"""Servers are killed and restarted under load. A test case mixes in `Restarts` and sets `name_server` and `brokers`."""

import collections
import concurrent.futures
import itertools
import threading
import time

from qmesh.client import ClientError, Message
from tests.client.rocketmq.contract import OwnTopic
from tests.support.processes import wait_until

KEYS = "abcdefgh"
ROUNDS_MAX = 20_000


class Load:
    """Three senders, which note what was acknowledged as (kind, key) -> numbers."""

    def __init__(self, producer, topic):
        self.producer, self.topic = producer, topic
        self.acknowledged = {(kind, key): [] for kind in ("spread", "streamed", "insistent") for key in KEYS}
        self.stopping = threading.Event()

    def rounds(self):
        for number in itertools.takewhile(lambda _: not self.stopping.wait(0.02), range(ROUNDS_MAX)):
            for key in KEYS:
                yield number, key

    def message(self, kind, key, number):
        return Message(self.topic, f"{kind} {key} {number}")

    def spread(self):
        """Unordered, and dropped if it fails."""
        for number, key in self.rounds():
            try:
                self.producer.send(self.message("spread", key, number), timeout=1)
            except ClientError:
                continue
            self.acknowledged["spread", key].append(number)

    def streamed(self):
        """Ordered and asynchronous, with a timeout that outlasts the restart, so none may fail."""
        futures = []
        for number, key in self.rounds():
            futures.append(self.producer.send_async(self.message("streamed", key, number), order_key=key, timeout=200))
            futures[-1].add_done_callback(lambda _, k=key, n=number: self.acknowledged["streamed", k].append(n))
        for future in futures:
            future.result()

    def insistent(self, producer):
        """Ordered, and sent again until it succeeds."""
        for number, key in self.rounds():
            while not self.stopping.is_set():
                try:
                    producer.send(self.message("insistent", key, number), order_key=key, timeout=1)
                except ClientError:
                    time.sleep(0.01)
                else:
                    self.acknowledged["insistent", key].append(number)
                    break

    def wait_for_progress(self):
        before = {sender: len(numbers) for sender, numbers in self.acknowledged.items()}
        wait_until(lambda: all(len(self.acknowledged[s]) > count + 10 for s, count in before.items()), "more sends")


class Received:
    """The numbers of each (kind, key), in the order of their first delivery."""

    def __init__(self):
        self.numbers = collections.defaultdict(dict)

    def __call__(self, message):
        kind, key, number = message.body.decode().split()
        self.numbers[kind, key][int(number)] = None

    def has(self, acknowledged):
        return all(set(numbers) <= set(self.numbers[sender]) for sender, numbers in acknowledged.items())


class Restarts(OwnTopic):
    name_server = None
    brokers = ()

    def test_restarts_lose_nothing_acknowledged_and_keep_keys_in_order(self):
        queues = self.create_topic()
        in_order, concurrently = Received(), Received()
        members = [self.push(in_order, ordered=True) for _ in range(2)]
        self.push(concurrently, group=f"{self.group}-concurrent")
        self.wait_for_split(queues, *members)
        load = Load(self.producer(pending_max=100_000), self.topic)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            senders = [threads.submit(load.spread), threads.submit(load.streamed)]
            senders.append(threads.submit(load.insistent, self.producer()))
            try:
                for server in [*self.brokers, self.name_server]:
                    load.wait_for_progress()
                    server.kill()
                    if server is self.name_server:
                        load.wait_for_progress()
                    server.start()
                load.wait_for_progress()
            finally:
                load.stopping.set()
            for sender in senders:
                sender.result()
        for received in (in_order, concurrently):
            wait_until(lambda: received.has(load.acknowledged), "everything that was acknowledged")  # noqa: B023
        for kind, key in itertools.product(["streamed", "insistent"], KEYS):
            numbers = list(in_order.numbers[kind, key])
            self.assertEqual(numbers, list(range(len(numbers))), (kind, key))
