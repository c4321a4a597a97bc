"""RabbitMQ's HTTP API reference, route by route: the same requests must get the same answers from both brokers."""

import contextlib
import re
import time
import uuid
from urllib.parse import quote

import pika
import pytest

from tests.interop.admin.comparing import MANUAL, differences

SETTLE_SECONDS = 15  # RabbitMQ gathers its figures in the background
ALL = {"configure": ".*", "write": ".*", "read": ".*"}
POLICY = {"pattern": "^q", "definition": {"max-length": 9}, "priority": 2, "apply-to": "queues"}
MESSAGE = {"properties": {}, "routing_key": "q", "payload": "text", "payload_encoding": "string"}
GET = {"count": 5, "ackmode": "ack_requeue_false", "encoding": "auto"}


class Both:
    """Asks both brokers. `V` in a path is a fresh virtual host, and `{word}` is each broker's own value."""

    def __init__(self, *apis):
        self.apis, self.vhost, self.found = apis, uuid.uuid4().hex[:8], []
        self.words = [{"node": api.get("/overview")["node"]} for api in apis]

    def ask(self, request, body):
        method, path = re.sub(r"\bV\b", self.vhost, request).split()
        quoted = [{word: quote(str(value), safe="") for word, value in words.items()} for words in self.words]
        return [api.ask(method, path.format(**words), body) for api, words in zip(self.apis, quoted, strict=True)]

    def same(self, request, body=None, own=(), only=None):
        """`only` picks the rows of a broker-wide list that this test has made. Returns the two answers."""
        deadline = time.monotonic() + SETTLE_SECONDS * (request.startswith("GET") and not self.found)
        while True:
            (status, mine), (expected, theirs) = self.ask(request, body)
            if status != expected:
                found = [f"{status} {mine}, and not {expected} {theirs}"]
            elif status >= 400 and status != 503:
                found = list(differences(mine, theirs | {"reason": ""}, ["reason"]))
            elif only:
                found = list(differences(*([r for r in rows if self.vhost in r[only]] for rows in (mine, theirs)), own))
            else:
                found = list(differences(mine, theirs, ["reason", *own]))
            if not found or time.monotonic() > deadline:
                self.found += [f"{request} {body or ''}: {each}" for each in found]
                return mine, theirs
            time.sleep(0.2)

    def differ(self, request, body=None, *, ours, theirs, manual):
        """A deliberate difference in status. `manual` is a phrase of its row in the manual's table."""
        if (statuses := [status for status, _ in self.ask(request, body)]) != [ours, theirs]:
            self.found.append(f"{request} {body or ''}: {statuses}, and not {[ours, theirs]}")
        if manual not in MANUAL:
            self.found.append(f"{request}: the manual doesn't say {manual!r}")

    def name(self, word, mine, theirs):
        self.words[0][word], self.words[1][word] = mine, theirs

    @contextlib.contextmanager
    def channels(self):
        urls = [f"{api.amqp_url.rpartition('/')[0]}/{self.vhost}?heartbeat=30&channel_max=99" for api in self.apis]
        connections = [pika.BlockingConnection(pika.URLParameters(url)) for url in urls]
        yield [each.channel() for each in connections]
        for each in connections:
            with contextlib.suppress(pika.exceptions.AMQPError):
                each.close()


@pytest.fixture
def both(ours, rabbit):
    both = Both(ours, rabbit)
    both.same("PUT /vhosts/V")
    yield both
    both.ask("DELETE /vhosts/V", None)
    assert not both.found, "\n".join(both.found)


