"""The tools that watch a RabbitMQ see the same in qmesh: rabbit-hole, KEDA's scaler and Prometheus."""

import contextlib
import functools
import itertools
import re
import shutil
import threading
import time
import urllib.request
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from statistics import mean
from urllib.parse import quote_plus

import pika
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.interop.admin.management import Management
from tests.interop.admin.test_policies import Host
from tests.support.processes import LOOPBACK, PATIENCE, free_port, require_tool, run, wait_until
from tests.support.rabbitmq import RabbitMQ


@pytest.fixture(scope="module")
def rabbit():
    port = free_port()
    settings = f"collect_statistics_interval = 500\nprometheus.tcp.ip = {LOOPBACK}\nprometheus.tcp.port = {port}"
    with RabbitMQ(management=True, plugins=["rabbitmq_prometheus"], settings=settings) as server:
        api = Management(server.http_port, server.amqp_url)
        api.metrics_port = port
        yield api


@pytest.fixture
def hosts(ours, rabbit):
    name, ours.metrics_port = uuid.uuid4().hex[:8], ours.port
    with contextlib.closing(Host(ours, name)) as mine, contextlib.closing(Host(rabbit, name)) as theirs:
        yield mine, theirs


def settled(read, expected):
    """RabbitMQ gathers its figures in the background, and a rate takes some seconds on either broker."""
    deadline = time.monotonic() + 40
    while (got := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.3)
    return got


def test_rabbit_hole(hosts, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "go", tmp_path / "go")
    run(require_tool("go", "Go"), "build", "-mod=mod", "-o", "manage", cwd=folder)
    for host in hosts:
        host.declare("busy")
        host.publish("busy", 5)
        host.channel.basic_qos(prefetch_count=2)
        host.channel.basic_consume("busy", print)

    def has_figures(host):
        queue, channels = host.api.get(f"/queues/{host.name}/busy"), host.api.get(f"/vhosts/{host.name}/channels")
        held = [each.get("messages_unacknowledged") for each in (queue, *channels)]
        return held == [2, 2] and queue.get("message_stats", {}).get("publish") == 5

    wait_until(lambda: all(map(has_figures, hosts)), "the figures")
    mine, theirs = (
        run(folder / "manage", f"http://{LOOPBACK}:{host.api.port}", host.name, timeout=PATIENCE).splitlines()
        for host in hosts
    )
    assert mine == theirs
    assert {"queue 3 2 5 1", "channel 2 2 1", "Shop [a b] quorum", "delete vhost 204"} <= set(mine)


# KEDA

MODES = {
    "QueueLength": lambda length, published, delivered: length,
    "MessageRate": lambda length, published, delivered: published,
    "DeliverGetRate": lambda length, published, delivered: delivered,
    "PublishedToDeliveredRatio": lambda length, published, delivered: delivered and published / delivered,
    "ExpectedQueueConsumptionTime": lambda length, published, delivered: (
        delivered and (published - delivered + length) / delivered
    ),
}
"""What the scaler makes of a queue's length and its two rates."""


def scale(host, login, name, operation=None, length="messages"):
    """The scaler's request over HTTP, and its metric in each mode. With an `operation`, the name is a pattern."""
    if operation is None:
        queues = [host.api.ask("GET", f"/queues/{host.name}/{quote_plus(name)}", login=login)[1]]
    else:
        query = f"page=1&use_regex=true&pagination=false&name={quote_plus(name)}&page_size=100"
        page = host.api.ask("GET", f"/queues/{host.name}?{query}", login=login)[1]
        assert page["page_count"] <= 1
        queues = page["items"]

    def figures(queue):
        stats = queue.get("message_stats", {})
        rates = [stats.get(f"{each}_details", {}).get("rate", 0) for each in ("publish", "deliver_get")]
        return queue.get(length, 0), *rates

    combined = list(map(operation or sum, zip(*map(figures, queues), strict=True))) or [0, 0, 0]
    return [metric(*combined) for metric in MODES.values()]


def keep_busy(host, done):
    """Publishes 40 messages a second, and takes 20. The queue's limit keeps its length at 100."""
    with pika.BlockingConnection(pika.URLParameters(host.url)) as connection:
        channel, began = connection.channel(), time.monotonic()
        for step in itertools.count():
            if done.wait(began + step / 20 - time.monotonic()):
                return
            channel.basic_get("jobs.busy", auto_ack=True)
            for _ in range(2):
                channel.basic_publish("", "jobs.busy", b"")


