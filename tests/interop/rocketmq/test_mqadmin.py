"""Apache's `mqadmin`. It exits with 0 whatever happens, so the tests read what it prints."""

import re
import uuid
from pathlib import Path

import pytest

from tests.support.apache_rocketmq import DRIVERS
from tests.support.processes import wait_until
from tests.support.rocketmq_drivers import CLIENT_VERSIONS, Console

CLUSTER = "DefaultCluster"


class MqAdmin(Console):
    def __call__(self, *words):
        """What a command prints, which must not include a stack trace."""
        output = self.ask(*words)
        assert "\tat " not in output, output
        return output

    def wait_for(self, pattern, *words):
        """Repeat a command until its output matches."""
        outputs = []

        def matches():
            outputs.append(self.ask(*words))
            return re.search(pattern, outputs[-1], re.MULTILINE)

        try:
            return wait_until(matches, f"{pattern!r} from {words}")
        except TimeoutError as error:
            error.add_note(outputs[-1])
            raise

    def new_topic(self):
        name = f"t{uuid.uuid4().hex[:12]}"
        assert "success" in self("updateTopic -r 2 -w 2 -c", CLUSTER, "-t", name)
        self.wait_for("broker-a", "topicRoute -t", name)
        return name

    def send(self, topic, body, *options):
        """Send to queue 0, and return the message's unique key."""
        output = self("sendMessage -b broker-a -i 0 -t", topic, "-p", body, *options)
        return re.search(r"^broker-a +0 +SEND_OK +(\w+)", output, re.MULTILINE)[1]


@pytest.fixture(scope="module", params=CLIENT_VERSIONS)
def mqadmin(request, server):
    with MqAdmin(DRIVERS / "MqAdmin.java", name_servers=[server.name_server], library=f"tools:{request.param}") as tool:
        (tool.home / "conf").mkdir()
        (tool.home / "conf" / "logback_tools.xml").write_text("<configuration/>")  # 4.9 insists on it.
        yield tool


@pytest.fixture
def topic(mqadmin):
    return mqadmin.new_topic()


@pytest.fixture(scope="module")
def consumed(mqadmin):
    """A topic, and a group whose one member has consumed the message "first" from it."""
    topic = mqadmin.new_topic()
    group = f"g{topic}"
    mqadmin.send(topic, "first")
    mqadmin("consume", topic, group)
    mqadmin.wait_for(rf"^{topic} +broker-a +0 +1 +1 ", "consumerProgress -g", group)
    return topic, group


def saved_body(output):
    """The look-up commands save the body in a file, and print its path."""
    path = Path(re.search(r"Message Body Path: +(\S+)", output)[1])
    body = path.read_text()
    path.unlink()
    return body


def test_cluster_list(mqadmin, server):
    # Apache 5 renamed a figure, so the 4.9 tool prints an exception before its row. qmesh sends both names.
    output = mqadmin.ask("clusterList") if server.kind == "apache" else mqadmin("clusterList")
    assert re.search(rf"^{CLUSTER} +broker-a +0 +{server.broker} +\S+ +\d+\.\d+\(", output, re.MULTILINE), output


def test_broker_status(mqadmin, server):
    output = mqadmin("brokerStatus -b", server.broker)
    for figure in ("brokerVersionDesc", "msgPutTotalTodayNow", "bootTimestamp"):
        assert re.search(rf"^{figure} *: \S", output, re.MULTILINE), output


def test_update_topic_and_its_route(mqadmin, server, topic):
    assert "success" in mqadmin("updateTopic -r 5 -w 3 -b", server.broker, "-t", topic)
    route = mqadmin.wait_for(r'(?s).*"readQueueNums":5.*', "topicRoute -t", topic)[0]
    assert '"writeQueueNums":3' in route
    assert server.broker in route


def test_ordered_topic(mqadmin, topic):
    assert "isOrder=true" in mqadmin("updateTopic -o true -c", CLUSTER, "-t", topic)


def test_topic_list_and_delete_topic(mqadmin, topic):
    assert topic in mqadmin("topicList").split()
    assert mqadmin("deleteTopic -c", CLUSTER, "-t", topic).count("success") == 2
    wait_until(lambda: topic not in mqadmin("topicList").split(), "the topic to go")


def test_send_message_topic_status_and_reset_with_no_member_online(mqadmin, topic):
    for body in ("one", "two"):
        mqadmin.send(topic, body)
    mqadmin.wait_for(r"^broker-a +0 +0 +2 +\d{4}-.*\nbroker-a +1 +0 +0 ", "topicStatus -t", topic)
    mqadmin("updateSubGroup -c", CLUSTER, "-g offline")
    reset = mqadmin("resetOffsetByTime -s now -g offline -t", topic)
    assert re.search(r"^broker-a\S* +0 +[12]\b", reset, re.MULTILINE), reset


def test_update_sub_group(mqadmin):
    output = mqadmin("updateSubGroup -r 3 -g configured -c", CLUSTER)
    assert "success" in output
    assert "retryMaxTimes=3" in output


def test_commands_about_a_group(mqadmin, consumed):
    topic, group = consumed
    connection = mqadmin("consumerConnection -g", group)
    assert re.search(r"127\.0\.0\.1:\d+ +JAVA +V\d", connection), connection
    assert re.search(rf"{topic}.*\*", connection), connection
    assert "CLUSTERING" in connection
    mqadmin.wait_for(rf"^{topic} +broker-a +0 +(\d) +\1 +[\d.]+ +0 ", "consumerProgress -s true -g", group)
    mqadmin.wait_for(rf"^{CLUSTER} +{topic} +{group}", "topicList -c")


def test_reset_offset_by_time(mqadmin, consumed):
    topic, group = consumed
    mqadmin("resetOffsetByTime -s 1 -f true -g", group, "-t", topic)
    mqadmin.send(topic, "wake")  # A reset on the broker takes effect at the next pull.
    wait_until(lambda: mqadmin("consumed").split().count("first") >= 2, "the messages to come again")


def test_look_ups(mqadmin, consumed):
    topic, group = consumed
    unique_key = mqadmin.send(topic, "wanted", "-k order-1 -c paid")
    offset = mqadmin.wait_for(rf"^{unique_key} +0 +(\d+)", "queryMsgByKey -k order-1 -t", topic)[1]
    by_unique_key = mqadmin("queryMsgByUniqueKey -t", topic, "-i", unique_key)
    assert saved_body(by_unique_key) == "wanted"
    by_offset = mqadmin("queryMsgByOffset -b broker-a -i 0 -o", offset, "-t", topic)
    assert saved_body(by_offset) == "wanted"
    offset_id = re.search(r"OffsetID: +(\w+)", by_offset)[1]
    topic_option = f"-t {topic}" if "--topic" in mqadmin("help queryMsgById") else ""  # New in 5.x, and required.
    by_id = mqadmin("queryMsgById -i", offset_id, topic_option)
    assert saved_body(by_id) == "wanted"
    assert re.search(r"Tags: +\[paid\]\nKeys: +\[order-1\]", by_id), by_id
    assert re.search(f"consumerGroup={group}, trackType=(CONSUMED|NOT_CONSUME_YET),", by_id), by_id