def test_the_broker_and_its_node(both):
    both.same("GET /overview", own=["*_totals", "message_stats", "churn_rates"])
    churn = ["connection_c*", "channel_c*", "queue_d*", "queue_created"]
    both.same("GET /nodes", own=["name", *churn])
    both.same("GET /nodes/{node}", own=["name", *churn])
    both.same("GET /nodes/nobody@nowhere")
    both.same("GET /cluster-name", own=["name"])
    both.same("GET /whoami")
    both.same("GET /auth")
    both.same("GET /version", own=[""])
    both.same("GET /extensions", own=[""])
    both.same("POST /rebalance/queues")
    both.same("GET /no-such-path")
    both.same("GET /federation-links")
    both.same("GET /stream/connections")
    both.differ("GET /nodes/{node}/memory", ours=404, theirs=200, manual="/nodes/NODE/memory")
    both.differ("GET /auth/attempts/{node}", ours=404, theirs=200, manual="/auth/attempts")
    both.differ("GET /auth/attempts/{node}/source", ours=404, theirs=200, manual="/auth/attempts")
    both.differ("GET /auth/hash_password/x", ours=404, theirs=200, manual="/auth/hash_password")
    both.differ("PUT /cluster-name", {"name": "c"}, ours=400, theirs=204, manual="/cluster-name")
    both.same("GET /global-parameters/cluster_name", own=["value"])
    both.same("GET /global-parameters", own=[""])
    both.same("GET /global-parameters/none")
    both.differ("PUT /global-parameters/V", {"value": 1}, ours=400, theirs=201, manual="/global-parameters")
    both.differ("DELETE /global-parameters/V", ours=400, theirs=204, manual="/global-parameters")


def test_features(both):
    mine, theirs = ({flag["name"]: flag for flag in flags} for flags in both.same("GET /feature-flags", own=[""]))
    assert "stream_queue" in mine  # NServiceBus won't start without it
    for name, flag in mine.items():
        both.found += differences(flag, theirs[name], own=["desc", "doc_url", "provided_by", "stability"])
    both.same("PUT /feature-flags/stream_queue/enable", {})
    both.same("PUT /feature-flags/none/enable", {})
    both.same("GET /deprecated-features", own=[""])
    both.same("GET /deprecated-features/used", own=[""])


def test_health_checks(both):
    both.name("port", *(api.port for api in both.apis))
    for check in [
        "alarms",
        "local-alarms",
        "virtual-hosts",
        "node-is-quorum-critical",
        "is-in-service",
        "below-node-connection-limit",
        "ready-to-serve-clients",
        "metadata-store/initialized",
        "metadata-store/initialized/with-data",
        "quorum-queues-without-elected-leaders/all-vhosts/",
        "port-listener/{port}",
        "port-listener/1",
        "port-listener/x",
        "certificate-expiration/1/months",
        "certificate-expiration/2/Weeks",
        "certificate-expiration/1/seconds",
        "certificate-expiration/x/days",
        "protocol-listener/amqp",
        "protocol-listener/AMQP0-9-1,http",
        "protocol-listener/amqp10",
        "protocol-listener/amqps",
        "protocol-listener/amqp,mqtt",
        "protocol-listener/stomp1.2",
        "protocol-listener/https",
    ]:
        both.same(f"GET /health/checks/{check}", own=["port", "ports", "protocols"])
    both.same("GET /healthchecks/node")
    both.same("GET /aliveness-test/V")
    both.same("GET /aliveness-test/none")


def test_virtual_hosts(both):
    for body in [
        {"description": "Shop", "tags": "a,b", "default_queue_type": "quorum", "tracing": False},
        {"description": "", "tags": ["c"], "default_queue_type": "classic"},
    ]:
        both.same("PUT /vhosts/V", body)
        both.same("GET /vhosts/V")
    both.same("GET /vhosts", only="name")
    both.same("POST /vhosts/V/deletion/protection")
    both.same("GET /vhosts/V")
    both.same("DELETE /vhosts/V")
    both.same("DELETE /vhosts/V/deletion/protection")
    both.same("POST /vhosts/V/start/{node}")
    for request in ["GET /vhosts/none", "DELETE /vhosts/none", "POST /vhosts/none/deletion/protection"]:
        both.same(request)
    both.same("PUT /vhosts/V-2", {"protected_from_deletion": True})
    both.differ("DELETE /vhosts/V-2", ours=412, theirs=204, manual="`protected_from_deletion`")
    both.differ("PUT /vhosts/V", {"default_queue_type": "none"}, ours=400, theirs=204, manual="`default_queue_type`")
    both.differ("PUT /vhosts/V", {"tracing": True}, ours=400, theirs=204, manual="`tracing`")


