"""Every request that the RocketMQ broker and the name server serve, without and with the login and rights it needs."""

import re

import attrs

from qmesh.broker import Permission, Right
from qmesh.broker.groups.settings import GroupSettings
from qmesh.nameserver import NameServer
from qmesh.protocols.rocketmq.server.requirements import REQUIREMENTS
from qmesh.protocols.rocketmq.server.server_connection import Service
from qmesh.protocols.rocketmq.wire.bodies import (
    BatchAck,
    BatchAcks,
    CheckClient,
    ConsumerData,
    DataVersion,
    Heartbeat,
    MessageQueue,
    QueryAssignment,
    QueueData,
    QueueLocks,
    RegisterBroker,
    RequestMode,
    Subscription,
    TopicConfig,
    TopicConfigList,
    TopicConfigs,
    TopicRoute,
)
from qmesh.protocols.rocketmq.wire.codes import SEND_FIELDS, PullFlag, Request, Response
from qmesh.protocols.rocketmq.wire.ids import decode_offset_id
from qmesh.protocols.rocketmq.wire.records import BatchEntry, encode_batch
from qmesh.protocols.rocketmq.wire.signing import AccessKey
from tests.protocols.rocketmq.harness import ANN, ROOT, Client, SecuredTestCase

ADMINISTRATOR = "administrator"
QUESTIONS = (
    Request.PUSH_REPLY_MESSAGE_TO_CLIENT,
    Request.GET_CONSUMER_STATUS_FROM_CLIENT,
    Request.GET_CONSUMER_RUNNING_INFO,
    Request.CONSUME_MESSAGE_DIRECTLY,
)


class Case:
    """`needs` reads like "read topic.t, configure group.g". A field's value may name an attribute of the test."""

    def __init__(self, code, needs, body=b"", answer=Response.SUCCESS, **fields):
        self.code = code
        self.needs = [tuple(need.split()) for need in needs.split(", ") if need and need != ADMINISTRATOR]
        self.is_for_administrators = needs == ADMINISTRATOR
        self.body = body
        self.answer = answer
        self.fields = fields


def send(topic, code=Request.SEND_MESSAGE_V2, **fields):
    short = {"a": "makers", "b": topic, "e": 0, "f": 0, "g": 1, "h": 0} | fields
    is_long = code in (Request.SEND_MESSAGE, Request.SEND_REPLY_MESSAGE)
    return {SEND_FIELDS[letter] if is_long else letter: value for letter, value in short.items()}


def pull(topic="t", group="g", flags=0):
    place = {"topic": topic, "consumerGroup": group, "queueId": 0, "queueOffset": 0, "commitOffset": 1}
    return place | {"maxMsgNums": 1, "sysFlag": PullFlag.SUBSCRIPTION | flags, "subscription": "*"}


def heartbeat(group):
    topics = [Subscription("t"), Subscription(f"%RETRY%{group}")]
    return Heartbeat("newcomer", [], [ConsumerData(group, subscription_data_set=topics)])


def locks(group, client_id, queue_id):
    return QueueLocks(group, client_id, [MessageQueue("t", "broker-a", queue_id)])


def registration(*topics):
    return RegisterBroker(TopicConfigs({topic: TopicConfig(topic, 1, 1) for topic in topics}))


def node(name, address):
    return {"clusterName": "c", "brokerName": name, "brokerId": 0, "brokerAddr": address}


R = Request
QUEUE = {"topic": "t", "queueId": 0}
POP = QUEUE | {"maxMsgNums": 1, "invisibleTime": 1000}
HANDLE = QUEUE | {"consumerGroup": "g", "offset": 0, "extraInfo": "0 0 0 1 0 broker-a 0 0"}
MEMBER = "read topic.t, read group.g"
FOUNDER = "read topic.t, read group.new, configure group.new"
REPLY, REPLIER = {"i": "REPLY_TO_CLIENT\x01member\x02"}, "write topic.DefaultCluster_REPLY_TOPIC"
VERDICT = {"producerGroup": "makers", "commitLogOffset": "{half}", "tranStateTableOffset": 0, "topic": "other"}
TOPIC = {"readQueueNums": 2, "writeQueueNums": 2, "perm": 6}
NODE, NOTE = node("b", "192.0.2.1:10911"), {"namespace": "n", "key": "k"}

