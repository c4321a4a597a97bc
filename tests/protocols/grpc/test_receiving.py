from qmesh.broker.groups.settings import GroupSettings
from qmesh.protocols.grpc.wire.codes import Code
from tests.protocols.grpc.harness import GrpcTestCase, bodies


def attempts(messages):
    return [each.system_properties.delivery_attempt for each in messages]


class SimpleConsumerTests(GrpcTestCase):
    def setUp(self):
        super().setUp()
        self.sdk.route()

    def test_a_poll_waits_for_a_message_or_for_its_time(self):
        first, second = self.sdk.poll(wait=20), self.sdk.poll(wait=20)
        self.sdk.send(b"a")
        self.assertEqual((bodies(first.messages), first.headers[b"grpc-status"], second.responses), ([b"a"], b"0", []))
        self.sdk.ack(*first.messages)
        self.advance(20)
        self.assert_status(second.responses[0], Code.MESSAGE_NOT_FOUND)

    def test_a_cancelled_poll_takes_nothing(self):
        self.sdk.poll(wait=20).cancel()
        self.sdk.send()
        self.assertEqual(attempts(self.sdk.receive()), [1])

    def test_an_acknowledgement_survives_a_crash_and_the_rest_comes_back(self):
        self.sdk.send(b"a"), self.sdk.send(b"b")
        done, other = self.sdk.receive()
        self.assert_status(self.sdk.ack(done))
        self.crash()
        self.advance(10)
        self.assertEqual(bodies(self.sdk.receive()), [other.body])

    def test_a_stale_or_forged_handle_acknowledges_nothing(self):
        self.sdk.send(b"a"), self.sdk.send(b"b")
        stale, forged = self.sdk.receive()
        forged.system_properties.receipt_handle += "0"
        self.assert_status(self.sdk.ack(forged), Code.INVALID_RECEIPT_HANDLE)
        self.advance(10)
        again = self.sdk.receive()
        response = self.sdk.ack(stale, again[0])
        self.assert_status(response, Code.MULTIPLE_RESULTS)
        self.assertEqual([each.status.code for each in response.entries], [Code.INVALID_RECEIPT_HANDLE, Code.OK])
        self.advance(10)
        self.assertEqual(bodies(self.sdk.receive()), [again[1].body])

    def test_a_change_of_invisibility_replaces_the_handle(self):
        self.sdk.send()
        [got] = self.sdk.receive()
        handle = self.sdk.hide(got, 30).receipt_handle
        self.assert_status(self.sdk.ack(got), Code.INVALID_RECEIPT_HANDLE)
        self.advance(29)
        self.assertEqual(self.sdk.receive(), [])
        got.system_properties.receipt_handle = handle
        self.assert_status(self.sdk.ack(got))

    def test_spent_and_forwarded_messages_become_dead_letters(self):
        self.broker.groups.declare(GroupSettings("g", retry_max_times=1))
        self.sdk.send(b"forwarded")
        self.assert_status(self.sdk.settle("ForwardMessageToDeadLetterQueue", *self.sdk.receive()))
        self.sdk.send(b"spent")
        for expected in ([1], [2], []):
            self.assertEqual(attempts(self.sdk.receive()), expected)
            self.advance(10)
        letters = self.sdk.receive(topic="%DLQ%g", group="operator")
        self.assertEqual(bodies(letters), [b"forwarded", b"spent"])
        self.assertEqual(letters[0].system_properties.dead_letter_queue.topic, "t")

    def test_filters_choose_by_tag_and_by_property(self):
        self.sdk.send(b"a", tag="a", properties={"n": "1"}), self.sdk.send(b"b", tag="b", properties={"n": "2"})
        self.assertEqual(bodies(self.sdk.receive(expression="a || c")), [b"a"])
        by_sql = self.sdk.receive(group="sql", filter_expression={"type": 2, "expression": "n > 1"})
        self.assertEqual(bodies(by_sql), [b"b"])

    def test_refusals_have_their_code_and_cause(self):
        for fields, code, cause in [
            ({"topic": "missing"}, Code.TOPIC_NOT_FOUND, "missing"),
            ({"group": "a b"}, Code.ILLEGAL_CONSUMER_GROUP, "a b"),
            ({"invisible": 0}, Code.ILLEGAL_INVISIBLE_TIME, "12 hours"),
            ({"count": 0}, Code.BAD_REQUEST, "at least one"),
            ({"filter_expression": {"type": 2, "expression": "n >"}}, Code.ILLEGAL_FILTER_EXPRESSION, ""),
        ]:
            self.assert_status(self.sdk.poll(**fields).responses[0], code, cause)

    def test_any_group_gets_a_message_group_in_order_while_other_messages_pass(self):
        for body in (b"a1", b"a2", b"b1"):
            self.sdk.send(body, message_group=body[:1].decode())
        for _ in range(8):
            self.sdk.send(b"plain")
        got = {each.body: each for each in self.sdk.receive()}
        self.assertCountEqual(got, [b"a1", b"b1", b"plain"])
        self.assertEqual(self.broker.traffic.delivered, 10)
        self.assertEqual(self.sdk.receive(), [])
        self.sdk.ack(got[b"a1"])
        self.assertEqual(bodies(self.sdk.receive()), [b"a2"])


class PushConsumerTests(GrpcTestCase):
    def setUp(self):
        super().setUp()
        self.sdk.send()
        self.pusher = self.dial()

    def test_a_message_stays_invisible_while_its_consumer_lives(self):
        [got] = self.pusher.receive(auto_renew=True)
        self.live(300, self.pusher)
        self.assertEqual(self.sdk.receive(), [])
        self.assert_status(self.pusher.ack(got))

    def test_it_returns_a_second_after_its_consumer_has_gone(self):
        self.pusher.receive(auto_renew=True)
        self.pusher.channel.finish()
        self.advance(1.01)
        self.assertEqual(attempts(self.sdk.receive()), [2])

    def test_it_returns_when_its_consumer_falls_silent(self):
        self.pusher.receive(auto_renew=True)
        self.live(130)
        self.assertEqual(attempts(self.sdk.receive()), [2])

    def test_a_repeated_attempt_gets_the_answer_that_was_lost(self):
        for attempt_id, expected in [("x", [1]), ("x", [2]), ("y", [])]:
            self.assertEqual(attempts(self.pusher.receive(auto_renew=True, attempt_id=attempt_id)), expected)

    def test_a_failure_with_no_delay_waits_as_the_policy_says(self):
        policy = self.pusher.subscribe().responses[0].settings.backoff_policy
        self.assertEqual((policy.max_attempts, policy.customized_backoff.next[0].seconds), (17, 1))
        self.pusher.hide(*self.pusher.receive(auto_renew=True), 0)
        self.assertEqual(self.sdk.receive(), [])
        self.advance(1.01)
        self.assertEqual(attempts(self.sdk.receive()), [2])

    def test_remoting_tools_see_the_members(self):
        self.pusher.subscribe()
        self.live(200, self.pusher)
        self.assertEqual(self.connect().members(), [self.pusher.id])
        self.pusher.ask("NotifyClientTermination")
        self.assertEqual(self.broker.groups.members.consumers("g"), [])
