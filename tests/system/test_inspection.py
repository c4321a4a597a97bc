"""Backup, offset reset and replay on a real server, with real clients at work."""

import json
import queue
import shutil
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pika

from qmesh import Message, Producer, PushConsumer
from qmesh.testing import TestCase
from tests.support.processes import PATIENCE, run
from tests.support.server import SCRIPTS, QmeshProcess

MIB = 1 << 20
LOGIN = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="}  # guest:guest
BULK_COUNT = 72
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(server, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    return _opener.open(urllib.request.Request(server.http_url + path, data, LOGIN), timeout=PATIENCE)


def ask(server, path, body=None):
    with call(server, path, body) as response:
        return json.load(response)


def body_of(number):
    return b"%9d" % number * 100


class Load:
    """Publishes numbers to `kept`, and passes ballast through `worked`, so that segments fill and die."""

    def __init__(self, url):
        self._url = url
        self.confirmed = 0
        self.stopping = threading.Event()

    def run(self):
        with pika.BlockingConnection(pika.URLParameters(self._url)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_consume("worked", lambda _, method, *rest: channel.basic_ack(method.delivery_tag))
            for number in count():
                channel.basic_publish("", "worked", bytes(128 << 10))
                channel.basic_publish("", "kept", body_of(number))
                self.confirmed = number + 1
                connection.process_data_events(0)
                if self.stopping.wait(0.002):
                    return


class BackupTests(TestCase):
    def channel_to(self, server):
        return self.enterContext(pika.BlockingConnection(pika.URLParameters(server.amqp_url))).channel()

    def drain(self, channel, name):
        total = channel.queue_declare(name, passive=True).method.message_count
        deliveries = channel.consume(name, auto_ack=True, inactivity_timeout=PATIENCE)
        bodies = [next(deliveries)[2] for _ in range(total)]
        channel.cancel()
        return bodies

    def test_a_backup_under_load_and_compaction_restores_whole(self):
        server = self.enterContext(QmeshProcess(plugin="qmesh-broker", off=["rocketmq"]))
        channel = self.channel_to(server)
        channel.confirm_delivery()
        for name in "kept", "worked", "bulk":
            channel.queue_declare(name, durable=True)
        for number in range(BULK_COUNT):
            channel.basic_publish("", "bulk", bytes([number]) * MIB)
        load = Load(server.amqp_url)
        loading = self.enterContext(ThreadPoolExecutor()).submit(load.run)
        self.addCleanup(load.stopping.set)
        server.wait_for(lambda: load.confirmed > 50, "the load to start")

        confirmed, archive = load.confirmed, server.folder / "backup.tar"
        first_segment = min((server.data / "log").glob("*.log"))
        with call(server, "/api/backup") as response, archive.open("wb") as file:
            file.write(response.read(40 * MIB))
            channel.queue_purge("bulk")
            server.wait_for(lambda: not first_segment.exists(), "compaction to delete what the backup has passed")
            shutil.copyfileobj(response, file)
            self.assertEqual(file.tell(), int(response.headers["Content-Length"]))
        load.stopping.set()
        loading.result()
        self.assertGreater(load.confirmed, confirmed)

        restored = QmeshProcess(plugin="qmesh-broker", off=["rocketmq"])
        self.addCleanup(restored.close)
        restored.data.mkdir(parents=True)
        run("tar", "-xf", archive, "-C", restored.data)
        run(SCRIPTS / "qmesh", "verify", restored.data)
        restored.start()
        channel = self.channel_to(restored)
        kept = self.drain(channel, "kept")
        self.assertGreaterEqual(len(kept), confirmed)
        self.assertEqual(kept, [body_of(number) for number in range(len(kept))])
        bulk = [body == bytes([number]) * MIB for number, body in enumerate(self.drain(channel, "bulk"))]
        self.assertEqual(bulk, [True] * BULK_COUNT)


class GroupTests(TestCase):
    def test_a_running_consumer_gets_a_replay_and_follows_a_reset(self):
        server, handled = self.enterContext(QmeshProcess(off=["amqp"])), queue.Queue()
        mended = threading.Event()

        def handle(message):
            if message.body == b"bad" and not mended.is_set():
                raise ValueError("not yet")
            handled.put((message.topic, message.body))

        with Producer(server.rocketmq_url) as producer:
            for body in "good", "bad":
                producer.send(Message("orders", body))
        options = {"group": "billing", "topics": {"orders": "*"}, "handler": handle, "max_retries": 0}
        with PushConsumer(server.rocketmq_url, **options):
            self.assertEqual(handled.get(timeout=PATIENCE), ("orders", b"good"))
            server.wait_for(lambda: ask(server, "/api/dead-letters")["items"], "a dead letter")
            mended.set()
            ask(server, "/api/topics/%25DLQ%25billing/dead-letters/replay", {"all": True})
            self.assertEqual(handled.get(timeout=PATIENCE), ("orders", b"bad"))

            server.wait_for(lambda: not ask(server, "/api/groups/billing")["lag"], "the group to commit")
            ask(server, "/api/groups/billing/reset", {"topic": "orders", "to": "earliest"})
            self.assertEqual({handled.get(timeout=PATIENCE)[1] for _ in range(2)}, {b"good", b"bad"})
        self.flushLoggedErrors(ValueError)
