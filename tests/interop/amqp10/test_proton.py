"""Qpid Proton's Python binding."""

import os
import time
import uuid
from itertools import islice

import pika
import proton
import pytest
from proton import Delivery, Message
from proton.handlers import MessagingHandler, TransactionHandler
from proton.reactor import AtMostOnce, Container, Copy, Selector
from proton.utils import BlockingConnection, LinkDetached, SendException, SyncRequestResponse

from tests.support.processes import LOOPBACK, PATIENCE


def url_of(qmesh):
    return f"amqp://{LOOPBACK}:{qmesh.amqp_port}"


@pytest.fixture
def connect(qmesh):
    connections = []

    def connect(**options):
        connections.append(BlockingConnection(url_of(qmesh), timeout=PATIENCE, **options))
        return connections[-1]

    yield connect
    for each in connections:
        each.close()


@pytest.fixture
def connection(connect):
    return connect()


@pytest.fixture
def admin(qmesh):
    """AMQP 1.0 has no way to declare an exchange, a binding or a queue's arguments."""
    with pika.BlockingConnection(pika.URLParameters(qmesh.amqp_url)) as connection:
        yield connection.channel()


@pytest.fixture
def queue(request):
    return request.node.name.replace("/", "_")


def send(connection, address, *bodies):
    sender = connection.create_sender(address, name=uuid.uuid4().hex)
    for body in bodies:
        sender.send(Message(body, durable=True))


def run(handler):
    """Run an event handler that ends by closing its connection."""
    container = Container(handler)
    container.timeout = 1
    container.start()
    deadline = time.monotonic() + PATIENCE
    while container.process():
        assert time.monotonic() < deadline
    return handler


def test_logins(connect):
    plain = {"allowed_mechs": "PLAIN", "allow_insecure_mechs": True, "user": "guest"}
    for options in ({"allowed_mechs": "ANONYMOUS"}, {"sasl_enabled": False}, plain | {"password": "guest"}):
        assert connect(**options).conn.remote_properties["product_name"] == "qmesh"
    with pytest.raises(proton.ConnectionException, match="unauthorized-access"):
        connect(**plain, password="wrong")


def test_a_stream_arrives_in_order(qmesh, queue):
    class Stream(MessagingHandler):
        count, sent, accepted = 5000, 0, 0

        def on_start(self, event):
            self.received = []
            connection = event.container.connect(url_of(qmesh), reconnect=False)
            event.container.create_sender(connection, queue)
            event.container.create_receiver(connection, queue)

        def on_sendable(self, event):
            while event.sender.credit and self.sent < self.count:
                event.sender.send(Message(self.sent, durable=True))
                self.sent += 1

        def on_accepted(self, event):
            self.accepted += 1
            self.finish(event)

        def on_message(self, event):
            self.received.append(event.message.body)
            self.finish(event)

        def finish(self, event):
            if self.accepted == len(self.received) == self.count:
                event.connection.close()

    assert run(Stream(prefetch=200)).received == list(range(Stream.count))


def test_every_type_passes_through(connection, queue):
    values = [
        *(kind(7) for kind in (proton.ubyte, proton.ushort, proton.uint, proton.ulong, proton.byte, proton.short)),
        *(proton.int32(-7), proton.float32(0.5), proton.timestamp(7), proton.char("é"), proton.symbol("s")),
        *(uuid.uuid4(), None, True, {"a": [1.5]}, proton.Described(proton.symbol("d"), "x")),
    ]
    sent = Message(values, id=uuid.uuid4(), subject="s", group_id="g", properties={"n": proton.short(1)}, priority=7)
    connection.create_sender(queue).send(sent)
    assert connection.create_receiver(queue).receive().encode() == sent.encode()


