"""RabbitMQ's rabbitmqadmin against qmesh, and qmesh's answers beside a real RabbitMQ's."""

import contextlib
import json
from urllib.parse import quote, urlsplit

import pika
import pytest
from click.testing import CliRunner
from proton.utils import BlockingConnection

from qmesh import BrokerInstance, BrokerOptions, amqp_connect
from qmesh.cli import main
from tests.interop.admin.management import Management
from tests.support.certificates import Certificates
from tests.support.processes import LOOPBACK, wait_until


def test_it_declares_lists_publishes_gets_and_deletes(ours):
    ours("declare", "exchange", "name=news", "type=topic")
    ours("declare", "queue", "name=a b/é", "queue_type=quorum")
    ours("declare", "binding", "source=news", "destination=a b/é", "routing_key=sport.#")
    for payload in "one", "two":
        assert ours("publish", "exchange=news", "routing_key=sport.ski", f"payload={payload}") == "Message published\n"
    assert "NOT routed" in ours("publish", "routing_key=nowhere", "payload=lost")
    assert ours("--format=tsv", "list", "queues") == "name\tmessages\na b/é\t2\n"
    assert [each["payload"] for each in ours.json("get", "queue=a b/é", "count=5")] == ["one", "two"]
    assert "sport.ski" in ours("get", "queue=a b/é", "ackmode=ack_requeue_false")
    assert ours.json("show", "overview")[0]["queue_totals"]["messages"] == 1
    for kind in [
        "connections",
        "channels",
        "consumers",
        "exchanges",
        "bindings",
        "users",
        "vhosts",
        "permissions",
        "nodes",
        "policies",
    ]:
        ours("list", kind)
    assert "inequivalent arg 'type'" in ours.run("declare", "exchange", "name=news", "type=fanout").stderr
    ends = "source=news", "destination_type=queue", "destination=a b/é"
    ours("delete", "binding", *ends, "properties_key=sport.%23")
    ours("purge", "queue", "name=a b/é")
    ours("delete", "queue", "name=a b/é")
    assert "Not found" in ours.run("delete", "queue", "name=a b/é").stderr


def test_it_manages_users_over_tls(tmp_path):
    files = Certificates(tmp_path)
    settings = {"tls_certificate": str(files.certificate), "tls_key": str(files.key), "admin_password": "first one"}
    with BrokerInstance(
        BrokerOptions(data="memory", http=f"tls://{LOOPBACK}:0", admin_user="root", **settings)
    ) as broker:
        admin = Management(urlsplit(broker.http_url).port, None, "--ssl", f"--ssl-ca-cert-file={files.ca}")
        root, ann = ["-u", "root", "-p", "first one"], ["-u", "ann", "-p", "pw", "-V", "shop"]
        assert "Access refused" in admin.run("list", "queues").stderr
        admin(*root, "declare", "vhost", "name=shop")
        admin(*root, "declare", "user", "name=ann", "password=pw", "tags=")
        admin(*root, "declare", "permission", "vhost=shop", "user=ann", "configure=^ann", "write=", "read=")
        admin(*ann, "declare", "queue", "name=ann.jobs")
        assert "Access refused" in admin.run(*ann, "declare", "queue", "name=bob.jobs").stderr


@pytest.mark.parametrize("version", ["0-9-1", "0-10"])
def test_it_shows_and_closes_a_connection(ours, version):
    ours.ask("PUT", "/queues/%2F/q")
    with amqp_connect(ours.amqp_url, version=version) as connection:
        connection.consume("q")
        [shown] = ours.json("list", "connections")
        assert shown["protocol"] == f"AMQP {version}" and shown["recv_oct"] > 0 and shown["send_oct"] > 0
        [consumer] = ours.get("/queues/%2F/q")["consumer_details"]
        assert consumer["channel_details"]["connection_name"] == shown["name"]
        ours("close", "connection", f"name={shown['name']}")
        wait_until(lambda: ours.ask("GET", "/connections/" + quote(shown["name"]))[0] == 404, "it to close")