BROKER_CASES = [
    Case(R.SEND_MESSAGE, "write topic.t", b"x", **send("t", R.SEND_MESSAGE)),
    Case(R.SEND_MESSAGE, "write topic.t, write group.g", b"x", **send("%RETRY%g", R.SEND_MESSAGE), b="t"),
    Case(R.SEND_MESSAGE_V2, "write topic.t", b"x", **send("t")),
    Case(R.SEND_MESSAGE_V2, "write topic.t", b"x", **send("t", i="TRAN_MSG\x01true\x02")),
    Case(R.SEND_MESSAGE_V2, "write topic.new, configure topic.new", b"x", **send("new")),
    Case(R.SEND_MESSAGE_V2, "write group.g", b"x", **send("%RETRY%g")),
    Case(R.SEND_MESSAGE_V2, "write group.g", b"x", **send("%DLQ%g")),
    Case(R.SEND_MESSAGE_V2, "write group.new, configure group.new", b"x", **send("%RETRY%new")),
    Case(R.SEND_BATCH_MESSAGE, "write topic.t", encode_batch([BatchEntry(b"x", "", 0)]), **send("t")),
    Case(R.SEND_REPLY_MESSAGE, REPLIER, b"x", **send("other", R.SEND_REPLY_MESSAGE, **REPLY)),
    Case(R.SEND_REPLY_MESSAGE_V2, REPLIER, b"x", **send("other", **REPLY)),
    Case(R.END_TRANSACTION, "write topic.t", commitOrRollback=8, **VERDICT),
    Case(R.END_TRANSACTION, "write topic.t", commitOrRollback=12, **VERDICT),
    Case(R.HEART_BEAT, "", Heartbeat("newcomer")),
    Case(R.HEART_BEAT, MEMBER, heartbeat("g")),
    Case(R.HEART_BEAT, FOUNDER, heartbeat("new")),
    Case(R.UNREGISTER_CLIENT, "", clientID="member", consumerGroup="g"),
    Case(R.CHECK_CLIENT_CONFIG, "read topic.t", CheckClient(Subscription("t"))),
    Case(R.GET_CONSUMER_LIST_BY_GROUP, "read group.g", consumerGroup="g"),
    Case(R.PULL_MESSAGE, MEMBER, **pull(flags=PullFlag.COMMIT_OFFSET)),
    Case(R.PULL_MESSAGE, FOUNDER, **pull(group="new")),
    Case(R.PULL_MESSAGE, "read group.g", answer=Response.PULL_NOT_FOUND, **pull("%RETRY%g")),
    Case(R.PULL_MESSAGE, "read group.g, read group.dead", **pull("%DLQ%dead")),
    Case(R.PULL_MESSAGE, "read topic.t", **pull(group="TOOLS_CONSUMER")),
    Case(
        R.PULL_MESSAGE,
        "read topic.t, read group.TOOLS_CONSUMER, configure group.TOOLS_CONSUMER",
        **pull(group="TOOLS_CONSUMER", flags=PullFlag.COMMIT_OFFSET),
    ),
    Case(R.LITE_PULL_MESSAGE, MEMBER, **pull()),
    Case(R.QUERY_CONSUMER_OFFSET, MEMBER, consumerGroup="g", **QUEUE),
    Case(R.UPDATE_CONSUMER_OFFSET, MEMBER, consumerGroup="g", commitOffset=1, **QUEUE),
    Case(R.UPDATE_CONSUMER_OFFSET, FOUNDER, consumerGroup="new", commitOffset=1, **QUEUE),
    Case(R.CONSUMER_SEND_MSG_BACK, MEMBER, group="g", offset="{position}", delayLevel=0, originTopic="other"),
    Case(R.CONSUMER_SEND_MSG_BACK, FOUNDER, group="new", offset="{position}", delayLevel=-1),
    Case(R.POP_MESSAGE, MEMBER, consumerGroup="g", **POP),
    Case(R.POP_MESSAGE, FOUNDER, consumerGroup="new", **POP),
    Case(R.NOTIFICATION, MEMBER, consumerGroup="g", **QUEUE),
    Case(R.ACK_MESSAGE, MEMBER, answer=Response.NO_MESSAGE, **HANDLE),
    Case(R.BATCH_ACK_MESSAGE, MEMBER, BatchAcks([BatchAck("g", "t", 0, 0, 1, b"\1")]), Response.NO_MESSAGE),
    Case(R.CHANGE_MESSAGE_INVISIBLETIME, MEMBER, answer=Response.NO_MESSAGE, invisibleTime=0, **HANDLE),
    Case(R.QUERY_ASSIGNMENT, MEMBER, QueryAssignment("t", "g", "member")),
    Case(R.SET_MESSAGE_REQUEST_MODE, "read topic.t, configure group.g", RequestMode("t", "g", "POP")),
    Case(R.LOCK_BATCH_MQ, MEMBER, locks("g", "newcomer", 1)),
    Case(R.LOCK_BATCH_MQ, FOUNDER, locks("new", "newcomer", 1)),
    Case(R.UNLOCK_BATCH_MQ, MEMBER, locks("g", "member", 0)),
    Case(R.GET_MIN_OFFSET, "read topic.t", **QUEUE),
    Case(R.GET_MAX_OFFSET, "read topic.t", **QUEUE),
    Case(R.SEARCH_OFFSET_BY_TIMESTAMP, "read topic.t", timestamp=0, **QUEUE),
    Case(R.GET_EARLIEST_MSG_STORETIME, "read topic.t", **QUEUE),
    Case(R.GET_TOPIC_STATS_INFO, "read topic.t", topic="t"),
    Case(R.QUERY_MESSAGE, "read topic.t", topic="t", key="k", beginTimestamp=0, endTimestamp=2**62, maxNum=1),
    Case(R.VIEW_MESSAGE_BY_ID, "read topic.t", offset="{position}", topic="other"),
    Case(R.QUERY_TOPIC_CONSUME_BY_WHO, "read topic.t", topic="t"),
    Case(R.GET_CONSUME_STATS, "read group.g", consumerGroup="g"),
    Case(R.QUERY_TOPICS_BY_CONSUMER, "read group.g", group="g"),
    Case(R.GET_CONSUMER_CONNECTION_LIST, "read group.g", consumerGroup="g"),
    Case(R.GET_TOPIC_CONFIG, "any topic.t", topic="t"),
    Case(R.GET_SUBSCRIPTIONGROUP_CONFIG, "any group.g", group="g"),
    Case(R.GET_ALL_TOPIC_CONFIG, ""),
    Case(R.GET_SYSTEM_TOPIC_LIST_FROM_BROKER, ""),
    Case(R.GET_ALL_SUBSCRIPTIONGROUP_CONFIG, ""),
    Case(R.UPDATE_AND_CREATE_TOPIC, "configure topic.t", topic="t", **TOPIC),
    Case(R.UPDATE_AND_CREATE_TOPIC, "configure group.g", topic="%DLQ%g", **TOPIC),
    Case(R.DELETE_TOPIC_IN_BROKER, "configure topic.t", topic="t"),
    Case(R.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, "configure group.g", GroupSettings("g", consume_enable=False)),
    Case(R.DELETE_SUBSCRIPTIONGROUP, "configure group.g", groupName="g", cleanOffset="true"),
    Case(R.INVOKE_BROKER_TO_RESET_OFFSET, MEMBER, topic="t", group="g", timestamp=-1),
    Case(
        R.UPDATE_AND_CREATE_TOPIC_LIST,
        "configure topic.new, configure topic.t",
        TopicConfigList([TopicConfig("new", 1, 1), TopicConfig("t", 9, 9)]),
    ),
    Case(R.CLONE_GROUP_OFFSET, f"{FOUNDER}, read group.g", srcGroup="g", destGroup="new", topic="t"),
    Case(R.QUERY_CONSUME_TIME_SPAN, MEMBER, topic="t", group="g"),
    Case(R.QUERY_SUBSCRIPTION_BY_CONSUMER, "any topic.t, read group.g", topic="t", group="g"),
    Case(R.VIEW_BROKER_STATS_DATA, "read topic.t", statsName="TOPIC_PUT_NUMS", statsKey="t"),
    Case(R.VIEW_BROKER_STATS_DATA, MEMBER, statsName="GROUP_GET_SIZE", statsKey="t@g"),
    Case(R.VIEW_BROKER_STATS_DATA, ADMINISTRATOR, statsName="BROKER_PUT_NUMS", statsKey="DefaultCluster"),
    Case(R.GET_BROKER_CONFIG, ADMINISTRATOR),
    Case(R.GET_BROKER_CONSUME_STATS, ADMINISTRATOR),
    Case(R.GET_ALL_PRODUCER_INFO, ADMINISTRATOR),
    Case(R.CLEAN_UNUSED_TOPIC, ADMINISTRATOR),
    Case(R.INVOKE_BROKER_TO_GET_CONSUMER_STATUS, ADMINISTRATOR, topic="t", group="g"),
    Case(R.GET_BROKER_RUNTIME_INFO, ADMINISTRATOR),
    Case(R.UPDATE_BROKER_CONFIG, ADMINISTRATOR, b"autoCreateTopicEnable=false", answer=Response.NO_PERMISSION),
    Case(R.GET_PRODUCER_CONNECTION_LIST, ADMINISTRATOR, producerGroup="makers"),
    Case(R.GET_CONSUMER_RUNNING_INFO, ADMINISTRATOR, consumerGroup="g", clientId="member"),
    Case(R.CONSUME_MESSAGE_DIRECTLY, ADMINISTRATOR, consumerGroup="g", clientId="member", msgId="{message_id}"),
]