def test_users_and_permissions(both):
    for body in [{"password": "a secret", "tags": "monitoring,x"}, {"password": "another", "tags": ["management"]}]:
        both.same("PUT /users/V", body)
        both.same("GET /users/V")
    both.same("PUT /users/V-2", {"password_hash": "", "tags": ""})
    both.same("PUT /users/V-3", {"password_hash": "not base64", "tags": ""})
    both.same("GET /users", only="name")
    for body in [ALL, ALL | {"read": "^a"}, {"read": ".*"}, ALL | {"read": "("}]:
        both.same("PUT /permissions/V/V", body)
    both.same("PUT /permissions/V/none", ALL)
    both.same("PUT /permissions/none/V", ALL)
    both.same("GET /users/without-permissions", only="name")
    both.same("GET /permissions", only="user")
    both.same("GET /vhosts/V/permissions", only="user")
    for path in [
        "permissions/V/V",
        "permissions/V/V-2",
        "users/V/permissions",
        "users/none",
        "users/none/permissions",
        "vhosts/none/permissions",
        "topic-permissions",
        "users/V/topic-permissions",
        "vhosts/V/topic-permissions",
        "topic-permissions/V/V",
    ]:
        both.same(f"GET /{path}")
    both.same("DELETE /topic-permissions/V/V")
    narrow = {"exchange": "amq.topic", "write": "^a", "read": ".*"}
    both.differ("PUT /topic-permissions/V/V", narrow, ours=400, theirs=201, manual="/topic-permissions")
    for _ in range(2):
        both.same("DELETE /permissions/V/V")
        both.same("DELETE /users/V")
    both.same("POST /users/bulk-delete", {})
    both.same("POST /users/bulk-delete", {"users": [f"{both.vhost}-2", "none"]})
    both.same("GET /users", only="name")


def test_limits(both):
    both.same("PUT /users/V", {"password": "a secret", "tags": ""})
    for kind, limit in [("vhost", "max-queues"), ("user", "max-channels")]:
        for name, body in [(limit, {"value": 5}), ("max-connections", {"value": 7}), ("none", {"value": 1})]:
            both.same(f"PUT /{kind}-limits/V/{name}", body)
        both.same(f"PUT /{kind}-limits/V/{limit}", {"value": "many"})
        both.same(f"GET /{kind}-limits", only=kind)
        both.same(f"DELETE /{kind}-limits/V/{limit}")
        both.same(f"GET /{kind}-limits/V")
    both.same("DELETE /users/V")


def test_policies_and_parameters(both):
    for kind in ["policies", "operator-policies"]:
        for body in [POLICY, POLICY, {"pattern": "", "definition": {"expires": 9999}}, {"pattern": ""}]:
            both.same(f"PUT /{kind}/V/p", body)
            both.same(f"GET /{kind}/V/p")
        both.same(f"GET /{kind}", only="vhost")
        for request in ["GET /%s/V", "GET /%s/none", "DELETE /%s/V/p", "DELETE /%s/V/p", "GET /%s/V/p"]:
            both.same(request % kind)
    for component, name, value in [("operator_policy", "p", POLICY), ("vhost-limits", "limits", {"max-queues": 3})]:
        path = f"/parameters/{component}/V/{name}"
        for body in [{"value": value}, {"value": value}, {}]:
            both.same(f"PUT {path}", body)
        both.same("GET /parameters", only="vhost")
        both.same(f"GET /parameters/{component}", only="vhost")
        both.same(f"GET /parameters/{component}/V")
        for method in ["GET", "DELETE", "GET", "DELETE"]:
            both.same(f"{method} {path}")
    both.same("PUT /parameters/shovel/V/s", {"value": {}})


def test_exchanges(both):
    whole = {"type": "topic", "durable": True, "auto_delete": True, "internal": True, "arguments": {"a": 1}}
    for name, body in [
        ("x", whole),
        ("x", whole),
        ("y", {"durable": True}),
        ("z", {"type": "direct", "durable": "false"}),
    ]:
        both.same(f"PUT /exchanges/V/{name}", body)
        both.same(f"GET /exchanges/V/{name}")
    for name, body in [("x", whole | {"type": "direct"}), ("bad", {"type": "none"}), ("amq.mine", {"type": "direct"})]:
        both.same(f"PUT /exchanges/V/{name}", body)
    both.same("PUT /exchanges/none/x", whole)
    both.same("GET /exchanges", only="vhost")
    for path in ["V", "V/amq.default", "V/none", "none", "V?page=1&page_size=2&name=%5E.%24&use_regex=true"]:
        both.same(f"GET /exchanges/{path}")
    both.same("POST /bindings/V/e/y/e/z", {})
    for path in ["y?if-unused=true", "y", "y", "amq.direct", "amq.default"]:
        both.same(f"DELETE /exchanges/V/{path}")
    both.same("POST /exchanges/V/x/publish", MESSAGE)


