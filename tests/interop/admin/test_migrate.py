"""`qmesh migrate` from a real RabbitMQ."""

import json
import os
import subprocess

import pika
import pytest

from qmesh import amqp_connect
from tests.interop.admin.management import Management
from tests.support.processes import LOOPBACK, wait_until
from tests.support.rabbitmq import RabbitMQ
from tests.support.server import SCRIPTS, QmeshProcess

COUNT = int(os.environ.get("QMESH_TEST_MIGRATE_COUNT", 20_000))


@pytest.fixture(scope="module")
def source():
    with RabbitMQ(management=True, settings="collect_statistics_interval = 500") as server:
        yield server


@pytest.fixture
def target():
    with QmeshProcess() as server:
        yield server


def migrate(source, target, login=""):
    rabbit = [f"http://{login}{LOOPBACK}:{source.http_port}", f"--amqp-port={source.amqp_port}"]
    command = [SCRIPTS / "qmesh", "migrate", *rabbit, "--url", target.http_url, "--yes", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def left_behind(process):
    report = json.loads(process.communicate(timeout=240)[0])
    return {each["name"]: each["reason"] for each in report["not_imported"] if each["kind"] == "messages"}


def channel_to(server):
    return pika.BlockingConnection(pika.URLParameters(server.amqp_url)).channel()


def depth(server, queue):
    with channel_to(server).connection as connection:
        try:
            return connection.channel().queue_declare(queue, passive=True).method.message_count
        except pika.exceptions.ChannelClosedByBroker:
            return 0


def test_a_message_arrives_once_and_as_it_was_and_what_cannot_move_stays(source, target):
    channel = channel_to(source)
    channel.confirm_delivery()
    channel.exchange_declare("orders", "topic", durable=True)
    for name, auto_delete in [("billing", False), ("audit", False), ("fleeting", True)]:
        channel.queue_declare(name, durable=True, auto_delete=auto_delete)
        channel.queue_bind(name, "orders", "#")
    headers = {"CC": ["audit"], "cents": 1250, "raw": b"\xff", "nested": {"list": [1, "two"]}}
    sent = pika.BasicProperties(headers=headers, user_id="guest", expiration="600000", priority=3, timestamp=17)
    channel.basic_publish("orders", "eu.paid", b"\0body", sent)

    assert list(left_behind(migrate(source, target))) == ["fleeting"]

    assert [depth(source, name) for name in ("billing", "audit", "fleeting")] == [0, 0, 1]
    assert [depth(target, name) for name in ("billing", "audit")] == [1, 1]
    method, properties, body = channel_to(target).basic_get("billing")
    assert (method.exchange, method.routing_key, properties, body) == ("orders", "eu.paid", sent, b"\0body")
    channel.queue_delete("fleeting")


def test_a_queue_that_fills_up_here_leaves_the_rest_there(source, target):
    there, here = channel_to(source), channel_to(target)
    there.confirm_delivery()
    for channel, bodies in [(there, [b"1", b"2", b"3"]), (here, [b"0"])]:
        channel.queue_declare("small", durable=True, arguments={"x-max-length": 3, "x-overflow": "reject-publish"})
        for body in bodies:
            channel.basic_publish("", "small", body)

    assert "the queue is full" in left_behind(migrate(source, target))["small"]

    assert [here.basic_get("small")[2] for _ in range(3)] == [b"0", b"1", b"2"]
    assert wait_until(lambda: there.basic_get("small")[2], "the last message") == b"3"
    there.queue_delete("small")


def test_held_messages_are_reported_and_a_refused_queue_stops_no_other(source, target, monkeypatch):
    api, channel = Management(source.http_port, source.amqp_url), channel_to(source)
    api.ask("PUT", "/users/mover", {"password": "secret", "tags": "administrator"})
    api.ask("PUT", "/permissions/%2F/mover", {"configure": ".*", "write": ".*", "read": "^(held|open)$"})
    channel.confirm_delivery()
    for name in (names := ["closed", "held", "open"]):
        channel.queue_declare(name, durable=True)
        channel.basic_publish("", name, b"job")
    channel.basic_get("held")
    wait_until(lambda: api.get("/queues/%2F/held").get("messages_unacknowledged"), "the figures")
    monkeypatch.setenv("QMESH_SOURCE_PASSWORD", "secret")

    left = left_behind(migrate(source, target, "mover@"))

    api.ask("DELETE", "/users/mover")
    assert [depth(source, name) for name in names] == [1, 0, 0]
    for name in names:
        channel.queue_delete(name)
    assert list(left) == ["closed", "held"]
    assert "ACCESS_REFUSED" in left["closed"]
    assert "hold 1 unacknowledged" in left["held"]


def test_killed_twice_on_the_way_it_loses_nothing(source, target):
    with amqp_connect(source.amqp_url, version="0-9-1", timeout=120) as connection:
        connection.declare_queue("jobs")
        for number in range(COUNT):
            connection.publish_async("", "jobs", str(number))
        connection.flush()
    assert depth(source, "jobs") == COUNT

    for share, victim in [(0.1, "the command"), (0.4, "the broker")]:
        process = migrate(source, target)
        wait_until(lambda share=share: depth(target, "jobs") > COUNT * share, "progress", 120)
        if victim == "the broker":
            target.kill()
            target.start()
        process.kill()
        process.communicate()
        assert depth(source, "jobs"), "it was killed too late to show anything"
    assert left_behind(migrate(source, target)) == {}

    assert depth(source, "jobs") == 0
    arrived, total = [], depth(target, "jobs")
    with (
        amqp_connect(target.amqp_url, version="0-9-1") as connection,
        connection.consume("jobs", prefetch=1000) as consumer,
    ):
        for _ in range(total):
            arrived.append(int((delivery := consumer.receive(30)).body))
            delivery.ack()
    assert list(dict.fromkeys(arrived)) == list(range(COUNT))
