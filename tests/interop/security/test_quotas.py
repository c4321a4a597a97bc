"""A tenant at its quota is refused by name on every protocol, while another's publishes are still confirmed."""

import base64
import contextlib
import os
import urllib.request

import pika
import proton
import pytest
from click.testing import CliRunner
from proton.utils import BlockingConnection

from qmesh import BrokerInstance, Message, Producer, amqp_connect
from qmesh.cli import main
from tests.interop.stomp.client import Client
from tests.support.processes import LOOPBACK, PATIENCE

PASSWORD = "c0rrect-horse"
BODY = b"x" * 10_000
RIGHTS = {"password": PASSWORD, "secret_key": PASSWORD, "configure": ".*", "write": ".*", "read": ".*"}


@pytest.fixture
def broker():
    listeners = dict.fromkeys(["amqp", "stomp", "rocketmq", "nameserver", "http"], 0)
    users = {"ann": RIGHTS, "bob": RIGHTS}
    with BrokerInstance(data="memory", admin_password=PASSWORD, users=users, **listeners) as broker:
        yield broker


def qmesh(broker, *words):
    url = broker.http_url.replace("://", "://admin@")
    result = CliRunner().invoke(main, words, env={"QMESH_URL": url, "QMESH_PASSWORD": PASSWORD})
    assert result.exit_code == 0, result.output


def port(broker, listener="amqp"):
    return broker.addresses(listener)[0].port


def connect(broker, user, vhost="/"):
    login = pika.PlainCredentials(user, PASSWORD)
    return pika.BlockingConnection(pika.ConnectionParameters(LOOPBACK, port(broker), vhost, login))


# Each of these yields a function that sends one message to the user's own queue or topic, and waits for its confirm.


@contextlib.contextmanager
def with_pika(broker, user, vhost="/"):
    with connect(broker, user, vhost) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare(user, durable=True)
        yield lambda: channel.basic_publish("", user, BODY)


@contextlib.contextmanager
def with_proton(broker, user):
    url = f"amqp://{LOOPBACK}:{port(broker)}"
    options = {"user": user, "password": PASSWORD, "allow_insecure_mechs": True, "reconnect": False}
    with contextlib.closing(BlockingConnection(url, PATIENCE, **options)) as connection:
        sender = connection.create_sender(user)

        def send():
            delivery = sender.send(proton.Message(BODY, durable=True), error_states=[])
            assert delivery.remote_state == delivery.ACCEPTED, delivery.remote.condition

        yield send


@contextlib.contextmanager
def with_stomp(broker, user):
    with Client(port(broker, "stomp"), login=(user, PASSWORD)) as client:
        yield lambda: client.send(f"/queue/{user}", BODY)


@contextlib.contextmanager
def with_amqp_0_10(broker, user):
    """It reconnects after a refused session until its timeout, so that is short."""
    url = f"amqp://{user}:{PASSWORD}@{LOOPBACK}:{port(broker)}"
    with amqp_connect(url, version="0-10", timeout=8) as connection:
        connection.declare_queue(user)
        yield lambda: connection.publish("", user, BODY)


@contextlib.contextmanager
def with_rocketmq(broker, user):
    with Producer(f"rocketmq://{user}:{PASSWORD}@{broker.nameserver_address}") as producer:
        yield lambda: producer.send(Message(user, BODY[:4000] + os.urandom(6000)))


def refusal_after(send, count_max=20):
    for count in range(count_max):
        try:
            send()
        except Exception as error:
            return count, str(error)
    pytest.fail("nothing was refused")


@pytest.mark.parametrize("client", [with_pika, with_proton, with_stomp, with_amqp_0_10, with_rocketmq])
def test_a_user_at_its_stored_bytes_is_refused_by_name_while_another_goes_on(broker, client):
    qmesh(broker, "user", "limit", "ann", "--max-stored-bytes", "50kB")
    with client(broker, "bob") as send_as_bob:
        with client(broker, "ann") as send:
            count, reason = refusal_after(send)
        assert 5 <= count <= 9  # RocketMQ's client compresses
        assert "stored bytes limit of user 'ann' (50000) is reached" in reason
        for _ in range(20):
            send_as_bob()
    qmesh(broker, "topic" if client is with_rocketmq else "queue", "purge", "ann", "--yes")
    with client(broker, "ann") as send:
        send()


def test_a_virtual_host_at_its_stored_bytes_is_refused_by_name_and_shows_in_the_metrics(broker):
    qmesh(broker, "vhost", "set", "shop", "--max-stored-bytes", "50kB")
    qmesh(broker, "user", "permit", "ann", "--vhost", "shop", "--all")
    with with_pika(broker, "ann", "shop") as send, with_pika(broker, "bob") as send_as_bob:
        count, reason = refusal_after(send)
        assert (count, "stored bytes limit in vhost 'shop' (50000)" in reason) == (5, True)
        for _ in range(20):
            send_as_bob()
    request = urllib.request.Request(broker.http_url + "/metrics")
    request.add_header("Authorization", "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        metrics = dict(line.rsplit(" ", 1) for line in reply.read().decode().splitlines())
    labels = '{kind="vhost",name="shop",limit="max-stored-bytes"}'
    assert (metrics[f"qmesh_quota_limit{labels}"], metrics[f"qmesh_quota_refusals_total{labels}"]) == ("50000", "1")
    assert 50_000 <= int(metrics[f"qmesh_quota_used{labels}"]) < 60_000


@pytest.mark.parametrize("client", [with_pika, with_proton, with_amqp_0_10, with_rocketmq])
def test_a_user_at_its_connections_is_refused_by_name(broker, client):
    qmesh(broker, "user", "limit", "ann", "--max-connections", "1")
    with connect(broker, "ann"), client(broker, "bob") as send_as_bob:
        with (
            pytest.raises(Exception, match=r"connection limit of user \\?'ann\\?' \(1\)"),
            client(broker, "ann") as send,
        ):
            send()
        send_as_bob()


@pytest.mark.parametrize("client", [with_pika, with_proton, with_amqp_0_10])
@pytest.mark.parametrize("what", ["channel", "queue"])
def test_a_user_at_its_channels_or_queues_is_refused_by_name(broker, client, what):
    qmesh(broker, "user", "limit", "ann", f"--max-{what}s", "1")
    with connect(broker, "ann") as connection:
        connection.channel().queue_declare("first", durable=True)
        with pytest.raises(Exception, match=rf"{what} limit of user \\?'ann\\?' \(1\)"), client(broker, "ann") as send:
            send()
