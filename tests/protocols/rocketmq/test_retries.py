from qmesh.protocols.rocketmq.server.payload import NEW_PROPERTIES_BYTES_MAX
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX, MAGIC
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of


class RetryTests(FrontTestCase):
    def send_back(self, position, group="g", **fields):
        return self.client.ask(
            Request.CONSUMER_SEND_MSG_BACK, group=group, offset=position, **{"delayLevel": 0} | fields
        )

    def fail_until_dead(self, topic="t", group="g", delays=(10, 30)):
        """Fail the topic's message three times, checking each back-off, and return the dead letter."""
        [record] = self.client.records(topic=topic, group=group)
        for offset, seconds in enumerate(delays):
            self.assertEqual(self.send_back(record.position, group, maxReconsumeTimes=2).code, 0)
            self.advance(seconds - 0.1)
            self.assertEqual(self.client.records(offset, f"%RETRY%{group}", group), [])
            self.advance(0.2)
            [record] = self.client.records(offset, f"%RETRY%{group}", group)
            self.assertEqual((record.reconsume_times, record.properties["RETRY_TOPIC"]), (offset + 1, topic))
        self.assertEqual(self.send_back(record.position, group, maxReconsumeTimes=2).code, 0)
        [dead] = self.client.records(0, f"%DLQ%{group}", group)
        return dead

    def test_a_message_backs_off_and_ends_as_a_dead_letter(self):
        sent = self.client.send(b"poison", {"TAGS": "a"})
        dead = self.fail_until_dead()
        self.assertEqual((dead.topic, dead.body, dead.reconsume_times), ("%DLQ%g", b"poison", 3))
        self.assertEqual((dead.properties["TAGS"], dead.properties["ORIGIN_MESSAGE_ID"]), ("a", sent.fields["msgId"]))

    def test_a_consumer_at_its_quota_gives_messages_back_up_to_twice_the_limit(self):
        self.client.send(bytes(1000))
        [record] = self.client.records()
        self.broker.virtual_host("/").set_limits({"max-stored-bytes": 1000})
        self.assert_refused(self.client.send(b"more"), 1, "stored bytes limit")
        self.assertEqual(self.client.send(b"again", topic="%RETRY%g").code, 0)
        self.assertEqual(self.send_back(record.position).code, 0)
        self.assert_refused(self.send_back(record.position), 1, "stored bytes limit")

    def test_what_is_sent_back_counts_for_its_user(self):
        self.client.send(bytes(1000))
        [record] = self.client.records()
        self.broker.quotas.of("user", "guest").set_limits({"max-stored-bytes": 1000})
        self.assertEqual([self.send_back(record.position, delayLevel=-1).code for _ in range(3)], [0, 0, 1])

    def test_a_groups_retry_policy_is_kept_and_followed(self):
        policy = {"type": "EXPONENTIAL", "exponentialRetryPolicy": {"initial": 2000, "max": 5000, "multiplier": 3}}
        self.client.ask(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, {"groupName": "g", "groupRetryPolicy": policy})
        self.restart()
        self.assertIn(b'"initial":2000', self.client.ask(Request.GET_SUBSCRIPTIONGROUP_CONFIG, group="g").body)
        self.fill(1)
        self.fail_until_dead(delays=(2, 5))

    def test_a_body_that_will_not_decompress_is_retried_and_dead_lettered_as_it_is(self):
        self.client.send(b"not zlib", f=1)
        dead = self.fail_until_dead()
        self.assertEqual((dead.body, dead.sys_flag), (b"not zlib", 1))

    def test_nothing_of_a_deleted_topic_reaches_a_new_one_of_its_name(self):
        self.fill(2)
        self.client.send(b"delayed", {"TIMER_DELAY_SEC": "20"})
        for record, level in zip(self.client.records(), (1, 4), strict=True):
            self.send_back(record.position, delayLevel=level)
        self.advance(2)  # One retry is in the group's topic, and the other still waits.
        self.client.ask(Request.DELETE_TOPIC_IN_BROKER, topic="t")
        self.client.send(b"new", {"TIMER_DELAY_SEC": "20"})
        self.advance(11)  # Retention must keep its record of the deletion.
        self.crash()
        self.advance(30)
        self.assertEqual((bodies_of(self.client.records()), self.client.records(topic="%RETRY%g")), ([b"new"], []))

    def test_the_largest_message_is_retried_and_dead_lettered(self):
        self.client = self.connect("::1")
        padding = NEW_PROPERTIES_BYTES_MAX - len("UNIQ_KEY.u.pad..CLUSTER.DefaultCluster.")
        properties = {"UNIQ_KEY": "u", "pad": "x" * padding}
        self.assertEqual(self.client.send(bytes(BODY_BYTES_MAX), properties, "t" * 127).code, 0)
        self.assertEqual(len(self.fail_until_dead("t" * 127).body), BODY_BYTES_MAX)

    def test_the_longest_group_name_gets_records_that_every_client_can_read(self):
        self.client.send()
        group = "g" * 255
        self.assertEqual(self.fail_until_dead(group=group).topic, "t")
        self.assertEqual(self.client.pull(0, f"%RETRY%{group}", group).body[4:8], MAGIC.to_bytes(4))

    def test_a_consumer_may_send_its_own_retries(self):
        self.client.send(b"again", {"TIMER_DELAY_MS": "500"}, "%RETRY%g", j=2, l=2)
        self.client.send(b"spent", {"TIMER_DELAY_MS": "500"}, "%RETRY%g", j=3, l=2)
        self.assertEqual(self.client.records(topic="%RETRY%g"), [])
        self.assertEqual(self.client.records(topic="%DLQ%g")[0].body, b"spent")
        self.advance(0.6)
        self.assertEqual(
            [(each.body, each.reconsume_times) for each in self.client.records(0, "%RETRY%g")], [(b"again", 2)]
        )

    def test_a_failure_is_not_answered_to_go_which_would_take_it_for_success(self):
        self.assert_refused(self.send_back(12345), 1, "no topic has a message at 12345")
        self.client.language = "GO"
        self.assertIsNone(self.send_back(12345))