NAME_SERVER_CASES = [
    Case(R.GET_ROUTEINFO_BY_TOPIC, "any topic.t", topic="t"),
    Case(R.GET_ROUTEINFO_BY_TOPIC, "any group.g", topic="%RETRY%g"),
    Case(R.GET_ROUTEINFO_BY_TOPIC, "", topic="TBW102"),
    Case(R.GET_BROKER_CLUSTER_INFO, ""),
    Case(R.GET_SYSTEM_TOPIC_LIST_FROM_NS, ""),
    Case(R.GET_ALL_TOPIC_LIST_FROM_NAMESERVER, ""),
    Case(R.GET_TOPICS_BY_CLUSTER, "", cluster="c"),
    Case(R.DELETE_TOPIC_IN_NAMESRV, "configure topic.t", topic="t"),
    Case(R.REGISTER_BROKER, ADMINISTRATOR, registration("t"), **node("new", "192.0.2.2:10911")),
    Case(R.UNREGISTER_BROKER, ADMINISTRATOR, **NODE),
    Case(R.REGISTER_TOPIC_IN_NAMESRV, ADMINISTRATOR, TopicRoute([], [QueueData("b", 1, 1, 6)]), topic="new"),
    Case(R.BROKER_HEARTBEAT, ADMINISTRATOR, **NODE),
    Case(R.QUERY_DATA_VERSION, ADMINISTRATOR, DataVersion(), **NODE),
    Case(R.GET_BROKER_MEMBER_GROUP, ADMINISTRATOR, **NODE),
    Case(R.WIPE_WRITE_PERM_OF_BROKER, ADMINISTRATOR, brokerName="b"),
    Case(R.ADD_WRITE_PERM_OF_BROKER, ADMINISTRATOR, brokerName="drained"),
    Case(R.PUT_KV_CONFIG, ADMINISTRATOR, value="changed", **NOTE),
    Case(R.GET_KV_CONFIG, ADMINISTRATOR, **NOTE),
    Case(R.DELETE_KV_CONFIG, ADMINISTRATOR, **NOTE),
    Case(R.GET_KVLIST_BY_NAMESPACE, ADMINISTRATOR, namespace="n"),
]


