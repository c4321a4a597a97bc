"""POP requests, and the assignments that tell a consumer to make them."""

from twisted.internet.defer import fail, succeed

from qmesh.broker.groups.settings import CustomizedRetryPolicy, GroupRetryPolicy, GroupSettings
from qmesh.protocols.rocketmq.server.popping import BATCH_ACKS_MAX
from qmesh.protocols.rocketmq.wire.bodies import (
    Assignments,
    BatchAck,
    BatchAcks,
    QueryAssignment,
    QueueData,
    RequestMode,
)
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.records import decode_records
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of

GROUP = {"consumerGroup": "g", "topic": "t"}


def pop_fields(**fields):
    return GROUP | {"queueId": -1, "maxMsgNums": 32, "invisibleTime": 60_000} | fields


def handle_of(record, answer):
    """The fields that name one delivery, from the answer to the pop or to a change of invisibility."""
    lease = " ".join(answer.fields[name] for name in ("popTime", "invisibleTime", "reviveQid"))
    quoted = f"{record.queue_offset} {lease} 0 broker-a {record.queue_id} {record.queue_offset}"
    return GROUP | {"queueId": record.queue_id, "offset": record.queue_offset, "extraInfo": quoted}


class PoppingTests(FrontTestCase):
    max_reconsume_times = -1

    def pop(self, **fields):
        asked = self.client.start(Request.POP_MESSAGE, **pop_fields(**fields))
        for question in self.client.requests(Request.GET_CONSUMER_RUNNING_INFO):
            info = b'{"mqTable":{{"queueId":0}:{}},"properties":{"maxReconsumeTimes":"%d"}}' % self.max_reconsume_times
            self.client.write(question.reply(body=info))
        self.answer = self.client.response(asked)
        return decode_records(self.answer.body)

    def change(self, record, invisible_ms):
        handle = handle_of(record, self.answer)
        return self.client.ask(Request.CHANGE_MESSAGE_INVISIBLETIME, invisibleTime=invisible_ms, **handle)

    def dead_letters(self):
        return bodies_of(self.client.records(topic="%DLQ%g", group="reader"))

    def test_the_answer_lists_each_queues_offsets_and_what_is_left(self):
        self.fill(3)
        self.client.send(e=2)
        self.pop(queueId=0, maxMsgNums=1)
        self.assertEqual(self.answer.fields["restNum"], "2")
        self.assertEqual(bodies_of(self.pop()), [b"1", b"2", b"hello"])
        info = [self.answer.fields[name] for name in ("startOffsetInfo", "msgOffsetInfo", "restNum")]
        self.assertEqual(info, ["0 0 1;0 2 0", "0 0 1,2;0 2 0", "0"])
        self.assertEqual((self.pop(), self.answer.code), ([], Response.POLLING_TIMEOUT))

    def test_a_stale_or_forged_handle_acknowledges_nothing(self):
        self.fill(1)
        (record,) = self.pop()
        stale, good = handle_of(record, self.answer), handle_of(record, self.change(record, 5000))
        forged = [good | {"extraInfo": text} for text in ("", "0 0 0 0 0", "0 0 0 -1 0", "0 0 0 ² 0", "9" * 9000)]
        for handle in stale, *forged, good | {"offset": 2**62}, good | {"queueId": -1}, good | {"consumerGroup": "h"}:
            self.assert_refused(self.client.ask(Request.ACK_MESSAGE, **handle), Response.NO_MESSAGE, "handle")
        self.assert_refused(self.change(record, 0), Response.NO_MESSAGE, "handle")
        self.assertEqual([self.client.ask(Request.ACK_MESSAGE, **good).code for _ in range(2)], [0, 208])

    def test_a_batch_acknowledges_the_offsets_of_its_bits(self):
        self.fill(10)
        self.pop()
        token = int(self.answer.fields["reviveQid"])
        batch = BatchAcks([BatchAck("g", "t", 0, 1, token, bytes([0b11111101, 1]))])
        self.assertEqual(self.client.ask(Request.BATCH_ACK_MESSAGE, batch).code, 0)
        too_many = BatchAcks([BatchAck("g", "t", 0, 0, token, b"\xff" * BATCH_ACKS_MAX)])
        self.assert_refused(self.client.ask(Request.BATCH_ACK_MESSAGE, too_many), 1, "split it")
        self.advance(60)
        self.assertEqual([(each.body, each.reconsume_times) for each in self.pop()], [(b"0", 1), (b"2", 1)])

    def test_a_pop_and_a_notification_wait_for_a_message(self):
        self.client.update_topic()
        popping = self.client.start(Request.POP_MESSAGE, **pop_fields(pollTime=9000))
        asking = self.client.start(Request.NOTIFICATION, consumerGroup="h", topic="t", queueId=-1, pollTime=9000)
        self.assertEqual([self.client.response(each) for each in (popping, asking)], [None, None])
        self.fill(1)
        self.assertEqual(bodies_of(decode_records(self.client.response(popping).body)), [b"0"])
        self.assertEqual(self.client.response(asking).fields, {"hasMsg": "true"})

    def test_a_forwarded_message_comes_without_the_handle_of_its_earlier_delivery(self):
        self.fill(1, POP_CK="0 1 2 3 0 broker-a 0 0", color="red")
        (record,) = self.pop()
        self.assertEqual((record.properties.get("POP_CK"), record.properties["color"]), (None, "red"))

    def test_a_push_consumers_failures_follow_the_groups_retry_policy_and_end_as_a_dead_letter(self):
        policy = GroupRetryPolicy(customized_retry_policy=CustomizedRetryPolicy((2000, 7000)))
        settings = GroupSettings("g", retry_max_times=2, group_retry_policy=policy)
        self.client.ask(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, settings)
        self.restart()
        self.fill(1)
        self.client.join(t="*")
        for seconds in 2, 7:
            self.change(*self.pop(), 600_000)
            self.advance(seconds - 0.1)
            self.assertEqual(self.pop(), [])
            self.advance(0.1)
        self.change(*self.pop(), 600_000)
        self.assertEqual((self.pop(), self.dead_letters()), ([], [b"0"]))

    def fail_to_the_end(self):
        self.fill(1)
        self.client.join(t="*")
        counts = []
        while records := self.pop():
            counts.append(records[0].reconsume_times)
            self.change(*records, 0)
        return counts

    def test_a_push_consumer_is_never_shown_the_count_at_which_it_would_drop_a_message(self):
        self.assertEqual((self.fail_to_the_end(), self.dead_letters()), ([*range(16), 15], [b"0"]))

    def test_a_push_consumers_own_limit_ends_in_a_dead_letter(self):
        for self.max_reconsume_times, counts in (3, [0, 1, 2, 2]), (1, [0, 0]):
            self.assertEqual(self.fail_to_the_end(), counts)
            self.client.ask(Request.UNREGISTER_CLIENT, clientID=self.client.id, consumerGroup="g")
        self.assertEqual(len(self.dead_letters()), 2)

    def test_a_push_consumer_that_does_not_tell_its_limit_waits_only_once(self):
        self.fill(2)
        self.client.join(t="*")
        asked = self.client.start(Request.POP_MESSAGE, **pop_fields(maxMsgNums=1))
        self.advance(5)
        self.assertEqual(bodies_of(decode_records(self.client.response(asked).body)), [b"0"])
        self.assertEqual(self.client.ask(Request.POP_MESSAGE, **pop_fields()).code, 0)

    def test_bad_requests_are_refused_with_their_cause(self):
        self.fill(1)
        for fields, code, cause in (
            ({"maxMsgNums": "many"}, 1, "maxMsgNums"),
            ({"maxMsgNums": 0}, 1, "at least one"),
            ({"invisibleTime": -1}, 1, "invisible for"),
            ({"queueId": 4}, 17, "no queue 4"),
            ({"topic": "missing"}, 17, "missing"),
            ({"expType": "SQL92", "exp": "a >"}, 23, "a >"),
        ):
            self.assert_refused(self.client.ask(Request.POP_MESSAGE, **pop_fields(**fields)), code, cause)


