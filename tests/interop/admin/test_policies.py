"""Policies, expiry and virtual hosts' settings: the same steps on qmesh and on RabbitMQ must look the same."""

import contextlib
import time
import uuid
from random import Random

import pika
import pytest
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker, NackError
from proton.utils import BlockingConnection, LinkDetached

from qmesh import amqp_connect
from tests.support.processes import wait_until

SETTLE_SECONDS = 20  # RabbitMQ applies a policy, and gathers its figures, in the background
DEAD = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}


class Host:
    """A fresh virtual host on one broker."""

    def __init__(self, api, name):
        self.api, self.name = api, name
        self.url = api.amqp_url.rpartition("/")[0] + "/" + name
        assert api.ask("PUT", f"/vhosts/{name}", {})[0] == 201
        self.connection = pika.BlockingConnection(pika.URLParameters(self.url))
        self.reopen()

    def reopen(self):
        self.channel = self.connection.channel()
        self.channel.confirm_delivery()

    def close(self):
        self.connection.close()
        self.api.ask("DELETE", f"/vhosts/{self.name}")

    def ask(self, method, kind, rest="", body=None):
        return self.api.ask(method, f"/{kind}/{self.name}{rest}", body)

    def put_policy(self, name, pattern, definition, kind="policies", **fields):
        status, answer = self.ask("PUT", kind, f"/{name}", {"pattern": pattern, "definition": definition, **fields})
        assert status < 300, answer

    def declare(self, name, **arguments):
        table = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
        self.channel.queue_declare(name, durable=True, arguments=table)

    def publish(self, key, count=1, exchange="", **properties):
        """How many were confirmed."""
        confirmed = 0
        for number in range(count):
            with contextlib.suppress(NackError):
                self.channel.basic_publish(exchange, key, b"%d" % number, pika.BasicProperties(**properties))
                confirmed += 1
        return confirmed

    def depth(self, name):
        return self.channel.queue_declare(name, passive=True).method.message_count

    def take(self, name, count):
        wait_until(lambda: self.depth(name) >= count, f"{count} messages in {name}", SETTLE_SECONDS)
        taken = [self.channel.basic_get(name, auto_ack=True) for _ in range(self.depth(name))]
        for _, properties, _ in taken:
            for death in (properties.headers or {}).get("x-death", []):
                del death["time"]
        return [(got.routing_key, properties.expiration, properties.headers, body) for got, properties, body in taken]


@pytest.fixture
def hosts(ours, rabbit):
    name = uuid.uuid4().hex[:8]
    with contextlib.closing(Host(ours, name)) as mine, contextlib.closing(Host(rabbit, name)) as theirs:
        yield mine, theirs


def assert_same(hosts, play):
    mine, theirs = map(play, hosts)
    assert mine == theirs
    return mine


def random_policies(random):
    keys = {
        "max-length": lambda: random.randrange(1, 9),
        "message-ttl": lambda: random.randrange(10**6, 10**7),
        "overflow": lambda: random.choice(["drop-head", "reject-publish"]),
        "delivery-limit": lambda: random.choice([-1, 2, 5]),
        "queue-version": lambda: 2,
        "dead-letter-exchange": lambda: "dlx",
        "alternate-exchange": lambda: "spare",
        "queue-mode": lambda: "lazy",
        "max-age": lambda: "7D",
    }
    patterns = [".*", "^a", r"\.x$", r"^(?!a\.)", r"\d", "^[[:alpha:]]+$", r"(?<!\.x)$", "^((?!1).)*$"]
    for priority in random.sample(range(-5, 20), 9):
        kind = random.choice(["policies", "policies", "operator-policies"])
        chosen = random.sample(list(keys)[: 5 if kind == "operator-policies" else None], random.randrange(1, 4))
        apply_to = random.choice(["all", "queues", "classic_queues", "quorum_queues", "exchanges"])
        fields = {"kind": kind, "priority": priority, "apply-to": apply_to}
        yield f"p{random.randrange(6)}", random.choice(patterns), {key: keys[key]() for key in chosen}, fields