def only(needs):
    """Write stands in for any right, since a refusal asks for read."""
    names = {right: [] for right in Right}
    for right, name in needs:
        names["write" if right == "any" else right].append(re.escape(f"qmesh.{name}"))
    return Permission(**{right: "|".join(f"^{name}$" for name in names[right]) for right in Right})


def all_but(missing, name):
    pattern = f"^(?!{re.escape(f'qmesh.{name}')}$)"
    return Permission(**{right: pattern if missing in (right, "any") else ".*" for right in Right})


class Checks:
    """A test class gives `cases`, `served`, `ask` and `state`."""

    def check(self, case):
        self.assert_stopped(case, None, "login was refused")
        self.assert_stopped(case, AccessKey(ANN.name, ROOT.secret), "wrong access key or secret key")
        self.assert_stopped(case, AccessKey("nobody", ANN.secret), "wrong access key or secret key")
        if case.is_for_administrators:
            self.assert_stopped(case, ANN, "log in as an administrator")
        for right, name in case.needs:
            self.permit(*attrs.astuple(all_but(right, name)))
            self.assert_stopped(case, ANN, f"{'read' if right == 'any' else right} access to")
        self.users.forbid(ANN.name, "/")
        self.assert_stopped(case, ANN, "access to vhost '/'")

        self.permit(*attrs.astuple(only(case.needs)))
        response = self.ask(case, ROOT if case.is_for_administrators else ANN)
        self.assertEqual(response.code, case.answer, response.remark)
        self.assertNotIn("refused", response.remark or "")

    def assert_stopped(self, case, key, cause):
        before = self.state()
        response = self.ask(case, key)
        self.assert_refused(response, Response.NO_PERMISSION, cause)
        self.assertEqual((response.fields, response.body), ({}, b""))
        self.assertEqual(self.state(), before)

    def test_every_served_code_has_a_case(self):
        self.assertEqual({case.code for case in self.cases}, set(self.served.service.handlers))

    def __init_subclass__(cls):
        super().__init_subclass__()
        for number, case in enumerate(cls.cases):
            setattr(cls, f"test_{number:02}_{case.code.name.lower()}", lambda self, case=case: self.check(case))