class AssignmentTests(FrontTestCase):
    def setUp(self):
        super().setUp()
        self.client.update_topic(queues=2)
        self.a, self.b = self.connect(client_id="a"), self.connect(client_id="b")
        self.a.join(t="*")
        self.b.join(t="*")

    def assigned(self, client, topic="t", **fields):
        answer = client.ask(Request.QUERY_ASSIGNMENT, QueryAssignment(topic, "g", client.id, **fields))
        found = decode_body(answer.body, Assignments).message_queue_assignments
        return [(each.mode, each.message_queue.broker_name, each.message_queue.queue_id) for each in found]

    def set_mode(self, mode, topic="t"):
        return self.client.ask(Request.SET_MESSAGE_REQUEST_MODE, RequestMode(topic, "g", mode))

    def test_members_divide_the_queues_until_the_mode_is_pop(self):
        self.assertEqual(self.assigned(self.b), [("PULL", "broker-a", 1)])
        self.a.requests(Request.NOTIFY_CONSUMER_IDS_CHANGED)
        self.set_mode("POP")
        self.assertEqual(len(self.a.requests(Request.NOTIFY_CONSUMER_IDS_CHANGED)), 1)
        self.assertEqual([self.assigned(each) for each in (self.a, self.b)], [[("POP", "broker-a", -1)]] * 2)
        self.assertEqual(self.assigned(self.a, "%RETRY%g"), [("PULL", "broker-a", 0)])
        self.assertEqual(len(self.assigned(self.a, message_model="BROADCASTING")), 2)
        self.assert_refused(self.set_mode("POP", "%RETRY%g"), 1, "always pulled")

    def test_the_mode_outlives_a_crash_but_not_its_topic(self):
        self.set_mode("POP")
        self.crash()
        self.client.join(t="*")
        self.assertEqual(self.assigned(self.client), [("POP", "broker-a", -1)])
        self.client.ask(Request.DELETE_TOPIC_IN_BROKER, topic="t")
        self.client.update_topic(queues=1)
        self.assertEqual(self.assigned(self.client), [("PULL", "broker-a", 0)])

    def test_the_answer_covers_the_other_brokers_or_is_refused(self):
        self.server.queue_finders.append(lambda topic: succeed([QueueData("broker-b", 2, 2, 6)]))
        self.assertEqual(self.assigned(self.b), [("PULL", "broker-b", 0), ("PULL", "broker-b", 1)])
        self.set_mode("POP")
        self.assertEqual(sorted(self.assigned(self.b)), [("POP", "broker-a", -1), ("POP", "broker-b", -1)])
        self.server.queue_finders.append(lambda topic: fail(Refusal(1, "no name server")))
        self.assert_refused(self.a.ask(Request.QUERY_ASSIGNMENT, QueryAssignment("t", "g", "a")), 1, "no name server")
