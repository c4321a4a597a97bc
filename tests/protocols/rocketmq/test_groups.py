from qmesh.broker.groups.filter_handover import HANDOVERS
from qmesh.protocols.rocketmq.wire.bodies import LockedQueues, MessageQueue, QueueLocks
from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.records import decode_records
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of

CHANGED = Request.NOTIFY_CONSUMER_IDS_CHANGED


class MembershipTests(FrontTestCase):
    def test_members_are_told_of_each_change_and_of_nothing_else(self):
        one, two = self.client, self.connect()
        one.join(t="*")
        self.assertIn("%RETRY%g", self.server.topic_configs().topic_config_table)
        one.requests(CHANGED)
        for change, members in (
            (lambda: two.join(t="*"), [one.id, two.id]),
            (lambda: two.ask(Request.UNREGISTER_CLIENT, clientID=two.id, consumerGroup="g"), [one.id]),
            (lambda: two.join(t="*"), [one.id, two.id]),
            (two.channel.finish, [one.id]),
        ):
            change()
            one.join(t="*", version=5)
            self.assertEqual([each.fields for each in one.requests(CHANGED)], [{"consumerGroup": "g"}])
            self.assertEqual(one.members(), members)

    def test_a_member_without_heartbeats_expires(self):
        silent = self.connect()
        silent.join(t="*")
        for _ in range(5):
            self.client.join(t="*")
            self.assertEqual(len(silent.members()), 2)
            self.advance(26)
        self.assertEqual(self.client.members(), [self.client.id])

    def test_a_member_with_another_filter_stands_by_until_the_first_has_left(self):
        old, new = self.client, self.connect()
        self.fill(50, TAGS="a")
        self.fill(50, TAGS="b")
        self.assertIsNone(old.join(t="a").remark)
        self.assertIn("came first", new.join(t="b").remark)
        for part in (f"127.0.0.1:{old.port}", f"127.0.0.1:{new.port}", "'a'", "'b'"):
            self.assertIn(part, self.logged())
        self.assertEqual(new.members(), [old.id])
        self.assert_refused(new.pull(expression=None), 25, "came first")
        self.assertEqual(len(old.records(expression=None, maxMsgNums=100)), 50)
        new.requests(CHANGED)
        old.channel.finish()
        self.assertEqual((len(new.requests(CHANGED)), new.members()), (1, [new.id]))
        self.assertEqual(len(new.records(expression=None, maxMsgNums=100)), 50)

    def test_the_same_tags_in_another_order_and_broadcasts_are_no_conflict(self):
        self.client.join(t="a || b")
        self.assertIsNone(self.connect().join(t="b||a").remark)
        self.client.join("radio", "BROADCASTING", t="a")
        self.assertIsNone(self.connect().join("radio", "BROADCASTING", t="b").remark)

    def test_different_topics_are_reported_and_erase_no_subscription(self):
        self.fill(1)
        self.client.join(t="*")
        self.connect().join(other="*")
        self.assertIn("different topics", self.logged())
        self.assertEqual(len(self.client.records(expression=None)), 1)

    def test_a_shared_client_id_is_reported_and_a_reconnect_works(self):
        self.fill(1)
        stale, fresh = self.connect(client_id="same"), self.connect(client_id="same")
        stale.join(t="*")
        fresh.join(t="*")
        self.assertRegex(self.logged(), f"127.0.0.1:{fresh.port} has the same client id .* 127.0.0.1:{stale.port}")
        self.assertEqual(fresh.members(), ["same"])
        stale.channel.finish()
        self.assertEqual((fresh.members(), len(fresh.records(expression=None))), (["same"], 1))

    def test_a_filter_can_be_checked_first(self):
        body = {"subscriptionData": {"topic": "t", "subString": "a >", "expressionType": "SQL92"}}
        self.assert_refused(self.client.ask(Request.CHECK_CLIENT_CONFIG, body), 23, "can't be parsed")


class FilterChangeTests(FrontTestCase):
    def setUp(self):
        super().setUp()
        self.old, self.new = self.connect(), self.connect()
        self.old.join(t="a")
        self.new.join(t="a || b")
        self.send_both(range(50))

    def send_both(self, numbers):
        for number in numbers:
            for tag in "ab":
                self.client.send(f"{tag}{number}".encode(), {"TAGS": tag})

    def consume(self, member):
        """As a member that has just been given the queue."""
        offset, bodies = member.committed(), []
        while (response := member.pull(offset, expression=None)).code != 19:
            bodies += bodies_of(decode_records(response.body))
            offset = int(response.fields["nextBeginOffset"])
            member.commit(offset)
        return b" ".join(bodies).decode().split()

    def test_each_message_is_delivered_once_across_a_rolling_change(self):
        self.assertEqual(self.consume(self.old), [f"a{number}" for number in range(50)])
        self.send_both([50])
        self.assertEqual(self.consume(self.old), ["a50"])
        self.send_both([51])
        self.old.channel.finish()
        self.assertEqual(self.consume(self.new), [f"b{number}" for number in range(51)] + ["a51", "b51"])
        self.assertEqual(self.broker.topics.get("t").lag("g"), 0)
        self.assertEqual(self.broker.store.table(HANDOVERS), {})
        self.assertNotIn("passed over", self.logged())

    def test_the_place_is_kept_across_a_crash(self):
        self.consume(self.old)
        self.crash()
        old, new = self.connect(), self.connect()
        old.join(t="a")
        self.send_both([50])
        self.assertEqual(self.consume(old), ["a50"])
        old.channel.finish()
        new.join(t="a || b")
        self.assertEqual(self.consume(new), [f"b{number}" for number in range(51)])

    def test_a_member_that_adopts_the_new_filter_is_moved_back(self):
        self.consume(self.old)
        self.old.join(t="b || a")
        moved = self.old.pull(100, expression=None, flags=PullFlag.COMMIT_OFFSET, commitOffset=100)
        self.assertEqual((moved.code, moved.fields["nextBeginOffset"]), (21, "0"))
        self.assertEqual(self.consume(self.old), [f"b{number}" for number in range(50)])

    def test_a_change_that_is_given_up_is_logged_and_holds_nothing(self):
        self.consume(self.old)
        self.advance(100)
        self.old.join(t="a")
        self.new.channel.finish()
        for lag in (100, 0):
            self.advance(61)
            self.old.join(t="a")
            self.old.commit(100)
            self.assertEqual(self.broker.topics.get("t").lag("g"), lag)
        self.assertIn("queue 0 of topic 't', since offset 0, is passed over", self.logged())

    def test_a_reset_or_deleting_the_group_ends_the_hold(self):
        reset = {"code": Request.INVOKE_BROKER_TO_RESET_OFFSET, "topic": "t", "group": "g", "timestamp": 0}
        delete = {"code": Request.DELETE_SUBSCRIPTIONGROUP, "groupName": "g", "cleanOffset": "true"}
        for request in (reset, delete):
            self.assertEqual(len(self.consume(self.old)), 50)
            self.client.ask(**request)
            self.assertEqual(self.old.committed(), 0)


