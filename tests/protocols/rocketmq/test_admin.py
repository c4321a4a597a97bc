from hypothesis import given, settings
from hypothesis import strategies as st

from qmesh.protocols.rocketmq.wire.bodies import MessageQueue, TopicConfig, TopicConfigList, by_queue
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.ids import decode_offset_id
from qmesh.protocols.rocketmq.wire.records import decode_records
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of

QUEUE = MessageQueue("t", "broker-a", 0)


class AdminTests(FrontTestCase):
    def report(self, code, **fields):
        response = self.client.ask(code, **fields)
        self.assertEqual(response.code, 0, response.remark)
        return decode_body(response.body, dict)

    def test_topic_settings_change_and_last(self):
        self.client.update_topic(attributes="+qmesh.max.bytes=1000,+message.type=FIFO")
        self.client.update_topic(queues=6, attributes="-message.type")
        self.crash()
        config = decode_body(self.client.ask(Request.GET_TOPIC_CONFIG, topic="t").body, TopicConfig)
        self.assertEqual(config, TopicConfig("t", 6, 6, attributes={"qmesh.max.bytes": "1000"}))
        self.assertEqual(self.broker.topics.get("t").settings.bytes_max, 1000)

    def test_bad_settings_are_refused(self):
        for fields, cause in (
            ({"attributes": "+qmesh.max.bytes=1GB"}, "whole number"),
            ({"attributes": "x=1"}, "+name=value"),
            ({"queues": 5000}, "1 to 1024"),
            ({"perm": 99}, "perm"),
        ):
            self.assert_refused(self.client.update_topic(**fields), 1, cause)
        self.assertEqual(self.client.ask(Request.GET_TOPIC_CONFIG, topic="t").code, 17)
        self.assert_refused(self.client.ask(Request.UPDATE_BROKER_CONFIG), 16, "restart")
        self.assert_refused(self.client.ask(9999), 3, "not supported")

    def test_deleting_a_group_drops_its_offsets_if_asked(self):
        self.fill(1)
        self.client.commit(1)
        for clean, offset in (("false", 1), ("true", None)):
            self.client.ask(Request.DELETE_SUBSCRIPTIONGROUP, groupName="g", cleanOffset=clean)
            self.assertEqual(self.client.committed(setZeroIfNotFound="false"), offset)
        self.assertEqual(self.report(Request.GET_ALL_SUBSCRIPTIONGROUP_CONFIG)["subscriptionGroupTable"], {})

    def test_status_and_progress(self):
        self.fill(3)
        self.client.commit(2)
        stored = self.client.records()[0].store_time
        status = by_queue(self.report(Request.GET_TOPIC_STATS_INFO, topic="t")["offsetTable"])
        self.assertEqual(status[QUEUE], {"minOffset": 0, "maxOffset": 3, "lastUpdateTimestamp": stored})
        progress = by_queue(self.report(Request.GET_CONSUME_STATS, consumerGroup="g")["offsetTable"])[QUEUE]
        self.assertEqual((progress["brokerOffset"], progress["consumerOffset"]), (3, 2))
        self.assertEqual(self.report(Request.QUERY_TOPIC_CONSUME_BY_WHO, topic="t"), {"groupList": ["g"]})

    def test_a_list_of_topics_with_a_bad_one_changes_none(self):
        configs = TopicConfigList([TopicConfig("a", 1, 1), TopicConfig("b", 1, 1, perm=99)])
        self.assert_refused(self.client.ask(Request.UPDATE_AND_CREATE_TOPIC_LIST, configs), 1, "perm")
        self.assertIsNone(self.broker.topics.get("a"))

    def test_cloned_offsets_last(self):
        self.fill(3)
        self.client.commit(2)
        self.assertEqual(self.client.ask(Request.CLONE_GROUP_OFFSET, srcGroup="g", destGroup="copy").code, 0)
        self.crash()
        self.assertEqual(self.client.committed("copy"), 2)

    def test_questions_reach_a_consumer(self):
        self.assertEqual(self.client.ask(Request.GET_CONSUMER_CONNECTION_LIST, consumerGroup="g").code, 206)
        consumer, message_id = self.connect(), self.client.send().fields["msgId"]
        consumer.join(t="*")
        [member] = self.report(Request.GET_CONSUMER_CONNECTION_LIST, consumerGroup="g")["connectionSet"]
        fields = {"consumerGroup": "g", "clientId": member["clientId"], "msgId": message_id}
        asked = self.client.start(Request.CONSUME_MESSAGE_DIRECTLY, **fields)
        [question] = consumer.requests(Request.CONSUME_MESSAGE_DIRECTLY)
        self.assertEqual(bodies_of(decode_records(question.body)), [b"hello"])
        consumer.write(question.reply(body=b"done"))
        self.assertEqual(self.client.response(asked).body, b"done")

    def test_look_up_by_id_and_by_key(self):
        first = self.client.send(b"first", {"KEYS": "k1 k2", "UNIQ_KEY": "u1"})
        self.client.send(b"second", {"KEYS": "k2"}, e=1)
        self.client.send(b"k1", {"KEYS": "k10"})
        self.crash()
        position = decode_offset_id(first.fields["msgId"])[1]
        found = self.client.ask(Request.VIEW_MESSAGE_BY_ID, offset=position)
        self.assertEqual(bodies_of(decode_records(found.body)), [b"first"])
        self.assertEqual(self.client.ask(Request.VIEW_MESSAGE_BY_ID, offset=position + 1).code, 1)

        def query(key, count=32, end=2**63 - 1):
            fields = {"topic": "t", "key": key, "maxNum": count, "beginTimestamp": 0, "endTimestamp": end}
            response = self.client.ask(Request.QUERY_MESSAGE, **fields)
            return response.code or bodies_of(decode_records(response.body))

        self.assertEqual([query("k1"), query("u1"), query("k2")], [[b"first"], [b"first"], [b"first", b"second"]])
        self.assertEqual([query("k2", count=1), query("k"), query("k1", end=5)], [[b"second"], 22, 22])

    def test_every_request_with_odd_fields_is_answered(self):
        self.fill(2)
        names = (
            "queueId queueOffset commitOffset sysFlag maxMsgNums maxNum offset timestamp delayLevel perm d e f g h j l"
        )
        names += " beginTimestamp endTimestamp commitLogOffset commitOrRollback readQueueNums writeQueueNums"
        plain = dict.fromkeys(names.split(), "0") | {"topic": "t", "b": "t", "key": "k", "suspendTimeoutMillis": "0"}
        plain |= dict.fromkeys(("group", "groupName", "consumerGroup", "producerGroup"), "g")
        odd = st.sampled_from([None, "", "x", "-1", "4", "é\0", "%RETRY%", str(2**31), str(2**63 - 1), str(1 - 2**63)])

        @settings(max_examples=25, derandomize=True, deadline=None, database=None)
        @given(st.dictionaries(st.sampled_from(sorted(plain)), odd))
        def check(fields):
            for code in Request:
                self.assertIsNotNone(self.client.ask(code, b"{}", **plain | fields), code)
            self.client.send()

        check()