def test_keda_in_each_mode(hosts):
    login, done = f"{hosts[0].name}:a secret", threading.Event()
    for host in hosts:
        host.api.ask("PUT", f"/users/{host.name}", {"password": "a secret", "tags": "monitoring"})
        host.ask("PUT", "permissions", f"/{host.name}", {"configure": "^$", "write": "^$", "read": ".*"})
        for name, count in [("jobs.busy", 100), ("jobs.held", 80), ("other", 50)]:
            host.declare(name, max_length=100)
            host.publish(name, count)
        for _ in range(60):
            host.channel.basic_get("jobs.held")
        with pika.BlockingConnection(
            pika.URLParameters(host.url.replace("guest:guest", login.replace(" ", "%20")))
        ) as own:
            assert own.channel().queue_declare("jobs.held", passive=True).method.message_count == 20  # over AMQP

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(keep_busy, host, done) for host in hosts]
        try:
            for trigger, expected in [
                (["jobs.busy"], [100, 40, 20, 2, 6]),
                (["jobs.held"], [80, 0, 0, 0, 0]),
                (["jobs.held", None, "messages_ready"], [20, 0, 0, 0, 0]),
                ([r"^jobs\..+$", sum], [180, 40, 20, 2, 10]),
                ([r"^jobs\..+$", sum, "messages_ready"], [120, 40, 20, 2, 7]),
                ([r"^jobs\..+$", mean], [90, 20, 10, 2, 10]),
                ([r"^jobs\..+$", max], [100, 40, 20, 2, 6]),
                (["^none$", sum], [0, 0, 0, 0, 0]),
            ]:
                for host in hosts:
                    near = pytest.approx(expected, rel=0.15)
                    assert settled(functools.partial(scale, host, login, *trigger), near) == near, trigger
        finally:
            done.set()
    for load in loads:
        load.result()


# Prometheus

MACHINE = ("process_", "disk_", "erlang_")


def scrape(api, path="/metrics"):
    """The type of each of RabbitMQ's metrics, and its sum over all labels."""
    login = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="}
    with urllib.request.urlopen(
        urllib.request.Request(f"http://{LOOPBACK}:{api.metrics_port}{path}", None, login)
    ) as r:
        families = list(text_string_to_metric_families(r.read().decode()))
    types, sums = {}, Counter()
    for family in families:
        for sample in family.samples:
            if (name := sample.name.removeprefix("rabbitmq_")) != sample.name:
                types[name] = family.type.replace("unknown", "gauge")  # RabbitMQ leaves a few untyped
                sums[name] += sample.value
    return types, sums


def test_the_metrics_move_as_rabbitmqs_do(hosts, request):
    mine, theirs = hosts
    assert settled(lambda: itemgetter("channels", "queues")(scrape(theirs.api)[1]), (1, 0)) == (1, 0)
    before = {host: scrape(host.api)[1] for host in hosts}
    for host in hosts:
        channel = host.channel
        for name in ["q", "q", "auto", "gone"]:
            host.declare(name)
            channel.queue_bind(name, "amq.fanout")
        channel.queue_delete("gone")
        host.publish("", 12, "amq.fanout")
        host.publish("nowhere", 2)
        with pytest.raises(pika.exceptions.UnroutableError):
            channel.basic_publish("", "nowhere", b"", mandatory=True)
        channel.basic_ack(channel.basic_get("q")[0].delivery_tag)
        channel.basic_reject(channel.basic_get("q")[0].delivery_tag)
        channel.basic_get("q", auto_ack=True)
        channel.basic_qos(prefetch_count=4)
        channel.basic_consume("q", print)
        channel.basic_consume("auto", print, auto_ack=True)
        wait_until(lambda host=host: not host.depth("auto"), "the deliveries")
        channel.basic_get("auto")
        host.connection.channel().close()
        with pika.BlockingConnection(pika.URLParameters(host.url)) as other:
            other.channel()
        request.addfinalizer((other := pika.BlockingConnection(pika.URLParameters(host.url))).close)
        other.channel()

    types = scrape(mine.api)[0]

    def changes(host):
        after = scrape(host.api)[1]
        return {name: after[name] - before[host][name] for name in types if not name.startswith(MACHINE)}

    expected = changes(mine)
    assert [name for name, change in expected.items() if not change and not re.search("alarms|_info", name)] == []
    assert settled(lambda: changes(theirs), expected) == expected
    assert types.items() <= scrape(theirs.api)[0].items()
    detailed = f"/metrics/detailed?family=queue_coarse_metrics&family=queue_consumer_count&vhost={mine.name}"
    assert scrape(mine.api, detailed)[1].items() <= scrape(theirs.api, detailed)[1].items()
