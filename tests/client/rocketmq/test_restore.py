"""Clients and a bus that live on while their broker is restored from a backup, or restarts empty."""

import contextlib
import shutil

import msgspec

from qmesh.client import Admin, Message, Producer, PullConsumer
from qmesh.events import Event, EventBus
from tests.cli.harness import CliTestCase
from tests.client.rocketmq.contract import Clients, bodies, numbers, poll
from tests.events.contract import BusCase
from tests.support.processes import PATIENCE, free_port, wait_until


class RestoreCase(Clients, BusCase, CliTestCase):
    def setUp(self):
        CliTestCase.setUp(self)
        Clients.setUp(self)
        self.ports = {"rocketmq": free_port(), "nameserver": free_port()}
        self.start(data=str(self.make_folder()), **self.ports)
        self.url = self.broker.rocketmq_url

    def back_up(self):
        self.qmesh("backup", backup := self.make_folder() / "backup")
        return backup

    @contextlib.contextmanager
    def replacement(self, backup=None):
        """Gives the URL of the next broker, which the clients that live on can reach only after the block."""
        self.broker.stop()
        folder = self.make_folder() / "data"
        if backup:
            shutil.copytree(backup, folder)
        yield self.start(data=str(folder)).rocketmq_url
        self.broker.stop()
        self.start(data=str(folder), **self.ports)


class ConsumerTests(RestoreCase):
    def send(self, texts, url=None, tag=None):
        with Producer(url or self.url, timeout=PATIENCE) as producer:
            producer.send_batch([Message("orders", text, tag=tag) for text in texts], order_key=0)

    def pull(self, wanted="*", **settings):
        return self.started(PullConsumer(self.url, group="billing", topics={"orders": wanted}, **settings))

    def wait_until_fetched(self, consumer, offset):
        readers = consumer._member.assigned.readers.values()
        wait_until(lambda: any(each.buffer.next_offset == offset and each._mark.offset for each in readers), "a pull")

    def test_each_restore_of_one_backup_skips_nothing_and_the_lag_counts_messages(self):
        self.send(numbers(20))
        backup, consumer = self.back_up(), self.pull()
        self.send(numbers(100, 20))
        poll(consumer, 120)
        for start in 1000, 2000:
            with self.replacement(backup) as url:
                self.send(numbers(200, start), url)
                with Admin(url) as admin:
                    self.assertEqual(admin.lag("new-group", {"orders": "*"}).result(), 220)
            self.assertEqual(bodies(poll(consumer, 200)), numbers(200, start))
            consumer.commit()
            self.assertEqual(consumer.lag(), 0)

    def test_a_broker_that_restarts_empty_skips_nothing(self):
        self.send(["old"])
        consumer = self.pull()
        poll(consumer, 1)
        with self.replacement() as url:
            self.send(numbers(3), url)
        self.assertEqual(bodies(poll(consumer, 3)), numbers(3))

    def test_nor_does_it_for_a_consumer_that_has_had_no_message(self):
        self.send(["old"] * 2)
        consumer = self.pull("new", start_from="last")
        self.send(["passed over"] * 2)
        self.wait_until_fetched(consumer, 4)
        with self.replacement() as url:
            self.send(numbers(6), url, tag="new")
        self.assertEqual(bodies(poll(consumer, 6)), numbers(6))

    def test_nor_for_a_broadcast_consumer_that_was_stopped_meanwhile(self):
        settings = {"broadcast": True, "offsets_file": self.make_folder() / "offsets.json"}
        self.send(["old"] * 2)
        consumer = self.pull(**settings)
        poll(consumer, 2)
        consumer.commit()
        consumer.shutdown()
        with self.replacement() as url:
            self.send(numbers(5), url)
        self.assertEqual(bodies(poll(self.pull(**settings), 5)), numbers(5))

    def test_an_offsets_file_of_release_0_1_is_followed(self):
        self.send(numbers(5))
        queue = poll(self.pull(), 5)[0].queue
        path = self.make_folder() / "offsets.json"
        path.write_bytes(msgspec.json.encode([(queue, 3)]))
        self.assertEqual(bodies(poll(self.pull(broadcast=True, offsets_file=path), 2)), numbers(2, 3))

    def test_an_ordinary_restart_repeats_nothing(self):
        self.send(numbers(3))
        consumer = self.pull()
        poll(consumer, 3)
        self.broker.stop()
        self.start(data=str(self.broker.options.data), **self.ports)
        self.send(["new"])
        self.assertEqual(bodies(poll(consumer, 1)), ["new"])


class BusTests(RestoreCase):
    def outlive(self, is_restored):
        bus = self.make_bus(retries=1)
        seen = self.record(bus, "like")
        bus.handler("like", name="fail")(lambda event: 1 / (event.actor % 100))
        bus.start()
        self.publish(bus, "like", range(10))
        bus.drain(PATIENCE)
        backup = self.back_up()
        self.publish(bus, "like", range(100, 110))
        bus.drain(PATIENCE)
        with self.replacement(backup if is_restored else None) as url, EventBus(url, self.name) as publisher:
            self.publish(publisher, "like", range(200, 240))
            publisher.publish(Event("like", 240), delay=0.3)
        wait_until(lambda: 200 in seen, "the worker to reconnect")
        bus.drain(PATIENCE)
        self.assertLessEqual(set(range(200, 241)), set(seen))
        letters = bus.dead_letters()
        self.assertEqual({letter.event.actor for letter in letters}, {0, 200} if is_restored else {200})
        bus.discard(letters)
        self.assertEqual(bus.dead_letters(), [])

    def test_a_restore_skips_no_event_and_no_dead_letter(self):
        self.outlive(is_restored=True)

    def test_nor_does_a_broker_that_restarts_empty(self):
        self.outlive(is_restored=False)
