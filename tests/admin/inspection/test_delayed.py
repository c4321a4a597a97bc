import random

from qmesh.broker import Permission
from qmesh.broker.runtime import timers
from qmesh.broker.store import Store
from tests.admin.inspection.harness import QUEUE, InspectionTestCase, bodies


class DelayedTests(InspectionTestCase):
    def setUp(self):
        super().setUp()
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        self.host.topology.bind("later", self.declare(), "", {})

    def delay(self, *seconds):
        for each in seconds:
            self.put_message("later", "", str(each).ljust(300).encode(), headers={"x-delay": 1000 * each})

    def test_due_order_whether_in_memory_or_on_disk(self):
        for name, value in ("_IN_MEMORY_MAX", 40), ("_LOAD_COUNT", 8), ("_LIST_COUNT", 50):
            self.patch(timers, name, value)
        delays = random.Random(1).choices(range(100, 300), k=400)
        self.delay(*delays)
        for _ in range(2):
            self.assertEqual(bodies(self.all_of("/api/delayed", limit=33)), list(map(str, sorted(delays))))
            self.restart()
        self.jump(150)
        left = [str(each) for each in sorted(delays) if each > 150]
        self.assertEqual(bodies(self.all_of("/api/delayed", limit=33)), left)

    def test_the_first_page_reads_no_index(self):
        self.patch(timers, "_IN_MEMORY_MAX", 40)
        self.delay(*range(400, 100, -1))
        self.patch(Store, "scan", None)
        page = self.look("/api/delayed", limit=2)
        self.assertEqual((bodies(page["items"]), page["total"]), (["101", "102"], 300))
        self.assertEqual(page["items"][0]["destination"], {"kind": "exchange", "vhost": "/", "name": "later"})

    def test_a_cancelled_message_never_comes(self):
        self.delay(5, 6, 7)
        first, second, _ = self.all_of("/api/delayed")
        self.ask("DELETE", f"/api/delayed/{first['position']}", status=204)
        self.crash()
        self.ask("DELETE", f"/api/delayed/{second['position']}", status=204)
        self.advance(10)
        [came] = self.all_of(f"{QUEUE}/messages")
        self.assertEqual(bodies([came]), ["7"])
        for position in first["position"], came["position"], 10**30, "x":
            self.ask("DELETE", f"/api/delayed/{position}", status=404)

    def test_a_user_sees_nothing_of_an_earlier_virtual_host_of_the_same_name(self):
        self.host = self.broker.add_virtual_host("shop")
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        self.delay(1)
        self.broker.delete_virtual_host("shop")
        self.broker.add_virtual_host("shop")
        self.add_user("tenant")
        self.broker.users.permit("tenant", "shop", Permission(".*", ".*", ".*"))
        self.assertEqual(self.look("/api/delayed", user="tenant")["items"], [])
        self.ask("DELETE", f"/api/delayed/{self.all_of('/api/delayed')[0]['position']}", status=404, user="tenant")

    def test_a_user_sees_and_cancels_only_its_own(self):
        self.delay(1, 2, 3)
        self.ask("PUT", "/api/topics/t")
        sent = self.ask("POST", "/api/topics/t/send", {"body": "mine", "delay_ms": 9000})
        self.add_user("reader", read="topic")
        self.add_user("owner", read="topic", write=".*")
        page = self.look("/api/delayed", user="reader", limit=1)
        self.assertEqual((bodies(page["items"]), page["total"]), (["mine"], None))
        self.ask("DELETE", f"/api/delayed/{self.all_of('/api/delayed')[0]['position']}", status=404, user="owner")
        self.ask("DELETE", f"/api/delayed/{sent['position']}", status=401, user="reader")
        self.ask("DELETE", f"/api/delayed/{sent['position']}", status=204, user="owner")
