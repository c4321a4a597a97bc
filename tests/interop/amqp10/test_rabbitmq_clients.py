"""RabbitMQ's own AMQP 1.0 clients. Each scenario must pass on RabbitMQ too."""

import uuid
from pathlib import Path

import pytest
import rabbitmq_amqp_python_client as client
from rabbitmq_amqp_python_client import AddressHelper, Message, symbol
from rabbitmq_amqp_python_client.qpid.proton.utils import SendException

from tests.support import maven
from tests.support.processes import LOOPBACK, PATIENCE, run


@pytest.fixture(params=["qmesh", "rabbitmq"])
def port(request):
    return request.getfixturevalue(request.param).amqp_port


@pytest.fixture
def connection(port):
    with client.Environment(uri=f"amqp://guest:guest@{LOOPBACK}:{port}/") as environment:
        connection = environment.connection()
        connection.dial()
        yield connection


@pytest.fixture
def name():
    return f"a b/{uuid.uuid4().hex}"


class Receiver(client.AMQPMessagingHandler):
    """Settles each message by the next of `settlements`, which are a method of the delivery context and arguments."""

    def __init__(self, settlements):
        super().__init__()
        self.settlements, self.messages = list(settlements), []

    def on_amqp_message(self, event):
        self.messages.append(event.message)
        method, *arguments = self.settlements.pop(0)
        getattr(self.delivery_context, method)(event, *arguments)


def receive(connection, queue, *settlements, options=None):
    handler = Receiver(settlements)
    consumer = connection.consumer(
        AddressHelper.queue_address(queue), message_handler=handler, consumer_options=options
    )
    connection._conn.wait(lambda: not handler.settlements, timeout=PATIENCE)  # `consumer.run` has no time limit
    consumer.close()
    return handler.messages


def test_topology(connection, name):
    management = connection.management()
    management.declare_exchange(client.ExchangeSpecification(name, exchange_type=client.ExchangeType.topic))
    management.declare_queue(client.ClassicQueueSpecification(name, max_len=10))
    binding = management.bind(client.ExchangeToQueueBindingSpecification(name, name, "a.*"))
    publisher = connection.publisher(AddressHelper.exchange_address(name, "a.b"))
    for body in (b"1", b"2"):
        assert publisher.publish(Message(body=body)).remote_state == client.OutcomeState.ACCEPTED
    info = management.queue_info(name)
    assert (info.name, info.message_count, info.consumer_count, info.is_durable) == (name, 2, 0, True)
    assert info.arguments == {"x-max-length": 10, "x-queue-type": "classic"}
    assert management.purge_queue(name) == 2

    publisher.publish(Message(body=b"3"))
    [message] = receive(connection, name, ["accept"])
    assert (bytes(message.body), message.annotations) == (b"3", {"x-exchange": name, "x-routing-key": "a.b"})

    management.unbind(binding)
    with pytest.raises(SendException, match=str(int(client.OutcomeState.RELEASED))):
        publisher.publish(Message(body=b"4"))
    management.delete_exchange(name)
    management.delete_queue(name)
    with pytest.raises(client.ValidationCodeException, match="404"):
        management.queue_info(name)


@pytest.mark.parametrize(
    ("status", "method", "path", "body"),
    [
        (201, "PUT", "/queues/{}.new", {}),
        (200, "PUT", "/queues/{}", {}),
        (409, "PUT", "/queues/{}", {"auto_delete": True}),
        (409, "PUT", "/queues/{}.new", {"arguments": {"x-max-length": -1}}),
        (400, "PUT", "/queues/{}.new", {"colour": "red"}),
        (400, "PUT", "/queues/{}%0A", {}),
        (403, "PUT", "/queues/amq.{}", {}),
        (200, "DELETE", "/queues/{}.missing", None),
        (404, "DELETE", "/queues/{}.missing/messages", None),
        (400, "PUT", "/exchanges/{}", {"type": "nonsense"}),
        (409, "PUT", "/exchanges/amq.direct", {"type": "topic"}),
        (403, "DELETE", "/exchanges/amq.direct", None),
        (204, "DELETE", "/exchanges/{}", None),
        (400, "POST", "/bindings", {"source": "no", "destination_queue": "no", "binding_key": "", "arguments": {}}),
        (204, "DELETE", "/bindings/src=amq.direct;dstq={};key=;args=", None),
    ],
)
def test_statuses(connection, status, method, path, body):
    management, queue = connection.management(), uuid.uuid4().hex
    management.request({}, f"/queues/{queue}", "PUT", [201])
    if status == 409:
        with pytest.raises(client.ValidationCodeException, match="PreconditionFailed"):
            management.request(body, path.format(queue), method, [])
    else:
        assert management.request(body, path.format(queue), method, [status]).subject == str(status)


def test_annotations_follow_a_message_to_its_dead_letter_queue(connection, name):
    management, dead = connection.management(), f"{name}.dead"
    management.declare_queue(client.QuorumQueueSpecification(dead))
    management.declare_queue(
        client.QuorumQueueSpecification(name, dead_letter_exchange="", dead_letter_routing_key=dead)
    )
    connection.publisher(AddressHelper.queue_address(name)).publish(Message(body=b"job"))
    _, again = receive(
        connection,
        name,
        ["requeue_with_annotations", {symbol("x-opt-a"): 1}],
        ["discard_with_annotations", {symbol("x-opt-b"): "bad"}],
    )
    assert (again.annotations["x-opt-a"], again.delivery_count) == (1, 0)
    [letter] = receive(connection, dead, ["accept"])
    found = [letter.annotations[key] for key in ("x-opt-a", "x-opt-b", "x-first-death-reason")]
    assert (bytes(letter.body), found) == (b"job", [1, "bad", "rejected"])


def test_a_stream_is_read_from_an_offset(connection, name):
    connection.management().declare_queue(client.StreamSpecification(name))
    publisher = connection.publisher(AddressHelper.queue_address(name))
    for body in (b"0", b"1", b"2"):
        publisher.publish(Message(body=body))
    messages = receive(connection, name, ["accept"], ["accept"], options=client.StreamConsumerOptions(1))
    assert [(bytes(each.body), each.annotations["x-stream-offset"]) for each in messages] == [(b"1", 1), (b"2", 2)]


def test_direct_reply_to(connection, name):
    handler = Receiver([])
    handler.on_amqp_message = lambda event: handler.messages.append(bytes(event.message.body))
    options = client.ConsumerOptions(settle_strategy=client.ConsumerSettleStrategy.DirectReplyTo)
    consumer = connection.consumer(message_handler=handler, consumer_options=options)
    connection.management().declare_queue(client.ClassicQueueSpecification(name))  # a round trip, behind the credit
    connection.publisher().publish(Message(body=b"reply", address=consumer.address))
    connection._conn.wait(lambda: handler.messages, timeout=PATIENCE)
    assert handler.messages == [b"reply"]


def test_java(port):
    library = maven.resolve("com.rabbitmq.client:amqp-client:0.8.0", "org.slf4j:slf4j-nop:1.7.36")
    driver = maven.compile_driver(library, Path(__file__).with_name("RabbitWork.java"))
    assert run(*maven.java_command(driver, "RabbitWork", LOOPBACK, port), timeout=PATIENCE).splitlines() == [
        "declared: java.work QUORUM 1",
        "routed: ACCEPTED",
        "dead letter: job busy bad java.dead",
        "unbound: RELEASED",
        "reply: ping pong",
        "deleted: AmqpEntityDoesNotExistException",
    ]
