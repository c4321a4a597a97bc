from tests.admin.harness import HttpTestCase

STREAM = "/api/queues/%2F/s"
ARGUMENTS = {"x-queue-type": "stream", "x-max-age": "7D"}


class StreamTests(HttpTestCase):
    def setUp(self):
        super().setUp()
        self.ask("PUT", STREAM, {"durable": True, "arguments": ARGUMENTS})
        self.put_message("", "s")
        self.put_message("", "s")

    def test_it_is_described_browsed_and_tailed(self):
        described = self.get(STREAM)
        self.assertEqual((described["type"], described["messages"], described["messages_ready"]), ("stream", 2, 2))
        for ending in ("/messages", "/tail"):
            items = self.get(STREAM + ending)["items"]
            self.assertEqual([(each["offset"], each["state"]) for each in items], [(0, "kept"), (1, "kept")])
        self.assertEqual([each["offset"] for each in self.get(STREAM + "/messages?offset=1")["items"]], [1])
        (usage,) = self.get("/api/disk")["items"]
        self.assertEqual((usage["name"], usage["queue_type"], usage["messages"]), ("s", "stream", 2))

    def test_nothing_can_be_taken_out(self):
        self.assertIn("not supported", self.ask("DELETE", STREAM + "/contents", status=400)["reason"])
        self.assertIn(
            "not supported", self.ask("POST", STREAM + "/get", {"ackmode": "ack_requeue_false"}, 400)["reason"]
        )
        self.assertEqual(self.get(STREAM)["messages"], 2)

    def test_definitions_carry_it(self):
        definitions = self.get("/api/definitions")
        self.ask("DELETE", STREAM)
        self.ask("POST", "/api/definitions", definitions)
        self.assertEqual((self.get(STREAM)["type"], self.get(STREAM)["arguments"]), ("stream", ARGUMENTS))
