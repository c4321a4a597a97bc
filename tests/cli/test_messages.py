import json
from unittest import mock

from qmesh import PullConsumer, PushConsumer
from qmesh.broker import BlockedError
from qmesh.cli import messages
from qmesh.client import Reject
from tests.cli.harness import CliTestCase


class MessageTestCase(CliTestCase):
    def setUp(self):
        super().setUp()
        self.start()
        self.qmesh("queue create jobs --argument x-dead-letter-exchange= --argument x-dead-letter-routing-key=dlq")
        self.qmesh("queue create dlq")
        self.qmesh("topic create orders --partitions 1")
        self.amqp = self.channel()

    def reject(self, *bodies):
        for body in bodies:
            self.qmesh("send queue jobs", body)
            self.amqp.basic_reject(self.amqp.basic_get("jobs")[0].delivery_tag, requeue=False)
        self.wait_for(lambda: len(self.json("dead list queue dlq")) == len(bodies))


class SendAndTailTests(MessageTestCase):
    def test_a_body_arrives_byte_for_byte(self):
        (file := self.make_folder() / "body").write_bytes(b"\0\xfe")
        sent = self.json("send queue jobs --header colour=r=d", "grüß")
        self.qmesh("send queue jobs", input=b"\xff\r\n")
        self.qmesh("send queue jobs --file", file)
        self.qmesh("send queue jobs", "")
        got = [self.amqp.basic_get("jobs", auto_ack=True) for _ in range(4)]
        self.assertEqual([body for *_, body in got], ["grüß".encode(), b"\xff\r\n", b"\0\xfe", b""])
        first = got[0][1]
        self.assertEqual((first.message_id, first.delivery_mode), (sent["message_id"], 2))
        self.assertEqual(first.headers, {"colour": "r=d"})

    def test_the_largest_body(self):
        self.qmesh("send queue jobs", input=bytes(messages.BODY_BYTES_MAX))
        self.fails(2, "over 16 MiB", "send queue jobs", input=bytes(messages.BODY_BYTES_MAX + 1))

    def test_to_a_topic(self):
        self.qmesh("send topic orders paid --tag eu --key o-17 --header cents=5")
        with PullConsumer(self.broker.rocketmq_url, group="g", topics={"orders": "*"}) as consumer:
            [got] = consumer.poll(30)
        self.assertEqual((got.body, got.tag, list(got.keys), got.properties["cents"]), (b"paid", "eu", ["o-17"], "5"))

    def test_a_message_that_would_be_lost_or_early_fails(self):
        self.fails(1, "there is no queue 'job'", "send queue job a")
        self.fails(1, "no binding", "send exchange amq.direct a --key k")
        self.fails(1, "would not wait", "send exchange amq.direct a --delay 1h")
        self.fails(2, "--delay has no meaning", "send queue jobs a --delay 1h")

    def test_tail_consumes_nothing(self):
        self.assertEqual(self.qmesh("tail queue jobs").stderr, "No messages.\n")
        for body in (b"one", b"twenty-two", b"\xff"):
            self.qmesh("send queue jobs", input=body)
        shown = self.qmesh("tail queue jobs -n 2 --body-bytes 6").stdout
        self.assertRegex(shown, r"\A.*waiting +\[jobs\] twenty… \(10 bytes\)\n.*base64:/w==\n\Z")
        method, _, body = self.amqp.basic_get("jobs")
        self.assertEqual((body, method.redelivered, method.message_count), (b"one", False, 2))

    def test_tail_shows_the_offsets_of_a_stream(self):
        self.amqp.queue_declare("events", durable=True, arguments={"x-queue-type": "stream"})
        for body in (b"one", b"two"):
            self.qmesh("send queue events", input=body)
        self.assertRegex(self.qmesh("tail queue events -n 1").stdout, r"\A.*  1  \[events\] two\n\Z")

    def test_follow_shows_each_new_message_once(self):
        arrivals = ["c", "b"]

        def pause(_):
            if not arrivals:
                raise KeyboardInterrupt
            self.amqp.basic_publish("qmesh.topic.orders", "", arrivals.pop())

        self.qmesh("send topic orders a")
        with mock.patch.object(messages, "time", sleep=pause):
            lines = self.qmesh("tail topic orders -f --json", status=130).stdout.splitlines()
        self.assertEqual([json.loads(line)["body"] for line in lines], ["a", "b", "c"])