def test_it_lists_the_consumers_of_amqp_1_0(ours):
    ours.ask("PUT", "/queues/%2F/q")
    with contextlib.closing(BlockingConnection(ours.amqp_url)) as connection:
        connection.create_receiver("q", name="mine")
        assert ours("--format=tsv", "list", "consumers", "consumer_tag", "queue.name").endswith("mine\tq\n")


def sorted_rows(file, section):
    return sorted(json.dumps(row, sort_keys=True) for row in file[section] if row.get("vhost") == "shop")


def test_definitions_travel_from_rabbitmq_and_back(ours, rabbit, tmp_path):
    everything = {"configure": ".*", "write": ".*", "read": ".*"}
    for method, path, body in [
        ("PUT", "/vhosts/shop", {}),
        ("PUT", "/users/ann", {"password": "pässword", "tags": "administrator"}),
        ("PUT", "/permissions/shop/ann", everything),
        ("PUT", "/topic-permissions/shop/ann", {"exchange": "news", "write": "^a", "read": ""}),
        ("PUT", "/policies/shop/short", {"pattern": "^tmp", "definition": {"max-length": 3}}),
        ("PUT", "/vhost-limits/shop/max-queues", {"value": 50}),
        ("PUT", "/exchanges/shop/news", {"type": "headers", "durable": True, "arguments": {"alternate-exchange": "x"}}),
        ("PUT", "/queues/shop/orders", {"durable": True, "arguments": {"x-queue-type": "quorum"}}),
        ("PUT", "/queues/shop/tmp", {"durable": False, "arguments": {"x-message-ttl": 5000, "x-max-priority": 3}}),
        ("POST", "/bindings/shop/e/news/q/orders", {"arguments": {"x-match": "any", "kind": "order"}}),
        ("POST", "/bindings/shop/e/amq.topic/e/news", {"routing_key": "#"}),
    ]:
        assert rabbit.ask(method, path, body)[0] < 300, path
    theirs_path, ours_path, ann = tmp_path / "rabbit.json", tmp_path / "qmesh.json", ["-u", "ann", "-p", "pässword"]
    rabbit("export", theirs_path)
    ours("import", theirs_path)
    ours(*ann, "export", ours_path)
    theirs, exported = json.loads(theirs_path.read_text()), json.loads(ours_path.read_text())
    _, report = ours.ask("POST", "/definitions", theirs, login="ann:pässword")
    assert {(each["kind"], each["name"]) for each in report["not_imported"]} == {
        ("user", "guest"),
        ("permission", "guest"),
        ("permission", "ann"),
        ("topic permission", "ann"),
    }
    credentials = pika.PlainCredentials("ann", "pässword")
    address = urlsplit(ours.amqp_url)
    with pika.BlockingConnection(
        pika.ConnectionParameters(address.hostname, address.port, "shop", credentials)
    ) as pikas:
        channel = pikas.channel()
        channel.confirm_delivery()
        channel.basic_publish("amq.topic", "a", b"hi", pika.BasicProperties(headers={"kind": "order"}))
        assert channel.basic_get("orders")[2] == b"hi"

    assert rabbit.ask("DELETE", "/vhosts/shop")[0] == rabbit.ask("DELETE", "/users/ann")[0] == 204
    rabbit("import", ours_path)
    back = rabbit.get("/definitions")
    for section in "queues", "exchanges", "bindings", "policies", "parameters":
        assert sorted_rows(theirs, section) == sorted_rows(exported, section) == sorted_rows(back, section) != []


def test_the_qmesh_command_leaves_rabbitmq_alone(rabbit):
    rabbit("declare", "queue", "name=precious")
    arguments = ["queue", "delete", "precious", "--yes", "--url", f"http://{LOOPBACK}:{rabbit.port}"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 3
    assert "is RabbitMQ, not qmesh" in result.stderr
    assert rabbit.ask("DELETE", "/queues/%2F/precious")[0] == 204
