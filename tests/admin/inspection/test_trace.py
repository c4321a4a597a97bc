import uuid
from unittest.mock import Mock

from twisted.internet.defer import Deferred

from qmesh.broker import NeutralMessage
from qmesh.broker.inspection import tracing
from qmesh.broker.session import transaction
from qmesh.broker.session.session import Session
from qmesh.broker.store import history
from tests.admin.inspection.harness import InspectionTestCase, bodies, texts
from tests.support.formats import Format


class TraceTests(InspectionTestCase):
    def story(self, key, **query):
        """Oldest first, and a copy to a page, so that what one page learns must reach the next."""
        copies = reversed(self.all_of("/api/trace", key=key, limit=1, **query))
        return [
            {
                place["name"]: {each["name"]: each["state"] for each in place["groups"]} or place["state"]
                for place in places
            }
            for places in (copy["places"] for copy in copies)
        ]

    def fan_out(self, *queues):
        self.exchange("news", "fanout")
        for queue in queues:
            self.host.topology.bind("news", queue, "", {})

    def test_each_queue_has_its_own_state(self):
        self.fan_out(self.declare_with_dead_letters(), *map(self.declare, ["slow", "busy", "done", "gone"]))
        self.put_message("news", "sport", message_id="m1")
        self.take("busy")
        self.work_off("done")
        self.reject_all()
        self.host.delete_queue("gone", self)
        states = {"q": "dead_lettered", "slow": "waiting", "busy": "in_flight", "done": "settled", "": "settled"}
        for key in "m1", "sport":
            self.assertEqual(self.story(key), [states, {"dead": "waiting"}])

    def test_a_large_commit_shows_no_copy_of_its_own(self):
        self.patch(transaction, "SMALL_COUNT_MAX", 1)
        self.declare()
        session = Session(self.broker, self.broker.users.guest)
        work = session.transaction()
        for name in "m1", "m2":
            work.publish("", "q", session.encode(NeutralMessage(body=b"", message_id=name)))
        work.commit()
        self.loop.advance(0)
        self.assertEqual(self.story("m1"), [{"q": "waiting"}])

    def test_only_the_copy_that_died_counts_as_dead(self):
        self.declare_with_dead_letters()
        for body, finish in (b"a", self.work_off), (b"b", self.reject_all), (b"c", self.work_off):
            self.put_message("", "q", body, correlation_id="c1")
            finish()
        self.assertEqual(
            self.story("c1"), [{"q": "settled"}, {"q": "dead_lettered"}, {"dead": "waiting"}, {"q": "settled"}]
        )

    def test_twins_with_no_id_each_have_their_own_fate_even_after_compaction(self):
        self.fan_out(self.declare_with_dead_letters(), self.declare("audit"))
        for _ in range(2):
            self.put_message("news", "twin")
        self.fill(200, "dead", size=1000)
        self.work_off("dead")
        first, second = self.take_all()
        self.host.queues["q"].reject([first])
        self.host.queues["q"].settle([second])
        self.declare("other")
        self.fill(200, "other", size=1000)
        self.work_off("other")
        for change in self.pump, self.compact, self.restart:
            change()
            self.assertEqual([each.get("q") for each in self.story("twin")], ["dead_lettered", "settled", None])

    def test_twins_in_a_topic_each_have_their_own_fate(self):
        for _ in range(2):
            self.client.send(b"x", {"KEYS": "twin", "UNIQ_KEY": "U1"})
        self.fail_in_group(self.client.records()[0])
        self.client.commit(2)
        self.assertEqual(
            [each.get("t") for each in self.story("twin")], [{"g": "dead_lettered"}, {"g": "settled"}, None]
        )

    def test_a_cancelled_message_is_told_from_a_released_one(self):
        self.ask("PUT", "/api/topics/t", {})
        for _ in range(2):
            sent = self.ask("POST", "/api/topics/t/send", {"body": "x", "tag": "k1", "delay_ms": 2000})
        self.ask("DELETE", f"/api/delayed/{sent['position']}")
        self.advance(3)
        self.restart()
        self.assertEqual(self.story("k1"), [{"t": "settled"}, {"t": "cancelled"}, {"t": "kept"}])

    def test_a_group_says_how_it_passed_a_message_even_after_it_has_left(self):
        for _ in range(3):
            self.client.send(b"x", {"TAGS": "red"})
        for offset, tags in (1, "blue"), (2, "red || blue"):
            self.client.join(t=tags)
            self.client.commit(offset)
        self.ask("POST", "/api/groups/g/reset", {"topic": "t", "to": "latest"})
        self.restart()
        self.assertEqual([each["t"]["g"] for each in self.story("red")], ["filtered_out", "settled", "skipped"])
        self.ask("POST", "/api/groups/g/reset", {"topic": "t", "to": "earliest"})
        self.client.commit(3)
        self.advance(1)
        self.assertEqual([each["t"]["g"] for each in self.story("red")], ["settled"] * 3)

    def test_spaces_around_a_key_are_ignored_unless_it_has_them(self):
        self.declare()
        for key in "m1", " m1 ":
            self.fill(1, message_id=key)
        self.assertEqual([len(self.story(key)) for key in ("m1", " m1\n", " m1 ")], [1, 1, 2])

    def test_one_copy_is_given_whole(self):
        self.declare()
        self.put_message("", "q", b"\xff" * 7000)
        [position] = [each["position"] for each in self.all_of("/api/queues/%2F/q/messages")]
        self.assertEqual(self.get(f"/api/messages/{position}")["places"][0]["state"], "waiting")
        self.assertEqual(self.request("GET", f"/api/messages/{position}/body").body, b"\xff" * 7000)
        for other in 0, position - 1, position + 1, 10**30, "x":
            self.get(f"/api/messages/{other}", status=404)

    def test_a_key_must_match_whole_and_not_in_the_body(self):
        self.declare()
        self.put_message("", "q", b"order-1", message_id="order-12", headers={"note": "order-1"})
        self.assertEqual(self.story("order-1"), [])
        self.get("/api/trace", status=400)
        self.get("/api/trace?key=a&cursor=b", status=400)

    def test_a_message_id_on_every_protocol(self):
        self.declare()
        key = str(uuid.UUID(int=4711))
        for format in Format:
            self.host.publish("", "q", self.broker.codecs[format].encode(NeutralMessage(body=b"x", message_id=key)))
        self.assertEqual([each["matched"] for each in self.all_of("/api/trace", key=key)], ["message_id"] * 4)

    def test_a_delayed_message(self):
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        self.host.topology.bind("later", self.declare(), "", {})
        self.put_message("later", "", message_id="m1", headers={"x-delay": 2000})
        self.assertEqual(self.story("m1"), [{"later": "delayed"}])
        self.advance(3)
        self.assertEqual(self.story("m1"), [{"later": "settled"}, {"q": "waiting"}])

    def test_each_group_has_its_own_state(self):
        sent = self.client.send(b"x", {"KEYS": "k1 k2", "UNIQ_KEY": "U1"})
        [record] = self.client.records()
        self.client.join("slow", t="*")
        for group in "done", "again", "failed":
            self.client.commit(1, group)
        self.fail_in_group(record, "again", level=5)
        self.fail_in_group(record, "failed")
        groups = {"slow": "waiting", "done": "settled", "again": "retried", "failed": "dead_lettered"}
        for key in "k2", "U1", sent.fields["msgId"]:
            self.assertEqual(self.story(key), [{"t": groups}, {"%RETRY%again": "delayed"}, {"%DLQ%failed": "kept"}])
        self.add_user("ann", read=r"topic\.t$|slow")
        self.assertEqual(self.story("k1", user="ann"), [{"t": {"slow": "waiting"}}])

    def test_each_popped_message_has_its_own_state(self):
        for _ in range(4):
            self.client.send(b"x", {"KEYS": "k"})
        pops = Session(self.broker, self.broker.users.guest).topics.pops
        _, done, failed = self.successResultOf(
            pops.pop(Mock(is_reading=True), "g", "t", count_max=3, invisible_ms=9000)
        )
        pops.ack("g", "t", [done.handle])
        Deferred.fromCoroutine(pops.dead_letter("g", "t", failed.handle))
        self.advance(1)
        states = [each["t"]["g"] for each in self.story("k") if "t" in each]
        self.assertEqual(states, ["in_flight", "settled", "dead_lettered", "waiting"])
        offsets = next(each for each in self.get("/api/groups/g")["offsets"] if each["topic"] == "t")
        self.assertEqual((offsets["lag"], offsets["unacknowledged"]), (2, 1))

    def test_an_open_transaction(self):
        self.client.send(b"x", {"KEYS": "k1", "TRAN_MSG": "true", "PGROUP": "makers"})
        self.assertEqual(self.story("k1"), [{"t": "uncommitted"}])

    def test_a_user_learns_nothing_of_other_places(self):
        self.fan_out(self.declare_with_dead_letters(), self.declare("mine"), self.declare("gone"))
        self.put_message("news", "", message_id="m1")
        self.reject_all()
        self.host.delete_queue("gone", self)
        self.add_user("ann", read="^mine$")
        self.add_user("watcher", tags=["monitoring"])
        self.assertEqual(self.story("m1", user="ann"), [{"mine": "waiting"}])
        self.assertNotIn(".", self.look("/api/trace", user="ann", key="m1", limit=1)["cursor"])
        self.assertEqual(self.story("m1", user="watcher"), [])

    def test_a_long_search_goes_on_where_it_stopped(self):
        self.patch(history, "_CHUNK_BYTES", 4096)
        self.patch(tracing, "SEARCH_BYTES_MAX", 20_000)
        self.declare()
        for number in range(20):
            self.fill(1, start=number, correlation_id="c1")
            self.fill(10, size=1000)
        page = self.look("/api/trace", key="none")
        self.assertLess(page["searched_bytes"], 30_000)
        self.assertGreater(page["remaining_bytes"], 180_000)
        self.assertEqual(bodies(self.all_of("/api/trace", key="c1")), texts(20)[::-1])

    def test_damage_is_named_and_not_skipped(self):
        self.declare()
        self.fill(1, message_id="m1")
        self.fill(200, size=1000)
        name = self.disk.names("log")[0]
        data = self.disk.files[name].data
        data[data.index(b"m1") - 3] ^= 1
        self.assertIn(name, self.get("/api/trace?key=m1", status=500)["reason"])

    def test_says_how_far_back_the_log_is_whole(self):
        queue = self.declare()
        self.fill(1, message_id="kept")
        self.fill(1, message_id="gone")
        self.fill(200, size=1000)
        self.assertIsNone(self.look("/api/trace", key="gone")["whole_since_ms"])
        queue.settle(self.take_all()[1:])
        self.compact()
        self.fill(1)
        stored_ms = self.broker.scheduler.now_ms()
        self.advance(1)
        page = self.look("/api/trace", key="gone")
        self.assertEqual((page["items"], page["cursor"], page["whole_since_ms"]), ([], None, stored_ms))
        self.assertEqual(self.story("kept"), [{"q": "in_flight"}])