class WaitingTests(MessageTestCase):
    def test_dead_letters_of_a_queue(self):
        self.assertEqual(self.qmesh("dead list").stderr, "No dead letters.\n")
        self.reject("a", "b", "c")
        self.assertEqual(self.rows("dead list"), [["queue", "dlq", "/", "3"]])
        [_, row] = self.rows("dead list queue dlq --limit 2")
        self.assertEqual(row[3:], ["queue", "jobs", "rejected", "b"])
        self.qmesh("dead replay queue dlq --position", row[0])
        self.fails(2, "either --position or --all", "dead replay queue dlq")
        self.fails(2, "--yes", "dead replay queue dlq --all")
        self.assertEqual(self.json("dead replay queue dlq --all -y")["replayed"], 2)
        self.assertEqual([self.amqp.basic_get("jobs")[2] for _ in range(3)], [b"b", b"a", b"c"])

    def test_letters_that_cannot_go_back_stay(self):
        self.reject("a")
        self.qmesh("queue delete jobs -y")
        self.assertRegex(self.qmesh("dead replay queue dlq --all -y", status=1).stdout, "and left 1:\n.*jobs")
        self.assertEqual(len(self.json("dead list queue dlq")), 1)

    def test_a_replay_that_is_stopped_says_how_many_went(self):
        self.reject("a", "b", "c")
        self.patch(self.broker.core.alarm, "check", mock.Mock(side_effect=[None, None, *[BlockedError("full")] * 2]))
        self.fails(5, "after replaying 2 dead letters: full", "dead replay queue dlq --all -y")

    def test_dead_letters_of_a_group(self):
        tries = []

        def handle(message):
            tries.append(message.body)
            if len(tries) == 1:
                raise Reject("no")

        self.qmesh("send topic orders a --key o-17")
        with PushConsumer(self.broker.rocketmq_url, group="billing", topics={"orders": "*"}, handler=handle):
            self.wait_for(lambda: self.json("dead list"))
            self.assertEqual([letter["body"] for letter in self.json("dead list group billing")], ["a"])
            self.assertIn("group 'billing': dead-lettered", self.qmesh("trace o-17").stdout)
            self.qmesh("dead replay group billing --all -y")
            self.wait_for(lambda: tries == [b"a", b"a"])

    def test_delayed_messages(self):
        self.amqp.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
        self.amqp.queue_bind("jobs", "later")
        self.qmesh("send topic orders second --delay 2h --key o-17")
        self.qmesh("send exchange later first --delay 1h")
        rows = self.rows("delayed list")
        self.assertEqual([row[3:] for row in rows], [["exchange", "'later'", "first"], ["topic", "'orders'", "second"]])
        self.assertRegex(self.qmesh("trace o-17").stdout, "delayed until .*, for topic 'orders'")
        self.fails(2, "--yes", "delayed cancel", rows[0][0])
        self.qmesh("delayed cancel -y", rows[0][0])
        self.qmesh("delayed cancel -y", rows[0][0], status=1)
        self.assertEqual([each["body"] for each in self.json("delayed list")], ["second"])


class TraceTests(MessageTestCase):
    def test_it_follows_a_message(self):
        key = self.json("send queue jobs resize")["message_id"]
        self.assertRegex(self.qmesh("trace", key).stdout, "(?s)Body +resize.*waiting: queue 'jobs'")
        tag = self.amqp.basic_get("jobs")[0].delivery_tag
        self.assertIn("in flight: queue 'jobs'", self.qmesh("trace", key).stdout)
        self.amqp.basic_reject(tag, requeue=False)
        self.wait_for(lambda: self.json("dead list"))
        story = "(?s)dead-lettered: queue 'jobs'.*Died +in queue 'jobs': rejected.*waiting: queue 'dlq'"
        self.assertRegex(self.qmesh("trace", key).stdout, story)

    def test_it_says_when_there_is_more_or_nothing(self):
        self.fails(1, "No message", "trace jobs")
        for body in "abc":
            self.qmesh("send queue jobs", body)
        found = self.json("trace jobs --limit 2")
        self.assertEqual(([each["body"] for each in found["items"]], found["more"]), (["b", "c"], True))