def test_queues(both):
    both.same("PUT /policies/V/p", POLICY)
    for name, body in [
        ("q", {"durable": True, "auto_delete": False, "arguments": {"x-message-ttl": 60000}}),
        ("q", {"durable": True, "arguments": {"x-message-ttl": 60000}}),
        ("q", {"durable": False}),
        ("transient", {"durable": False}),
        ("untyped", {"type": "", "durable": True}),  # as rabbit-hole sends it
        ("replicated", {"durable": True, "arguments": {"x-queue-type": "quorum", "x-delivery-limit": 3}}),
        ("log", {"durable": True, "arguments": {"x-queue-type": "stream"}}),
    ]:
        both.same(f"PUT /queues/V/{name}", body)
        both.same(f"GET /queues/V/{name}")
    for name, body in [("bad", {"arguments": {"x-message-ttl": -1}}), ("bad", {"durable": 7}), ("amq.mine", {})]:
        both.same(f"PUT /queues/V/{name}", body)
    both.same("PUT /queues/none/q", {})
    both.same("GET /queues", only="vhost")
    both.same("GET /queues/detailed", only="vhost")
    for path in [
        "V",
        "V/none",
        "none",
        "V?disable_stats=true",
        "V?disable_stats=true&enable_queue_totals=true",
        "V?columns=name,arguments",
        "V?page=2&page_size=2&sort=name&sort_reverse=true",
        "V?page=1&name=E",
        "V?page=1&name=%5E%28q%7Clog%29&use_regex=true",
        "V?page=1&name=nothing",
        "V?page=0",
        "V?page=x",
        "V?page=1&page_size=501",
    ]:
        both.same(f"GET /queues/{path}")
    both.differ("GET /queues/V?page=9", ours=200, theirs=400, manual="page past the end")
    both.same("POST /exchanges/V/amq.default/publish", MESSAGE)
    for path in ["q?if-empty=true", "q/contents", "q?if-empty=true&if-unused=true", "q", "q/contents", "log/contents"]:
        both.same(f"DELETE /queues/V/{path}")


def test_what_doesnt_say_is_durable_here(both):
    for kind in ["queues", "exchanges"]:
        both.same(f"PUT /{kind}/V/silent", {})
        assert [answer["durable"] for answer in both.same(f"GET /{kind}/V/silent", own=["durable"])] == [True, False]


def test_bindings(both):
    both.same("PUT /queues/V/q", {"durable": True})
    both.same("PUT /exchanges/V/x", {"type": "topic"})
    for between in ["/bindings/V/e/amq.topic/q/q", "/bindings/V/e/amq.topic/e/x"]:
        for body in [{}, {"routing_key": "a.# /~%é*"}, {"routing_key": "a.# /~%é*"}]:
            both.same(f"POST {between}", body)
        mine, theirs = both.same(f"GET {between}")
        both.name("key", *(max(row["properties_key"] for row in rows if row["routing_key"]) for rows in (mine, theirs)))
        both.same(f"GET {between}/{{key}}")
        both.same(f"POST {between}", {"routing_key": "k", "arguments": {"a": 1}})
    both.same("GET /bindings", only="vhost", own=["properties_key"])
    for path in [
        "bindings/V",
        "queues/V/q/bindings",
        "exchanges/V/amq.topic/bindings/source",
        "exchanges/V/x/bindings/destination",
        "exchanges/V/amq.default/bindings/source",
    ]:
        both.same(f"GET /{path}", own=["properties_key"])
    for method in ["GET", "DELETE", "GET", "DELETE"]:
        both.same(f"{method} /bindings/V/e/amq.topic/q/q/~")
        both.same(f"{method} /bindings/V/e/amq.topic/e/x/{{key}}")
    for path in ["e/none/q/q", "e/x/q/none", "e/amq.default/q/q"]:
        both.same(f"POST /bindings/V/{path}", {})
        both.same(f"GET /bindings/V/{path}")
    both.differ("GET /queues/V/none/bindings", ours=404, theirs=200, manual="bindings of a queue that doesn't exist")