def test_the_four_outcomes(connection, admin, queue):
    admin.queue_declare(f"{queue}.dead")
    admin.queue_declare(queue, arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{queue}.dead"})
    send(connection, queue, "troubled", "fine")
    receiver = connection.create_receiver(queue, credit=0)

    def receive():
        message = receiver.receive()
        return message.body, message.delivery_count

    assert receive() == ("troubled", 0)
    receiver.settle(Delivery.RELEASED)
    assert receive() == ("troubled", 0)
    receiver.fetcher.unsettled[0].local.failed = True
    receiver.settle(Delivery.MODIFIED)
    assert receive() == ("troubled", 1)
    receiver.reject()
    assert receive() == ("fine", 0)
    receiver.accept()
    receiver.close()
    dead = connection.create_receiver(f"{queue}.dead").receive()
    assert (dead.body, dead.annotations["x-death"][0]["reason"]) == ("troubled", "rejected")
    assert admin.queue_declare(queue, passive=True).method.message_count == 0


def test_the_brokers_outcomes(connection, admin, queue):
    admin.queue_declare(queue, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    sender = connection.create_sender(None)
    assert sender.send(Message("a", address=queue)).remote_state == Delivery.ACCEPTED
    for address, state in [(queue, Delivery.REJECTED), ("/exchanges/amq.direct/nobody", Delivery.RELEASED)]:
        with pytest.raises(SendException) as refusal:
            sender.send(Message("b", address=address))
        assert refusal.value.state == state


def test_credit_and_drain(connection, queue):
    send(connection, queue, *range(5))
    receiver = connection.create_receiver(queue, credit=0)
    link, fetcher = receiver.link, receiver.fetcher
    send(connection, f"{queue}.other", "a round trip")
    assert fetcher.has_message == 0
    link.flow(2)
    connection.wait(lambda: fetcher.has_message == 2)
    link.drain(10)
    connection.wait(lambda: link.credit == 0)
    assert [fetcher.pop().body for _ in range(fetcher.has_message)] == [0, 1, 2, 3, 4]
    send(connection, queue, "later")
    assert receiver.receive().body == "later"


def test_many_frames_each_way(connect, queue):
    body = os.urandom(1_000_000)
    connection = connect(max_frame_size=512)
    send(connection, queue, body)
    assert connection.create_receiver(queue).receive().body == body


def test_requests_are_answered_through_a_dynamic_node(qmesh, connect, queue):
    client, server = SyncRequestResponse(connect(), queue), connect()
    client.sender.send(Message("ping", reply_to=client.reply_to, correlation_id="1"))
    request = server.create_receiver(queue).receive()
    server.create_sender(None).send(Message("pong", address=request.reply_to, correlation_id=request.correlation_id))
    client.connection.wait(lambda: client.response)
    assert (client.response.body, client.response.correlation_id) == ("pong", "1")


def test_heartbeats_keep_a_quiet_connection(connect, queue):
    connection = connect(heartbeat=2)
    with pytest.raises(proton.Timeout):
        connection.wait(lambda: False, timeout=3)
    send(connection, queue, "still here")


def test_each_form_of_address(connection, admin, queue):
    admin.queue_declare(queue)
    admin.queue_bind(queue, "amq.topic", "a/b")
    subscriber = connection.create_receiver("/exchange/amq.topic/a%2Fb")
    direct = [queue, f"/queue/{queue}", f"/queues/{queue}", f"/amq/queue/{queue}"]
    routed = ["/exchange/amq.topic/a%2Fb", "/exchanges/amq.topic/a%2Fb", "/topic/a%2Fb", "/exchange/amq.topic"]
    for address in direct + routed:
        connection.create_sender(address).send(Message(address, subject="a/b"))
    assert [subscriber.receive().body for _ in routed] == routed
    browser = connection.create_receiver(queue, name="browser", options=Copy())
    assert [browser.receive().body for _ in direct + routed] == direct + routed
    for address in direct:
        assert connection.create_receiver(address, credit=0, options=AtMostOnce()).receive().body == address


def test_refusals_are_named(qmesh, connection, queue):
    with pytest.raises(LinkDetached, match=r"not-implemented.*selector"):
        connection.create_receiver(queue, options=Selector("colour = 'red'"))
    with pytest.raises(LinkDetached, match="not-found"):
        connection.create_sender("/queues/missing")

    class Transacting(MessagingHandler, TransactionHandler):
        def on_start(self, event):
            event.container.declare_transaction(event.container.connect(url_of(qmesh), reconnect=False), self)

        def on_link_remote_close(self, event):
            self.refusal = event.link.remote_condition
            event.connection.close()

    assert "transactions" in run(Transacting()).refusal.description


def test_a_direct_reply_to_of_0_9_1_can_be_answered(connection, admin):
    requests = connection.create_receiver("direct")
    replies = admin.consume("amq.rabbitmq.reply-to", auto_ack=True, inactivity_timeout=0.1)
    next(replies)  # which starts the consumer
    admin.basic_publish("", "direct", b"question", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    connection.create_sender(requests.receive().reply_to).send(Message(b"answer", inferred=True))
    assert next(filter(None, (body for _, _, body in islice(replies, 10 * PATIENCE))), None) == b"answer"
