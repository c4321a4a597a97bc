"""A message of each protocol dies, is traced and replayed in the console, and reaches a stock client again."""

import contextlib
import uuid
from pathlib import Path

import proton
import pytest
from proton.utils import BlockingConnection

from qmesh import amqp_connect
from tests.interop.admin.management import Management
from tests.interop.amqp.test_qpid_jms import classpath, drive  # noqa: F401
from tests.support.processes import LOOPBACK, PATIENCE, wait_until
from tests.support.rocketmq_drivers import CLIENT_VERSIONS, Console


@pytest.fixture
def tab(qmesh, open_tab):
    return open_tab(qmesh.http_url)


@pytest.fixture
def api(qmesh):
    return Management(qmesh.port_of["http"], qmesh.amqp_url)


def declare(api, queue):
    api.do("PUT", f"/queues/%2F/{queue}.dead")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{queue}.dead"}
    api.do("PUT", f"/queues/%2F/{queue}", {"arguments": arguments})


def replay(tab, place):
    tab.follow("Dead letters")
    tab.follow(place, "Dead letters")
    tab.page.get_by_text("Replay…").click()
    tab.press("Replay this letter", "Replayed 1 dead letter")


def trace_and_replay(tab, api, queue, key):
    wait_until(lambda: api.get(f"/queues/%2F/{queue}.dead")["messages"], "the dead letter")
    letter, first = tab.trace(key)
    assert letter.startswith(f"waiting in queue {queue}.dead Died in queue {queue}: rejected")
    assert first == f"dead lettered in queue {queue}"
    replay(tab, f"{queue}.dead")
    assert [fate.split()[0] for fate in tab.trace(key)] == ["waiting", "settled", "dead"]


def test_amqp_0_10(tab, api, qmesh, classpath):  # noqa: F811
    """Qpid's JMS client sends and receives it. JMS has no way to reject a message, so our client does that."""
    declare(api, "kept")
    message_id = drive(classpath, qmesh, "0-10", "identify")["identify"]
    with amqp_connect(qmesh.amqp_url, version="0-10") as connection:
        connection.get("kept").reject()
        trace_and_replay(tab, api, "kept", message_id)
    assert drive(classpath, qmesh, "0-10", "collect")["collect"] == "jms0-10 7 order 6 true"
    assert tab.trace("order")[0].startswith("settled in queue kept")


def test_amqp_1_0(tab, api, qmesh):
    declare(api, "orders")
    sent = proton.Message({"cents": 1250}, id=uuid.uuid4(), durable=True, properties={"region": "eu"})
    with contextlib.closing(BlockingConnection(f"amqp://{LOOPBACK}:{qmesh.amqp_port}", timeout=PATIENCE)) as connection:
        connection.create_sender("/queues/orders").send(sent)
        receiver = connection.create_receiver("/queues/orders", credit=0)
        receiver.receive()
        tab.open("/queue?vhost=%2F&queue=orders", "orders")
        assert tab.column("In flight") == ["1"]
        receiver.reject()
        receiver.close()
        trace_and_replay(tab, api, "orders", str(sent.id))
        again = connection.create_receiver("/queues/orders").receive()
    assert (again.id, again.body, again.properties) == (sent.id, sent.body, sent.properties)


@pytest.mark.parametrize("version", CLIENT_VERSIONS)
def test_apaches_rocketmq_client(tab, api, qmesh, version):
    driver = Path(__file__).with_name("Failing.java")
    with Console(driver, name_servers=[qmesh.nameserver_address], library=f"client:{version}") as java:
        topic, group, message_id, offset_id = java.ask("fail").partition("SENT")[2].split()[:4]
        wait_until(lambda: api.ask("GET", f"/groups/{group}")[1].get("dead_letters"), "the dead letter")
        fates = tab.trace(message_id)
        assert fates[0].startswith(f"kept in topic %DLQ%{group} Died in group {group}: failed")
        assert fates[1] == f"kept in topic %RETRY%{group} dead lettered for group {group}"
        assert fates[-1] == f"kept in topic {topic} retried for group {group}"
        assert tab.trace(offset_id) == tab.trace("o-17")[: len(fates)] == fates

        java.ask("recover")
        replay(tab, f"%DLQ%{group}")
        assert f"GOT {topic} paid o-17 {message_id}" in java.ask("receive")
        wait_until(lambda: api.get(f"/groups/{group}")["lag"] == 0, "the group's offsets")
        assert tab.trace(message_id)[0] == f"kept in topic %RETRY%{group} settled for group {group}"
        assert tab.trace("unwanted")[0] == f"kept in topic {topic} filtered out for group {group}"