def test_the_same_policies_apply(hosts):
    names = ["a", "a.x", "b1", "b.x"]
    for host in hosts:
        for name in names:
            host.declare(name)
            host.declare(f"{name[0]}q{name[1:]}", queue_type="quorum")
            host.channel.exchange_declare(name, durable=True)

    def look(host):
        columns = "?disable_stats=true&columns=name,policy,operator_policy,effective_policy_definition"
        rows = host.ask("GET", "queues", columns)[1] + host.ask("GET", "exchanges", columns)[1]
        rows = [row for row in rows if row["name"]]  # no policy can change the default exchange
        return [{key: value for key, value in row.items() if value} for row in rows]

    for seed in range(6):
        for name, pattern, definition, fields in random_policies(Random(seed)):
            for host in hosts:
                host.put_policy(name, pattern, definition, **fields)
        mine = look(hosts[0])
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: look(hosts[1]) == mine, "RabbitMQ's figures", SETTLE_SECONDS)  # noqa: B023
        assert mine == look(hosts[1]), seed
        assert any("policy" in row for row in mine)


def test_limits_and_dead_lettering_hold_beside_declared_arguments(hosts):
    def play(host):
        host.declare("dead")
        host.declare("own.dead")
        host.declare("q.live")
        host.publish("q.live", 5)
        host.put_policy("p", "^q", {"max-length": 3, **DEAD})
        seen = [host.take("dead", 2), host.take("q.live", 3)]
        host.put_policy("cap", "capped", {"max-length": 2, "overflow": "reject-publish"}, "operator-policies")
        host.declare("q.lower", max_length=1, dead_letter_exchange="", dead_letter_routing_key="own.dead")
        host.declare("q.higher", max_length=9)
        host.declare("q.capped")
        host.declare("q.capped.own", overflow="drop-head")
        for name, kept in ("q.lower", 1), ("q.higher", 3), ("q.capped", 2), ("q.capped.own", 2):
            seen += [host.publish(name, 4), host.take(name, kept)]
        return [*seen, host.take("own.dead", 3), host.take("dead", 3)]

    assert_same(hosts, play)


def test_an_exchange_takes_its_alternate_from_a_policy(hosts):
    def play(host):
        host.declare("spare")
        host.channel.queue_bind("spare", "amq.fanout")
        host.channel.exchange_declare("x")
        host.publish("before", exchange="x")
        host.put_policy("p", "^x$", {"alternate-exchange": "amq.fanout"})
        host.publish("after", exchange="x")
        return host.take("spare", 1)

    assert len(assert_same(hosts, play)) == 1


@pytest.mark.parametrize("type", ["classic", "quorum"])
def test_messages_expire_by_the_shortest_ttl(hosts, type):
    def play(host):
        host.declare("dead")
        host.put_policy("short", "^short", {"message-ttl": 50, **DEAD})
        host.put_policy("long", "^long", {"message-ttl": 3_600_000, **DEAD})
        seen = []
        for name, arguments, expiration in [
            ("short.policy", {"message_ttl": 3_600_000}, "3600000"),
            ("long.argument", {"message_ttl": 50}, None),
            ("long.message", {}, "50"),
            ("long.zero", {"message_ttl": 0}, None),
        ]:
            host.declare(name, queue_type=type, **arguments)
            host.publish(name, 2, expiration=expiration)
            seen += [host.take("dead", 2), host.depth(name)]
        # Only the head expires, so a message waits behind one that lives longer.
        host.publish("long.message")
        host.publish("long.message", expiration="1")
        time.sleep(0.2)
        seen += [host.depth("long.message"), host.channel.basic_get("long.message", auto_ack=True)[2]]
        return [*seen, host.take("dead", 1)]

    assert_same(hosts, play)


def test_a_retry_loop_counts_its_deaths_and_an_unused_queue_expires(hosts):
    def play(host):
        host.put_policy("work", "^work", {"dead-letter-exchange": "", "dead-letter-routing-key": "wait"})
        host.put_policy("wait", "^wait", {"message-ttl": 10, **DEAD, "dead-letter-routing-key": "work"})
        host.put_policy("brief", "^brief", {"expires": 100})
        for name in "work", "wait", "brief":
            host.declare(name)
        host.publish("work")
        for _ in range(2):
            host.channel.basic_reject(wait_until(lambda: host.channel.basic_get("work")[0], "it").delivery_tag, False)
        wait_until(lambda: host.ask("GET", "queues", "/brief")[0] == 404, "the queue to expire", SETTLE_SECONDS)
        return host.take("work", 1)

    assert_same(hosts, play)


def test_a_quorum_queue_dead_letters_at_the_default_delivery_limit(hosts):
    def play(host):
        host.declare("dead")
        host.put_policy("p", "^q", DEAD)
        host.declare("q", queue_type="quorum")
        host.publish("q")
        count = 0
        for got, _, _ in host.channel.consume("q", inactivity_timeout=2):
            if got is None or count > 30:
                break
            count += 1
            host.channel.basic_reject(got.delivery_tag)
        [(_, _, headers, _)] = host.take("dead", 1)
        return count, headers["x-death"]

    assert assert_same(hosts, play)[0] == 21


