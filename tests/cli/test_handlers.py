"""What an operator sees of an event bus: its handlers, their lag and their dead letters."""

import tempfile
import urllib.request
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from qmesh.broker.inspection import bus_handlers
from qmesh.bus_names import ABOUT, LETTER, TOMBSTONE
from qmesh.client import Message, Producer
from qmesh.events import Event, EventBus, Reject
from tests.cli.harness import CliTestCase

CHARGE = "shop.billing/charge"


class HandlerTests(CliTestCase):
    def setUp(self):
        super().setUp()
        self.is_broken, self.charged, self.mailed = True, [], []

    def bus(self, name="shop", **options):
        bus = EventBus(self.broker.rocketmq_url, name, retries=0)
        self.addCleanup(bus.close)
        bus.handler("paid", "refunded", name=CHARGE, **options)(self.charge)
        bus.handler("paid", name="mail")(lambda event: self.mailed.append(event.data))
        return bus

    def charge(self, event):
        if self.is_broken:
            raise Reject("card number is invalid")
        self.charged.append(event.data)

    def fail_events(self, bus, count):
        for number in range(count):
            bus.publish(Event("refunded" if number % 3 == 2 else "paid", data=number, key=number))
        with self.assertLogs("qmesh.events", "ERROR"):
            bus.drain()
        self.is_broken = False

    def metric(self, name):
        request = urllib.request.Request(f"{self.broker.http_url}/metrics")
        request.add_header("Authorization", "Basic Z3Vlc3Q6Z3Vlc3Q=")
        with urllib.request.urlopen(request) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families if family.name == name for sample in family.samples]
        return {(sample.labels["bus"], sample.labels["handler"]): sample.value for sample in samples}

    def test_letters_are_counted_and_listed_by_handler(self):
        self.start()
        self.fail_events(bus := self.bus(), 3)
        self.assertEqual(self.rows("dead list"), [["handler", CHARGE, "(bus", "shop)", "/", "3"]])
        groups = [group for group in self.json("group list") if group["handler"]]
        counts = sorted((group["handler"], group["dead_letters"]) for group in groups)
        self.assertEqual(counts, [("mail", 0), (CHARGE, 1), (CHARGE, 2)])
        self.fails(2, "say `handler ", "dead list group", groups[0]["name"])
        deaths = [letter["death"] for letter in self.json("dead list handler", CHARGE)]
        self.assertEqual({death["reason"] for death in deaths}, {"Reject: card number is invalid"})
        self.assertEqual(sorted(death["type"] for death in deaths), ["paid", "paid", "refunded"])
        self.assertEqual(self.json("dead list handler mail"), [])
        self.fails(1, "no event bus has a handler 'male'", "dead list handler male")

        bus.discard(bus.dead_letters()[1])
        self.assertEqual(self.metric("qmesh_handler_dead_letters"), {("shop", CHARGE): 2, ("shop", "mail"): 0})
        self.qmesh("topic purge qmesh-dead-shop --yes")
        self.assertEqual(self.json("dead list"), [])

    def test_a_replay_reaches_that_handler_alone_and_once(self):
        self.start()
        self.fail_events(bus := self.bus(ordered=True), 9)
        self.enterContext(mock.patch.object(bus_handlers, "REPLAY_COUNT_MAX", 3))
        position = self.json("dead list handler", CHARGE)[4]["position"]
        self.fails(1, "no dead letter at", "dead replay handler mail --position", position)
        self.assertEqual(self.json("dead replay handler", CHARGE, "--position", position)["replayed"], 1)
        self.fails(1, "no dead letter at", "dead replay handler", CHARGE, "--position", position)
        self.assertEqual(len(bus.dead_letters()), 8)
        self.assertEqual(self.json("dead replay handler", CHARGE, "--all", "--yes")["replayed"], 8)
        bus.drain()
        self.assertEqual((sorted(self.charged), sorted(self.mailed)), ([*range(9)], [0, 1, 3, 4, 6, 7]))
        self.assertEqual((bus.dead_letters(), self.json("dead list")), ([], []))

    def test_lag_has_the_handler_s_name_after_a_restart_with_no_worker(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        self.start(data=folder)
        for name, ordered in ("shop", False), ("books", True):
            (bus := self.bus(name, ordered=ordered)).start()
            self.fail_events(bus, 1)
            self.wait_for(lambda: not any(self.metric("qmesh_handler_lag").values()))
            bus.stop()
            for _ in range(5):
                bus.publish(Event("paid"))
            bus.close()
            if not ordered:
                self.qmesh("topic purge qmesh-events-shop --yes")
            self.is_broken = True
        self.broker.stop()
        self.start(data=folder)
        lags = {("books", CHARGE): 5, ("books", "mail"): 5, ("shop", CHARGE): 0, ("shop", "mail"): 0}
        self.assertEqual(self.metric("qmesh_handler_lag"), lags)
        self.assertEqual(self.rows("handler list")[1], ["books", CHARGE, "5", "1", "paid,", "refunded"])
        self.fails(2, "books, shop each have", "dead list handler", CHARGE)
        self.assertEqual(len(self.json("dead list handler", CHARGE, "--bus", "shop")), 1)

        with EventBus(self.broker.rocketmq_url, "books") as bus:
            bus.retire("mail", "paid")
        self.assertNotIn(("books", "mail"), self.metric("qmesh_handler_lag"))

    def test_other_messages_in_the_topic_are_passed_over(self):
        self.start()
        self.fail_events(self.bus(), 1)
        with Producer(self.broker.rocketmq_url) as producer:
            producer.send(Message("qmesh-dead-shop", "no number", tag=TOMBSTONE))
            producer.send(Message("qmesh-dead-shop", "-", tag=LETTER))
            producer.send(Message("qmesh-dead-shop", "-", tag=LETTER, properties={ABOUT: '{"handler": 1}'}))
        self.assertEqual([place["messages"] for place in self.json("dead list")], [1])
