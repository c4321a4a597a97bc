from qmesh.protocols.rocketmq.wire.codes import PullFlag, Response
from tests.admin.harness import HttpTestCase
from tests.admin.inspection.harness import InspectionTestCase, bodies
from tests.protocols.rocketmq.harness import TRACING

TOPIC, RESET = "/api/topics/t", "/api/groups/g/reset"


class TopicTests(InspectionTestCase):
    def test_a_change_keeps_what_it_leaves_out(self):
        self.ask("PUT", TOPIC, {"age_ms_max": 5000}, status=201)
        self.client.update_topic(perm=4)
        self.ask("PUT", TOPIC, {"partitions": 6, "bytes_max": 100}, status=204)
        self.restart()
        shown, config = self.get(TOPIC), self.rocketmq.topic_config("t")
        self.assertEqual((shown["partitions"], shown["age_ms_max"], shown["bytes_max"]), (6, 5000, 100))
        self.assertEqual((config.write_queue_nums, config.perm), (6, 4))
        self.ask("PUT", TOPIC, {"age_ms_max": None})
        self.assertIsNone(self.get(TOPIC)["age_ms_max"])

    def test_send_purge_delete(self):
        self.ask("PUT", TOPIC, {"partitions": 2})
        wanted = {"body": "/w==", "encoding": "base64", "tag": "red", "keys": ["a", "b"], "properties": {"x": "y"}}
        sent = self.ask("POST", f"{TOPIC}/send", wanted)
        self.assertEqual(self.ask("POST", f"{TOPIC}/send", {"body": "next"})["partition"], 1)
        [record] = self.client.records(expression="red")
        self.assertEqual((record.body, record.position), (b"\xff", sent["position"]))
        properties = {"x": "y", "TAGS": "red", "KEYS": "a b", "UNIQ_KEY": sent["message_id"]}
        self.assertEqual(record.properties, properties | TRACING)
        self.assertEqual(self.ask("DELETE", f"{TOPIC}/contents"), {"purged": 2})
        self.crash()
        self.assertEqual([self.get(TOPIC)[name] for name in ("messages", "published")], [0, 2])
        self.ask("DELETE", TOPIC)
        self.ask("DELETE", TOPIC, status=404)

    def test_refusals_change_nothing(self):
        for path, body in [("/api/topics/a%20b", {}), (TOPIC, {"partitions": 10**6}), (TOPIC, {"partition": 2})]:
            self.ask("PUT", path, body, status=400)
        self.ask("POST", f"{TOPIC}/send", {"body": "x"}, status=404)
        self.ask("PUT", TOPIC)
        self.ask("POST", f"{TOPIC}/send", {"body": "x", "partition": 4}, status=404)
        for wrong in {"body": ""}, {"encoding": "base64"}, {"keys": ["a b"]}, {"tag": "\x01"}, {"delay_ms": 10**15}:
            self.ask("POST", f"{TOPIC}/send", {"body": "x"} | wrong, status=400)
        self.assertEqual([(each["name"], each["messages"]) for each in self.all_of("/api/topics")], [("t", 0)])

    def test_lists_are_paged_and_show_only_what_the_user_may_see(self):
        for name in "c", "a1", "b", "a2":
            self.ask("PUT", f"/api/topics/{name}")
            self.client.join(name, c="*")
        self.add_user("ann", read=r"^qmesh\.(topic|group)\.a")

        def names(path, **query):
            return [each["name"] for each in self.all_of(path, limit=1, **query)]

        self.assertEqual(names("/api/groups"), ["a1", "a2", "b", "c"])
        self.assertEqual(names("/api/groups", name="A"), ["a1", "a2"])
        self.assertEqual(names("/api/topics", user="ann"), ["%RETRY%a1", "%RETRY%a2", "a1", "a2"])
        self.assertEqual([each["topics"] for each in self.all_of("/api/groups", user="ann")], [[], []])


class WithoutRocketMQTests(HttpTestCase):
    def test_topics_work_all_the_same(self):
        self.ask("PUT", TOPIC)
        self.ask("POST", f"{TOPIC}/send", {"body": "one"})
        self.put_message("qmesh.topic.t", "tag", b"two")
        self.assertEqual(bodies(self.get(f"{TOPIC}/tail")["items"]), ["one", "two"])


class GroupTests(InspectionTestCase):
    def setUp(self):
        super().setUp()
        self.client.update_topic(queues=1)
        for number in range(5):
            self.client.send(b"%d" % number)
            self.advance(1)

    def test_lag_and_members(self):
        self.client.join(t="red")
        self.assertEqual(self.get("/api/groups/g")["lag"], 5)
        self.client.commit(2)
        self.rocketmq_client().join(t="blue")
        group = self.get("/api/groups/g")
        offsets = {"topic": "t", "partition": 0, "committed": 2, "end": 5, "lag": 3, "unacknowledged": 0}
        self.assertEqual(group["offsets"], [offsets])
        self.assertEqual([each["subscriptions"] for each in group["clients"]], [{"t": "red"}, {"t": "blue"}])
        self.assertEqual([each["standing_by"] is None for each in group["clients"]], [True, False])
        self.assertEqual(self.get(TOPIC)["lags"], [{"group": "g", "lag": 3}])
        self.get("/api/groups/none", status=404)

    def test_reset_is_durable(self):
        self.client.commit(4)
        for target, offset in ("earliest", 0), ("latest", 5), (self.broker.scheduler.now_ms() - 3500, 2):
            self.assertEqual(self.ask("POST", RESET, {"topic": "t", "to": target})["offsets"][0]["after"], offset)
            self.crash()
            self.assertEqual(self.client.committed(), offset)

    def test_reset_moves_a_running_member(self):
        self.client.join(t="*")
        self.client.commit(5)
        waiting = self.client.start_pull(self.client.committed(), flags=PullFlag.SUSPEND)
        moved = self.ask("POST", RESET, {"topic": "t", "to": "earliest"})
        self.assertEqual(moved, {"offsets": [{"partition": 0, "before": 5, "after": 0}], "members": 1})
        answer = self.client.response(waiting)
        self.assertEqual((answer.code, answer.fields["nextBeginOffset"]), (Response.PULL_OFFSET_MOVED, "0"))

    def test_reset_is_refused_where_it_would_do_nothing(self):
        self.ask("POST", RESET, {"topic": "t", "to": "earliest"}, status=404)
        self.client.join(model="BROADCASTING", t="*")
        self.assertIn("broadcast", self.ask("POST", RESET, {"topic": "t", "to": "earliest"}, status=400)["reason"])
        self.ask("POST", RESET, {"topic": "t", "to": "soon"}, status=400)

    def test_reset_needs_the_topic_too(self):
        self.client.commit(4)
        self.add_user("ann", read=r"^qmesh\.group\.g$")
        self.ask("POST", RESET, {"topic": "t", "to": "earliest"}, status=401, user="ann")