class BrokerTests(Checks, SecuredTestCase):
    cases = BROKER_CASES

    def setUp(self):
        super().setUp()
        self.served = self.server
        self.message_id = self.client.send(b"first", {"KEYS": "k"}).fields["msgId"]
        self.position = decode_offset_id(self.message_id)[1]
        half = self.client.send(b"half", {"TRAN_MSG": "true", "CHECK_IMMUNITY_TIME_IN_SECONDS": "3600"})
        self.half = decode_offset_id(half.fields["msgId"])[1]
        self.client.send(topic="%DLQ%dead")
        self.member = self.connect(client_id="member", key=ROOT)
        self.member.join(t="*")
        self.member.commit(0)
        self.member.ask(R.LOCK_BATCH_MQ, locks("g", "member", 0))
        self.member.requests(R.NOTIFY_CONSUMER_IDS_CHANGED)

    def ask(self, case, key):
        asker = self.connect(key=key)
        fields = {name: str(value).format_map(vars(self)) for name, value in case.fields.items()}
        asked = asker.start(case.code, case.body, **fields)
        if response := asker.response(asked):
            return response
        [question] = [each for code in QUESTIONS for each in self.member.requests(code)]
        self.assertEqual(question.fields.keys() & {"AccessKey", "Signature"}, set())
        self.member.write(question.reply())
        return asker.response(asked)

    def state(self):
        """The disk, the group's members, what its member has been told, and who holds the locks."""
        self.advance(2)  # Until all that is written late has been written.
        told = [self.member.requests(code) for code in (R.NOTIFY_CONSUMER_IDS_CHANGED, *QUESTIONS)]
        leases = {group: dict(held) for group, held in self.broker.groups.locks._groups.items()}
        return (
            {name: hash(bytes(file.data)) for name, file in self.disk.files.items()},
            self.member.members(),
            told,
            leases,
        )