class LockTests(FrontTestCase):
    def lock(self, client_id, *queue_ids, code=Request.LOCK_BATCH_MQ):
        queues = [MessageQueue("t", "broker-a", each) for each in queue_ids]
        body = self.client.ask(code, QueueLocks("g", client_id, queues)).body
        return body and [queue.queue_id for queue in decode_body(body, LockedQueues).queues]

    def test_a_lock_has_one_holder_until_it_is_released_or_runs_out(self):
        self.client.update_topic()
        self.assertEqual(self.lock("a", 0, 1, 2, 99), [0, 1, 2])
        self.lock("b", 0, code=Request.UNLOCK_BATCH_MQ)
        self.lock("a", 1, code=Request.UNLOCK_BATCH_MQ)
        self.assertEqual(self.lock("b", 0, 1), [1])
        self.advance(59)
        self.assertEqual((self.lock("a", 0), self.lock("b", 2)), ([0], []))
        self.advance(1)
        self.assertEqual(self.lock("b", 0, 2), [2])

    def test_a_lock_outlives_a_crash_and_its_holder_renews_it_at_once(self):
        self.client.update_topic()
        self.lock("a", 0, 1, 2)
        self.lock("a", 2, code=Request.UNLOCK_BATCH_MQ)
        self.lock("a", 3)
        self.crash()
        self.assertEqual((self.lock("b", 0, 1, 2, 3), self.lock("a", 0)), ([2], [0]))
        self.advance(59)
        self.assertEqual((self.lock("b", 1), self.lock("a", 0)), ([], [0]))
        self.advance(11)  # past a sweep
        self.lock("b", 1)
        self.crash()
        self.assertEqual(self.lock("c", 0, 1, 2, 3), [2, 3])

    def test_a_step_of_the_wall_clock_moves_no_lease_membership_or_pull(self):
        self.client.update_topic()
        for step in (86_400, -2 * 86_400):
            member = self.connect()
            member.join(t="*")
            self.assertEqual(self.lock("a", 0), [0])
            waiting = member.start_pull(flags=PullFlag.SUSPEND)
            self.jump(step)
            self.advance(11)  # past a sweep
            self.assertEqual((self.lock("b", 0), member.members(), member.response(waiting)), ([], [member.id], None))
            self.advance(50)
            self.assertEqual((self.lock("b", 0), member.response(waiting).code), ([0], 19))
            member.members()  # keeps its connection open
            self.advance(70)
            self.assertEqual(self.broker.groups.members.consumers("g"), [])
            self.client = self.connect()

    def test_what_an_ordered_consumer_gives_up_is_dead_lettered_at_once(self):
        self.client.update_topic()
        self.lock("a", 0)
        self.client.send(properties={"DELAY": "3"}, topic="%RETRY%g", j=1, l=16)
        self.assertEqual(len(self.client.records(topic="%DLQ%g")), 1)


class ReplyTests(FrontTestCase):
    def start_reply(self, to):
        properties = {"REPLY_TO_CLIENT": to, "CORRELATION_ID": "7"}
        return self.client.start_send(b"pong", properties, "DefaultCluster_REPLY_TOPIC", Request.SEND_REPLY_MESSAGE_V2)

    def test_a_reply_is_confirmed_once_the_requester_has_it(self):
        requester = self.connect()
        requester.produce_for()
        reply = self.start_reply(requester.id)
        [push] = requester.requests(Request.PUSH_REPLY_MESSAGE_TO_CLIENT)
        self.assertEqual((push.body, push.fields["storeHost"]), (b"pong", "127.0.0.1:10911"))
        self.assertIn("CORRELATION_ID\x017", push.fields["properties"])
        self.assertIsNone(self.client.response(reply))
        requester.write(push.reply())
        self.assertEqual(self.client.response(reply).code, 0)

    def test_a_requester_that_is_gone(self):
        requester = self.connect()
        requester.produce_for()
        reply = self.start_reply(requester.id)
        requester.channel.finish()
        self.assert_refused(self.client.response(reply), 1, "closed")
        self.assert_refused(self.client.response(self.start_reply(requester.id)), 1, "not connected")
