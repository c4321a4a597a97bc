from unittest import mock

import attrs

from qmesh.broker import Partition
from qmesh.broker.groups import locks, members
from qmesh.broker.groups.settings import GroupSettings
from qmesh.broker.topics import filters
from qmesh.nameserver import NameServer
from qmesh.nameserver import server as name_server
from qmesh.protocols.rocketmq.server import json_bodies, pulling, server
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue, QueueLocks
from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request
from qmesh.protocols.rocketmq.wire.frames import FRAME_BYTES_MAX, REQUEST_HEADER_BYTES_MAX
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX
from tests.protocols.rocketmq.harness import ANN, FrontTestCase, SecuredTestCase

KIB = 1024


class LoginLimitChecks:
    """`code` is a request that the server answers for anyone who has logged in."""

    def assert_dismissed(self, client, code, cause):
        self.assert_refused(client.response(0), code, cause)
        self.assertFalse(client.channel.is_active)

    def test_the_time_to_log_in_runs_from_the_first_byte(self):
        prompt, slow = self.connect(key=ANN), self.connect()
        self.advance(100)
        self.assertEqual(prompt.ask(self.code).code, 0)
        self.assertEqual(slow.ask(self.code).code, 16)
        self.advance(29)
        self.assertEqual(slow.ask(self.code).code, 16)
        self.advance(1)
        self.assert_dismissed(slow, 16, "within 30 s")
        self.assertEqual(prompt.ask(self.code).code, 0)

    def test_a_connection_that_never_speaks_is_closed(self):
        silent = self.connect()
        self.advance(120)
        self.assertFalse(silent.channel.is_active)

    def test_bytes_before_the_login_are_bounded_and_those_after_it_are_not(self):
        stranger, ann = self.connect(), self.connect(key=ANN)
        for client in (ann, stranger):
            for _ in range(2):
                client.start(self.code, bytes(self.bytes_max // 2))
        self.assert_dismissed(stranger, 16, "before it has logged in")
        self.assertEqual(ann.ask(self.code).code, 0)

    def test_a_frame_or_a_header_is_judged_by_its_declared_length(self):
        for frame, header in [(FRAME_BYTES_MAX + 1, 2), (FRAME_BYTES_MAX, REQUEST_HEADER_BYTES_MAX + 1)]:
            client = self.connect()
            client.channel.write_inbound(frame.to_bytes(4) + header.to_bytes(4))
            self.assert_dismissed(client, 1, "over the limit")


class BrokerLoginLimitTests(LoginLimitChecks, SecuredTestCase):
    code = Request.GET_ALL_TOPIC_CONFIG
    bytes_max = server.LOGIN_BYTES_MAX

    def test_the_first_request_may_be_the_largest_send(self):
        self.assertEqual(self.connect(key=ANN).send(bytes(BODY_BYTES_MAX), {"big": "x" * 32_000}).code, 0)


class NameServerLoginLimitTests(LoginLimitChecks, SecuredTestCase):
    code = Request.GET_BROKER_CLUSTER_INFO
    bytes_max = name_server.LOGIN_BYTES_MAX

    def setUp(self):
        super().setUp()
        self.server = NameServer(self.loop, self.users)


class LimitTests(FrontTestCase):
    def setUp(self):
        super().setUp()
        self.client.update_topic()

    def lock(self, *queue_ids, code=Request.LOCK_BATCH_MQ):
        return self.client.ask(code, QueueLocks("g", "me", [MessageQueue("t", "a", each) for each in queue_ids]))

    @mock.patch.object(locks, "LEASES_MAX", 2)
    def test_locks(self):
        self.assertEqual([self.lock(0, 1).code, self.lock(0, 1).code], [0, 0])
        self.assert_refused(self.lock(2), 2, "at most 2 queue locks")
        self.lock(0, code=Request.UNLOCK_BATCH_MQ)
        self.assertEqual(self.lock(2).code, 0)
        self.advance(70)
        self.assertEqual(self.lock(0, 3).code, 0)

    @mock.patch.object(pulling, "BROKER_PULLS_MAX", 1)
    def test_waiting_pulls_of_all_connections(self):
        other = self.connect()
        other.start_pull(flags=PullFlag.SUSPEND)
        self.assert_refused(self.client.pull(), 2, "the broker has 1 pulls waiting")
        other.channel.finish()
        self.assertEqual(self.client.pull().code, 19)

    def test_pulls_that_wake_together_load_only_so_much_at_once(self):
        polls = [self.client.start_pull(flags=PullFlag.SUSPEND) for _ in range(200)]
        read, loading = Partition.read, []
        with mock.patch.object(Partition, "read", lambda *arguments: loading.append(arguments)):
            self.connect().send()
        self.assertEqual(len(loading), 64)
        for arguments in loading:
            read(*arguments)
        self.pump()
        self.assertEqual([self.client.response(poll).code for poll in polls], [0] * 200)

    @mock.patch.object(members, "SUBSCRIPTION_BYTES_MAX", 1000)
    def test_subscriptions_of_a_connection(self):
        self.assertEqual([self.client.join(t="x" * 500).code for _ in range(2)], [0, 0])
        self.assert_refused(self.client.join("another", t="*"), 1, "subscriptions may take 1000 bytes")
        self.assertEqual(self.client.ask(Request.GET_SUBSCRIPTIONGROUP_CONFIG, group="another").code, 26)
        self.client.ask(Request.UNREGISTER_CLIENT, consumerGroup="g")
        self.assertEqual(self.client.join("another", t="*").code, 0)

    def test_a_filter_in_a_heartbeat(self):
        self.assert_refused(self.client.join(t="x" * (filters.EXPRESSION_LENGTH_MAX + 1)), 23, "at most")

    def test_a_json_body(self):
        for code in (Request.HEART_BEAT, Request.LOCK_BATCH_MQ, Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP):
            self.assert_refused(self.client.ask(code, b" " * json_bodies.JSON_BYTES_MAX + b"{}"), 1, "over the limit")

    @mock.patch.multiple(members, PRODUCER_GROUPS_MAX=2, CONNECTION_PRODUCER_GROUPS_MAX=1)
    def test_producer_groups(self):
        self.assertEqual([self.client.produce_for("a").code, self.client.produce_for("a").code], [0, 0])
        self.assert_refused(self.client.produce_for("b"), 1, "a connection may be in 1 producer groups")
        self.assertEqual(self.connect().produce_for("b").code, 0)
        self.assert_refused(self.connect().produce_for("c"), 1, "2 producer groups are connected")

    def test_consumer_groups_however_they_are_made(self):
        self.restart(groups_max=1)
        self.client.join("only", t="*")
        made = self.client.ask(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, GroupSettings("g"))
        for response in (made, self.client.join(t="*"), self.client.send(topic="%RETRY%g"), self.lock(0)):
            self.assert_refused(response, 26, "limit of 1 consumer groups")

    def test_the_brokers_own_limit_on_a_message(self):
        self.settings = attrs.evolve(self.settings, message_bytes_max=KIB)
        self.restart()
        self.assert_refused(self.client.send(bytes(KIB + 1)), 13, "raise message_bytes_max")
        self.assertEqual(self.client.send(bytes(KIB)).code, 0)

    def test_open_transactions(self):
        self.settings = attrs.evolve(self.settings, half_messages_max=1)
        self.restart()
        self.assertEqual(self.client.send(properties={"TRAN_MSG": "true"}).code, 0)
        self.assert_refused(self.client.send(properties={"TRAN_MSG": "true"}), 1, "commit or roll back some")

    def test_nothing_piles_up_for_a_member_that_stops_reading(self):
        stalled = self.connect()
        stalled.join(t="*")
        self.client.send(bytes(1_000_000))
        stalled.channel.stall()
        stalled.start_pull()
        buffered = stalled.channel.buffered_bytes
        self.client.join(t="*")
        question = self.client.ask(Request.GET_CONSUMER_RUNNING_INFO, consumerGroup="g", clientId=stalled.id)
        self.assert_refused(question, 2, "not reading")
        reply = self.client.send(b"pong", {"REPLY_TO_CLIENT": stalled.id}, code=Request.SEND_REPLY_MESSAGE_V2)
        self.assert_refused(reply, 1, "not reading")
        self.assertEqual(stalled.channel.buffered_bytes, buffered)

    @mock.patch.object(pulling, "PULLS_MAX", 20)
    def test_a_waiting_pull_counts_for_the_size_of_its_filter(self):
        waiting = [self.client.start_pull(expression=tag * 10 * KIB, flags=PullFlag.SUSPEND) for tag in "ab"]
        self.assert_refused(self.client.pull(), 2, "pulls waiting")
        self.advance(15)
        self.assertEqual([self.client.response(pull).code for pull in waiting], [19, 19])
        self.assertEqual(self.client.pull().code, 19)

    def test_a_member_that_keeps_changing_does_not_flood_the_log(self):
        self.client.join(t="*")
        fickle = self.connect(client_id=self.client.id)
        del self.events[:]
        for number in range(20):
            fickle.join(t=f"tag{number}", other="*")
        self.assertEqual(len(self.events), 3)


class MemoryTests(FrontTestCase):
    def setUp(self):
        super().setUp()
        self.budget = self.broker.alarm.memory
        self.budget.limit_bytes = 4096 * KIB

    def stalled_pulls(self, client_count, pull_count):
        clients = [self.connect() for _ in range(client_count)]
        for client in clients:
            client.channel.stall()
        return [(client, client.start_pull()) for client in clients for _ in range(pull_count)]

    def test_large_answers_wait_for_memory_and_all_arrive(self):
        self.client.send(bytes(1024 * KIB))
        pulls = self.stalled_pulls(10, 2)
        self.assertLessEqual(self.budget.used_bytes, self.budget.limit_bytes)
        self.client.send(b"small", topic="other")
        self.assertEqual(len(self.client.records(topic="other")), 1)
        for client, _ in pulls:
            client.channel.unstall()
        self.assertEqual([len(client.response(pull).body) // KIB for client, pull in pulls], [1024] * 20)
        self.assertEqual(self.budget.used_bytes, 0)

    def test_a_large_lookup_is_refused_while_pulls_wait(self):
        sent = self.client.send(bytes(1024 * KIB))
        self.stalled_pulls(10, 1)
        found = self.client.ask(Request.VIEW_MESSAGE_BY_ID, offset=int(sent.fields["msgId"][-16:], 16))
        self.assert_refused(found, 2, "memory budget")