def test_publishing_and_getting(both):
    publish, get = "POST /exchanges/V/amq.default/publish", "POST /queues/V/q/get"
    both.same("PUT /queues/V/q", {"durable": True})
    properties = {"delivery_mode": 2, "priority": 1, "timestamp": 5, "expiration": "60000", "headers": {"a": [1, "b"]}}
    for change in [
        {"properties": properties | {"content_type": "text/plain", "message_id": "m", "user_id": "guest"}},
        {"payload": "/wA=", "payload_encoding": "base64"},
        {"payload": "grüße"},
        {"routing_key": "nowhere"},
        {"payload_encoding": "rot13"},
        {"payload": 5},
        {"properties": {"user_id": "another"}},
    ]:
        both.same(publish, MESSAGE | change)
    both.same(publish, {})
    both.same("POST /exchanges/V//publish", MESSAGE | {"routing_key": "nowhere"})
    both.same("POST /exchanges/V/none/publish", MESSAGE)
    for change in [
        {"ackmode": "ack_requeue_true"},
        {"ackmode": "reject_requeue_true", "encoding": "base64", "truncate": 2},
        {"ackmode": "reject_requeue_false", "count": 1},
        {"encoding": "rot13"},
        {"count": "5"},
        {},
    ]:
        both.same(get, GET | change)
    both.same(get, {})
    both.same("POST /queues/V/none/get", GET)


def test_connections_channels_consumers_and_their_counts(both):
    own = ["name", "connection_name", "port", "peer_port", "connected_at", "*_oct", "message_bytes"]
    with both.channels() as channels:
        for channel in channels:
            channel.queue_declare("q", durable=True, arguments={"x-consumer-timeout": 600_000})
            channel.queue_bind("q", "amq.direct")
            channel.confirm_delivery()
            for key in "qqqqqq-":
                channel.basic_publish("amq.direct", key, b"x")
            channel.basic_ack(channel.basic_get("q")[0].delivery_tag)
            channel.basic_get("q", auto_ack=True)
            channel.basic_reject(channel.basic_get("q")[0].delivery_tag)
            channel.basic_qos(prefetch_count=3)
            channel.basic_consume("q", print, exclusive=True, consumer_tag="c", arguments={"x-priority": 2})
        both.name("channel", *(rows[0]["name"] for rows in both.same("GET /vhosts/V/channels", own=own)))
        both.name("connection", *(rows[0]["name"] for rows in both.same("GET /vhosts/V/connections", own=own)))
        for path in ["connections", "channels", "connections/username/guest"]:
            both.same(f"GET /{path}", own=own, only="vhost")
        for path in [
            "connections/{connection}",
            "connections/{connection}/channels",
            "channels/{channel}",
            "consumers/V",
            "queues/V/q",
            "exchanges/V/amq.direct",
            "connections/none",
            "channels/none",
            "consumers/none",
            "vhosts/none/channels",
            "connections/username/none",
        ]:
            both.same(f"GET /{path}", own=own)
        both.same("GET /vhosts/V?columns=messages,messages_ready,messages_unacknowledged,message_stats")
        both.same("DELETE /connections/{connection}")
    both.same("GET /consumers/V")
    both.same("DELETE /connections/none")
    both.same("DELETE /connections/username/none")


def test_definitions(both):
    definitions = {
        "queues": [{"name": "q", "durable": True, "auto_delete": False, "arguments": {"x-max-length": 5}}],
        "exchanges": [{"name": "x", "type": "topic", "durable": True, "auto_delete": False, "arguments": {}}],
        "bindings": [
            {"source": "x", "destination": "q", "destination_type": "queue", "routing_key": "k", "arguments": {}}
        ],
        "policies": [POLICY | {"name": "p"}],
    }
    both.differ("POST /definitions/V", definitions, ours=200, theirs=204, manual="An import answers 200")
    both.same("GET /definitions/V")
    both.same(
        "GET /definitions",
        own=["users", "vhosts", "permissions", "queues", "exchanges", "bindings", "policies", "*parameters"],
    )
    both.differ("GET /definitions/none", ours=404, theirs=400, manual="a missing virtual host")
    both.same("POST /definitions/none", definitions)
    both.differ("POST /definitions", {"queues": [{"vhost": both.vhost}]}, ours=400, theirs=500, manual="malformed file")