class NameServerTests(Checks, SecuredTestCase):
    cases = NAME_SERVER_CASES

    def setUp(self):
        super().setUp()
        self.served = self.server = NameServer(self.loop, self.users)
        self.client = self.connect(key=ROOT)
        self.client.ask(R.REGISTER_BROKER, registration("t", "%RETRY%g", "TBW102"), **NODE)
        self.client.ask(R.REGISTER_BROKER, registration("t"), **node("drained", "192.0.2.3:10911"))
        self.client.ask(R.WIPE_WRITE_PERM_OF_BROKER, brokerName="drained")
        self.client.ask(R.PUT_KV_CONFIG, value="v", **NOTE)

    def ask(self, case, key):
        self.advance(1)  # So that a renewal would show.
        return self.connect(key=key).ask(case.code, case.body, **case.fields)

    def state(self):
        views = R.GET_BROKER_CLUSTER_INFO, R.GET_TOPICS_BY_CLUSTER, R.GET_ROUTEINFO_BY_TOPIC, R.GET_KVLIST_BY_NAMESPACE
        renewed_at = self.server._table.node_at("c", NODE["brokerAddr"]).heard_at
        return [self.client.ask(code, topic="t", namespace="n").body for code in views], renewed_at


class TableTests(SecuredTestCase):
    def test_a_code_without_requirements_cannot_be_served(self):
        self.assertRaises(KeyError, Service, self.loop, self.users, {R.GET_ALL_CONSUMER_OFFSET: lambda *_: None}, 1)

    def test_the_table_has_only_served_codes(self):
        self.assertEqual(set(REQUIREMENTS), {case.code for case in BROKER_CASES + NAME_SERVER_CASES})

    def test_a_guest_who_is_let_in_beside_an_administrator_is_none(self):
        self.settings = attrs.evolve(self.settings, allow_anonymous=True)
        self.restart()
        self.assertEqual(self.client.send().code, 0)
        self.assert_refused(self.client.ask(R.GET_BROKER_RUNTIME_INFO), 16, "administrator")
        guest = Client(NameServer(self.loop, self.broker.users), self.loop, "127.0.0.1", None)
        self.assert_refused(guest.ask(R.REGISTER_BROKER, registration("t"), **NODE), 16, "administrator")

    def test_listings_leave_out_what_the_user_has_no_right_on(self):
        for topic in ("t", "hidden-topic"):
            self.client.send(topic=topic)
            for group in ("g", "hidden-group"):
                self.client.join(group, **{"t": "*", "hidden-topic": "*"})
                self.client.ask(R.UPDATE_CONSUMER_OFFSET, consumerGroup=group, topic=topic, queueId=0, commitOffset=1)
        self.permit(read="^(?!.*(hidden|TRACE))")
        names = NameServer(self.loop, self.users)
        names.add_local_broker("c", "broker-a", self.server, lambda _: "127.0.0.1:10911")
        for server, code, fields, shown in [
            (self.server, R.GET_ALL_TOPIC_CONFIG, {}, b'"%RETRY%g"'),
            (self.server, R.GET_SYSTEM_TOPIC_LIST_FROM_BROKER, {}, b'"TBW102"'),
            (self.server, R.GET_ALL_SUBSCRIPTIONGROUP_CONFIG, {}, b'"g"'),
            (self.server, R.QUERY_TOPIC_CONSUME_BY_WHO, {"topic": "t"}, b'"g"'),
            (self.server, R.QUERY_TOPICS_BY_CONSUMER, {"group": "g"}, b'"t"'),
            (self.server, R.GET_CONSUME_STATS, {"consumerGroup": "g"}, b'"t"'),
            (self.server, R.GET_CONSUMER_CONNECTION_LIST, {"consumerGroup": "g"}, b'"t"'),
            (names, R.GET_ALL_TOPIC_LIST_FROM_NAMESERVER, {}, b'"t"'),
            (names, R.GET_TOPICS_BY_CLUSTER, {"cluster": "c"}, b'"t"'),
        ]:
            whole, seen = (Client(server, self.loop, "::1", None, key).ask(code, **fields).body for key in (ROOT, ANN))
            self.assertRegex(whole, b"hidden|TRACE")
            self.assertNotRegex(seen, b"hidden|TRACE")
            self.assertIn(shown, seen)