def test_a_virtual_host_has_its_metadata_default_type_and_limits(hosts):
    def play(host):
        settings = {"description": "Shop", "tags": "a,b", "default_queue_type": "quorum"}
        seen = [host.ask("PUT", "vhosts", "", settings)[0]]
        seen += [host.ask("GET", "vhosts", "?columns=description,tags,default_queue_type,metadata")]
        host.declare("plain")
        host.declare("named", queue_type="classic")
        host.channel.queue_declare("brief", auto_delete=True)
        seen += [host.ask("GET", "queues", "?columns=name,type")]
        for limit, value in ("max-queues", 3), ("max-connections", 1), ("max-other", 1):
            seen += [host.ask("PUT", "vhost-limits", f"/{limit}", {"value": value})[0]]
        with pytest.raises(ChannelClosedByBroker) as refusal:
            host.declare("fourth")
        with pytest.raises(AMQPConnectionError, match=r"530.*connection limit"):
            pika.BlockingConnection(pika.URLParameters(host.url))
        seen += [refusal.value.reply_code, host.ask("DELETE", "vhost-limits", "/max-connections")]
        pika.BlockingConnection(pika.URLParameters(host.url)).close()
        return [*seen, host.ask("GET", "vhost-limits")]

    assert_same(hosts, play)


def test_the_same_requests_about_policies_get_the_same_answers(hosts):
    good = {"pattern": "^a", "definition": {"max-length": 1}}
    bodies = [
        good,
        good | {"priority": 2, "apply-to": "queues"},
        good | {"pattern": "("},
        good | {"apply-to": "topics"},
        *(good | {"definition": each} for each in ({}, {"other": 1}, {"max-length": -1}, {"expires": 0}, DEAD)),
        {"pattern": "^a"},
    ]

    def play(host):
        answers = []
        for kind in "policies", "operator-policies":
            for body in bodies:
                answers += [(body, host.ask("PUT", kind, "/p", body)[0]), host.ask("GET", kind, "/p")]
            answers += [host.ask("GET", kind), *(host.ask(method, kind, "/p")[0] for method in ("DELETE", "GET") * 2)]
        return answers

    assert_same(hosts, play)


def test_one_virtual_hosts_definitions_travel_both_ways(hosts):
    for source, target in hosts, hosts[::-1]:
        source.ask("PUT", "vhosts", "", {"description": "Shop"})
        source.put_policy(f"p{source.api.port}", "^q", DEAD)
        source.put_policy(f"p{source.api.port}", "^q", {"max-length": 1}, "operator-policies")
        source.ask("PUT", "vhost-limits", "/max-queues", {"value": source.api.port})
        status, report = target.ask("POST", "definitions", "", source.ask("GET", "definitions")[1])
        assert status < 300 and not (report and report["not_imported"]), report
        for kind in "policies", "operator-policies", "vhost-limits":
            assert assert_same(hosts, lambda host: sorted(host.ask("GET", kind)[1], key=lambda row: row.get("name")))  # noqa: B023


def test_a_consumer_timeout_ends_a_consumer_of_each_protocol_and_keeps_its_message(ours):
    """RabbitMQ looks only once a minute, so it isn't asked."""
    ours.ask("PUT", "/queues/%2F/q", {"arguments": {"x-consumer-timeout": 200}})
    with pika.BlockingConnection(pika.URLParameters(ours.amqp_url)) as connection:
        channel = connection.channel()
        channel.basic_publish("", "q", b"work")
        with pytest.raises(ChannelClosedByBroker, match=r"406.*timed out"):
            for got, _, _ in channel.consume("q", inactivity_timeout=SETTLE_SECONDS):
                assert got
    with contextlib.closing(BlockingConnection(ours.amqp_url)) as connection:
        receiver = connection.create_receiver("q")
        assert receiver.receive(10).body == b"work"
        with pytest.raises(LinkDetached, match="timed out"):
            receiver.receive(10)
    with amqp_connect(ours.amqp_url, version="0-10") as connection:
        connection.consume("q")
        counts = "/queues/%2F/q?columns=consumers,messages_ready"
        wait_until(lambda: ours.get(counts) == {"consumers": 0, "messages_ready": 1}, "the timeout", SETTLE_SECONDS)
