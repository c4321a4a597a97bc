"""Stream queues, with pika and Proton. Every scenario runs on qmesh and on RabbitMQ."""

import time
import uuid
from contextlib import closing, suppress
from datetime import UTC, datetime

import pika
import pytest
from pika.exceptions import AMQPError, ChannelClosedByBroker, ConnectionClosedByBroker
from proton import Described, Message, Timeout, symbol, timestamp, ulong
from proton.reactor import Filter
from proton.utils import BlockingConnection

from tests.support.processes import LOOPBACK, PATIENCE

STREAM = {"x-queue-type": "stream"}
OFFSET_SPEC = symbol("rabbitmq:stream-offset-spec")
QUIET_SECONDS = 0.3


@pytest.fixture(params=["qmesh", "rabbitmq"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def channel(broker):
    connection = pika.BlockingConnection(pika.URLParameters(broker.amqp_url))
    channel = connection.channel()
    channel.confirm_delivery()
    yield channel
    with suppress(AMQPError):
        connection.close()


@pytest.fixture
def stream(channel):
    """It holds the offsets 0 to 4. Each was confirmed before the next, so RabbitMQ has each in a chunk of its own."""
    name = f"stream-{uuid.uuid4()}"
    channel.queue_declare(name, durable=True, arguments=STREAM)
    publish(channel, name, range(5))
    return name


def publish(channel, stream, numbers, **properties):
    for number in numbers:
        channel.basic_publish("", stream, b"%d" % number, pika.BasicProperties(**properties))


class Reader:
    def __init__(self, channel, stream, offset=None, prefetch=100, **arguments):
        self.channel = channel.connection.channel()
        self.deliveries = []
        self.channel.basic_qos(prefetch_count=prefetch)
        arguments |= {} if offset is None else {"x-stream-offset": offset}
        self.channel.basic_consume(stream, lambda _, *delivery: self.deliveries.append(delivery), arguments=arguments)

    def offsets(self, count):
        """Wait for that many, and a little longer for any that should not come."""
        connection, deadline = self.channel.connection, time.monotonic() + PATIENCE
        while len(self.deliveries) < count and time.monotonic() < deadline:
            connection.process_data_events(0.05)
        connection.sleep(QUIET_SECONDS)
        offsets = [properties.headers["x-stream-offset"] for _, properties, _ in self.deliveries]
        assert offsets == [int(body) for *_, body in self.deliveries]
        return offsets


def code_of(action):
    with pytest.raises((ChannelClosedByBroker, ConnectionClosedByBroker)) as caught:
        action()
    return caught.value.reply_code


class TestPika:
    def test_each_consumer_starts_at_its_own_offset(self, channel, stream):
        starts = [("first", 0), ("last", 4), ("next", 5), (None, 5), (0, 0), (3, 3), (5, 5), ("1h", 0)]
        readers = [(Reader(channel, stream, offset), start) for offset, start in starts]
        publish(channel, stream, [5, 6])
        for reader, start in readers:
            assert reader.offsets(7 - start) == list(range(start, 7))

    def test_a_timestamp_is_the_time_of_arrival(self, channel, stream):
        second = int(time.time()) + 1
        time.sleep(second + 0.05 - time.time())
        publish(channel, stream, [5, 6], timestamp=1)
        assert Reader(channel, stream, datetime.fromtimestamp(second, UTC)).offsets(2) == [5, 6]

    def test_a_time_in_the_future_means_next(self, channel, stream):
        reader = Reader(channel, stream, datetime.fromtimestamp(time.time() + 3600, UTC))
        publish(channel, stream, [5])
        assert reader.offsets(1) == [5]

    def test_an_offset_past_the_end(self, request, channel, stream):
        """RabbitMQ waits for that offset, though its manual says that it starts at the end, as qmesh does."""
        reader = Reader(channel, stream, 7)
        publish(channel, stream, [5, 6, 7])
        expected = [5, 6, 7] if request.node.callspec.params["broker"] == "qmesh" else [7]
        assert reader.offsets(len(expected)) == expected

    def test_any_settlement_is_credit_and_removes_nothing(self, channel, stream):
        reader = Reader(channel, stream, "first", prefetch=2)
        assert reader.offsets(2) == [0, 1]
        reader.channel.basic_ack(1)
        assert reader.offsets(3) == [0, 1, 2]
        reader.channel.basic_nack(2, requeue=True)
        reader.channel.basic_reject(3, requeue=False)
        assert reader.offsets(5) == [0, 1, 2, 3, 4]
        reader.channel.close()
        again = Reader(channel, stream, "first")
        assert again.offsets(5) == [0, 1, 2, 3, 4]
        assert not any(method.redelivered for method, _, _ in again.deliveries)

    def test_a_message_keeps_its_address_and_properties_and_never_expires(self, channel, stream):
        channel.queue_bind(stream, "amq.topic", f"{stream}.*")
        sent = pika.BasicProperties(headers={"a": 1, "x-stream-offset": 99}, message_id="m", expiration="1")
        channel.basic_publish("amq.topic", f"{stream}.key", b"5", sent)
        time.sleep(0.05)
        reader = Reader(channel, stream, 5)
        assert reader.offsets(1) == [5]
        ((method, properties, _),) = reader.deliveries
        assert (method.exchange, method.routing_key) == ("amq.topic", f"{stream}.key")
        assert (properties.headers["a"], properties.message_id) == (1, "m")

    def test_a_filter_chooses_by_the_publishers_value(self, channel, stream):
        for number, value in enumerate(["red", "blue", "green", "red"], 5):
            publish(channel, stream, [number], headers={"x-stream-filter-value": value})
        for arguments, expected in [
            ({"x-stream-filter": "red"}, [5, 8]),
            ({"x-stream-filter": ["blue", "green"], "x-stream-match-unfiltered": False}, [6, 7]),
            ({"x-stream-filter": "blue", "x-stream-match-unfiltered": True}, [3, 4, 6]),
            ({"x-stream-match-unfiltered": True}, [3, 4, 5, 6, 7, 8]),
        ]:
            assert Reader(channel, stream, 3, **arguments).offsets(len(expected)) == expected

    def test_deleting_it_cancels_its_consumers(self, channel, stream):
        reader, cancels = Reader(channel, stream), []
        reader.channel.add_on_cancel_callback(cancels.append)
        channel.queue_delete(stream)
        deadline = time.monotonic() + PATIENCE
        while not cancels and time.monotonic() < deadline:
            channel.connection.process_data_events(0.05)
        assert len(cancels) == 1

    def test_its_limits_are_part_of_its_declaration(self, channel):
        name = f"limited-{uuid.uuid4()}"
        limits = STREAM | {"x-max-age": "7D", "x-max-length-bytes": 10**9, "x-stream-max-segment-size-bytes": 10**8}
        for _ in range(2):
            channel.queue_declare(name, durable=True, arguments=limits)
        assert code_of(lambda: channel.queue_declare(name, durable=True, arguments=limits | {"x-max-age": "1D"})) == 406

    @pytest.mark.parametrize(
        "options",
        [
            {"durable": False},
            {"exclusive": True},
            {"auto_delete": True},
            {"queue": ""},
            {"arguments": STREAM | {"x-max-age": "7"}},
            {"arguments": STREAM | {"x-message-ttl": 1000}},
            {"arguments": STREAM | {"x-max-length": 10}},
            {"arguments": STREAM | {"x-dead-letter-exchange": "amq.direct"}},
            {"arguments": STREAM | {"x-single-active-consumer": True}},
            {"arguments": {"x-max-age": "7D"}},
        ],
        ids=str,
    )
    def test_refused_declarations(self, channel, options):
        usual = {"queue": f"refused-{uuid.uuid4()}", "durable": True, "arguments": STREAM}
        assert code_of(lambda: channel.queue_declare(**usual | options)) == 406

    @pytest.mark.parametrize(
        ("prefetch", "options", "code"),
        [
            (0, {}, 406),
            (0, {"auto_ack": True}, 406),
            (1, {"auto_ack": True}, 540),
            (1, {"arguments": {"x-stream-offset": "0D"}}, 406),
        ],
    )
    def test_refused_consumers(self, channel, stream, prefetch, options, code):
        channel.basic_qos(prefetch_count=prefetch)
        assert code_of(lambda: channel.basic_consume(stream, print, **options)) == code

    @pytest.mark.parametrize("method", ["basic_get", "queue_purge"])
    def test_nothing_can_be_taken_out(self, channel, stream, method):
        assert code_of(lambda: getattr(channel, method)(stream)) == 540

    def test_only_a_stream_has_offsets(self, channel):
        name = channel.queue_declare("", exclusive=True).method.queue
        assert code_of(lambda: Reader(channel, name, "first")) == 406


class TestProton:
    @pytest.fixture
    def connection(self, broker):
        with closing(BlockingConnection(f"amqp://guest:guest@{LOOPBACK}:{broker.amqp_port}", timeout=PATIENCE)) as each:
            yield each

    def receiver(self, connection, stream, offset):
        options = None if offset is None else Filter({symbol("from"): Described(OFFSET_SPEC, offset)})
        return connection.create_receiver(f"/queues/{stream}", credit=2, name=str(uuid.uuid4()), options=options)

    def test_each_receiver_starts_at_its_own_offset(self, connection, stream):
        starts = [("first", 0), (symbol("last"), 4), ("next", 5), (None, 5), (ulong(3), 3), (2, 2), ("1h", 0)]
        starts.append((timestamp(1000), 0))
        receivers = [(self.receiver(connection, stream, offset), start) for offset, start in starts]
        connection.create_sender(f"/queues/{stream}").send(Message(b"5", inferred=True, durable=True))
        for receiver, start in receivers:
            for offset in range(start, 6):
                message = receiver.receive()
                receiver.accept()
                annotation = message.annotations["x-stream-offset"]
                assert (type(annotation), annotation, bytes(message.body)) == (int, offset, b"%d" % offset)

    def test_a_filter_chooses_by_the_senders_annotation(self, connection, stream):
        sender = connection.create_sender(f"/queues/{stream}")
        for number, value in enumerate(["red", "blue", "green"], 5):
            annotations = {symbol("x-stream-filter-value"): value}
            sender.send(Message(b"%d" % number, inferred=True, durable=True, annotations=annotations))
        filters = {"offset-spec": 4, "filter": ["red", "green"], "match-unfiltered": True}
        described = {symbol(name): Described(symbol(f"rabbitmq:stream-{name}"), each) for name, each in filters.items()}
        receiver = connection.create_receiver(f"/queues/{stream}", credit=9, options=Filter(described))
        messages = [receiver.receive() for _ in range(3)]  # a body is valid only while its message lives
        assert [bytes(each.body) for each in messages] == [b"4", b"5", b"7"]

    def test_the_filter_is_confirmed(self, connection, stream):
        confirmed = self.receiver(connection, stream, "first").link.remote_source.filter
        confirmed.rewind()
        confirmed.next()
        assert confirmed.get_object() == {symbol("from"): Described(OFFSET_SPEC, "first")}

    def test_a_released_message_does_not_come_again(self, connection, stream):
        receiver = self.receiver(connection, stream, "last")
        message = receiver.receive()
        assert bytes(message.body) == b"4"
        receiver.release(delivered=False)
        with pytest.raises(Timeout):
            receiver.receive(QUIET_SECONDS)

    def test_pika_reads_what_proton_sent(self, connection, channel, stream):
        connection.create_sender(f"/queues/{stream}").send(Message(b"5", inferred=True, durable=True))
        assert Reader(channel, stream, 4).offsets(2) == [4, 5]
