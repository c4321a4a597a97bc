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
        ("global parameter", "cluster_tags"),
        ("global parameter", "internal_cluster_id"),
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


def message(**fields):
    return {"routing_key": "q", "payload": "hello", "payload_encoding": "string", "properties": {}} | fields


PROPERTIES = {"delivery_mode": 2, "headers": {"a": [1, {"b": "c"}]}, "timestamp": 5, "expiration": "990000"}
STEPS = [
    ("GET", "/whoami", None),
    ("PUT", "/vhosts/same", {}),
    ("PUT", "/vhosts/same", {}),
    ("PUT", "/queues/same/q", {"durable": True}),
    ("PUT", "/queues/same/q", {"durable": True}),
    ("PUT", "/queues/same/q", {"durable": False}),
    ("PUT", "/queues/same/amq.q", {}),
    ("PUT", "/queues/none/q", {}),
    ("PUT", "/exchanges/same/x", {"type": "topic", "durable": True}),
    ("PUT", "/exchanges/same/x", {"type": "direct", "durable": True}),
    ("GET", "/exchanges/same/x", None),
    ("GET", "/exchanges/same/amq.default", None),
    ("GET", "/queues/same?page=1&page_size=2&name=Q&sort=name&columns=name,type", None),
    ("POST", "/bindings/same/e/x/q/q", {"routing_key": "a.#/~ é*"}),
    ("POST", "/bindings/same/e/x/e/amq.direct", {}),
    ("POST", "/bindings/same/e/x/q/none", {}),
    ("GET", "/queues/same/q/bindings", None),
    ("GET", "/exchanges/same/amq.direct/bindings/destination", None),
    ("GET", "/bindings/same/e/x/e/amq.direct/~", None),
    ("DELETE", "/exchanges/same/x?if-unused=true", None),
    ("DELETE", "/bindings/same/e/x/e/amq.direct/~", None),
    ("DELETE", "/bindings/same/e/x/e/amq.direct/~", None),
    ("POST", "/exchanges/same/amq.default/publish", message(properties=PROPERTIES)),
    ("POST", "/exchanges/same//publish", message(payload="/w==", payload_encoding="base64", properties={"type": "t"})),
    ("POST", "/exchanges/same/x/publish", message()),
    ("POST", "/queues/same/q/get", {"count": 5, "ackmode": "ack_requeue_true", "encoding": "auto", "truncate": 2}),
    ("POST", "/queues/same/q/get", {"count": 1, "ackmode": "ack_requeue_false", "encoding": "base64"}),
    ("DELETE", "/queues/same/q?if-empty=true", None),
    ("DELETE", "/queues/same/q/contents", None),
    ("GET", "/aliveness-test/same", None),
    ("GET", "/health/checks/alarms", None),
    ("PUT", "/users/bob", {"password": "pw", "tags": "monitoring"}),
    ("PUT", "/permissions/same/bob", {"configure": "^a", "write": "", "read": ".*"}),
    ("PUT", "/permissions/same/bob", {"configure": "(", "write": "", "read": ".*"}),
    ("GET", "/users/bob/permissions", None),
    ("DELETE", "/users/bob", None),
    ("DELETE", "/queues/same/q", None),
    ("DELETE", "/queues/same/q", None),
    ("DELETE", "/vhosts/same", None),
]
OUR_OWN = {"uptime", "blocked", "topics", BrokerOptions().name}  # the last is the node's name, as a key
OUR_OWN_PATHS = ("throttled", "consumer_details/0/messages_unacknowledged", "/consumers/0/messages_unacknowledged")


def differences(mine, theirs, same=lambda a, b: a == b, at=""):
    """RabbitMQ says more than qmesh does. What qmesh says must be the same."""
    if isinstance(mine, dict) and isinstance(theirs, dict):
        pairs = [(key, value, theirs.get(key, KeyError)) for key, value in mine.items() if not is_our_own(at, key)]
    elif isinstance(mine, list) and isinstance(theirs, list) and (len(mine) == len(theirs) or same is same_type):
        pairs = [(index, *pair) for index, pair in enumerate(zip(mine, theirs, strict=False))]
    else:
        return [] if same(mine, theirs) else [(at, mine, theirs)]
    return [each for key, a, b in pairs for each in differences(a, b, same, f"{at}/{key}")]


def is_our_own(at, key):
    return key in OUR_OWN or f"{at}/{key}".endswith(OUR_OWN_PATHS)


def same_type(a, b):
    return type(a) is type(b)


def test_the_same_requests_get_the_same_answers(ours, rabbit):
    found = []
    for step in STEPS:
        (status, mine), (their_status, theirs) = ours.ask(*step), rabbit.ask(*step)
        if status >= 400:
            mine, theirs = sorted(mine), sorted(theirs)  # the words are qmesh's own
        found += differences([status, mine], [their_status, theirs], at=" ".join(step[:2]))
    assert not found, "\n".join(map(str, found))


def test_live_figures_have_rabbitmqs_names_and_types(ours, rabbit):
    with contextlib.ExitStack() as stack:
        for broker in ours, rabbit:
            channel = stack.enter_context(pika.BlockingConnection(pika.URLParameters(broker.amqp_url))).channel()
            channel.queue_declare("live")
            channel.basic_publish("", "live", b"hi")
            channel.basic_ack(next(channel.consume("live"))[0].delivery_tag)
        for path in [
            "/overview",
            "/nodes",
            "/queues/%2F/live",
            "/connections",
            "/channels",
            "/consumers",
            "/vhosts/%2F",
        ]:
            assert_same_shape(ours.get(path), rabbit, path)


def assert_same_shape(mine, rabbit, path):
    assert mine
    with contextlib.suppress(TimeoutError):  # RabbitMQ gathers its figures every 5 s
        wait_until(lambda: not differences(mine, rabbit.get(path) or None, same_type, path), "its figures", timeout=40)
    assert differences(mine, rabbit.get(path) or None, same_type, path) == []


def test_the_qmesh_command_leaves_rabbitmq_alone(rabbit):
    rabbit("declare", "queue", "name=precious")
    arguments = ["queue", "delete", "precious", "--yes", "--url", f"http://{LOOPBACK}:{rabbit.port}"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 3
    assert "is RabbitMQ, not qmesh" in result.stderr
    assert rabbit.ask("DELETE", "/queues/%2F/precious")[0] == 204
