from qmesh.broker import requeue
from qmesh.broker.routing.publisher import PublishAddress
from tests.broker.harness import Consumer, CoreTestCase, message


class QuorumPriorityTests(CoreTestCase):
    def setUp(self):
        super().setUp()
        self.queue = self.declare(queue_type="quorum")

    def send(self, letters, key="q"):
        """A capital letter has high priority."""
        for letter in letters:
            self.publish(letter.encode(), key=key, priority=5 if letter.isupper() else 4)

    def assert_drains(self, letters, name="q"):
        self.assertEqual(b"".join(self.drain(name)).decode(), letters)

    def test_two_high_messages_go_for_each_normal_one(self):
        self.send("abcdABCDE")
        consumer = self.consume()
        self.assertEqual(b"".join(consumer.bodies), b"ABaCDbEcd")

    def test_a_normal_message_never_overtakes_a_high_one(self):
        self.send("ABCDaEFb")
        self.assert_drains("ABCDEaFb")

    def test_the_order_is_the_same_from_disk(self):
        for stop in self.restart, self.crash:
            self.send("ABCaDEFGbH")
            stop()
            self.assert_drains("ABCDEaFGbH")

    def test_the_two_heads_need_not_fit_in_memory_together(self):
        for letter in "abcdABCDEFG":
            self.publish(letter.encode() * 50_000, priority=5 * letter.isupper())
        self.restart(cache_bytes=20_000)
        self.assertEqual(bytes(body[0] for body in self.consume().bodies), b"ABaCDbEFcGd")

    def test_a_requeued_message_goes_first_and_takes_no_turn(self):
        self.send("ab")
        first = self.get()
        self.send("ABC")
        requeue([first])
        self.assert_drains("aAbBC")

    def test_a_batch_is_sorted_only_for_the_queues_that_have_the_two_priorities(self):
        self.exchange("x", "fanout")
        others = self.declare("classic"), self.declare("fifo", queue_type="quorum", max_priority=0)
        for queue in self.queue, *others:
            self.host.topology.bind("x", queue, "", {})
        address, batch = PublishAddress("x", ""), [message(bytes([letter])) for letter in b"abAcB"]
        batch[2].priority, batch[4].priority = 5, 255
        self.host.publish_many([(address, each) for each in batch], self.fail)
        self.assert_drains("ABabc")
        for queue in others:
            self.assert_drains("abAcB", queue.name)

    def test_a_queue_has_one_stream_until_its_first_high_message_and_none_once_deleted(self):
        before = len(self.broker.store.streams)
        self.send("ab")
        self.assertEqual(len(self.broker.store.streams), before)
        self.send("AB")
        self.restart()
        self.send("C")
        self.assertEqual(len(self.broker.store.streams), before + 1)
        self.host.delete_queue("q", None)
        self.assertEqual(len(self.broker.store.streams), before - 1)

    def test_high_messages_that_were_stored_in_the_one_stream_keep_their_places(self):
        old = [message(b"a"), message(b"Z")]
        old[1].priority = 9
        self.broker.store.append_all(self.queue.streams, old, 0)
        self.restart()
        self.send("bA")
        self.assert_drains("AaZb")

    def test_the_first_high_message_reaches_a_browser_and_counts_toward_the_quota(self):
        self.host.set_limits({"max-stored-bytes": 10**6})
        browser = Consumer(self.declare("other"))
        self.queue.browse(browser)
        self.send("aA")
        self.assertEqual(browser.bodies, [b"a", b"A"])
        self.assertEqual(self.host.quota.live_bytes, self.queue.stats().stored_bytes)
