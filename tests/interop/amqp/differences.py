"""The deliberate differences from RabbitMQ that even a strict broker keeps."""

from qmesh.protocols.amqp09.wire import methods as m
from tests.interop.amqp.cases import REJECT, consume, declare, get, publish


def a_global_prefetch_and_a_no_ack_consumer(c):
    yield [declare(c.q), declare(c.other), m.BasicQos(0, 1, True), consume(c.q), publish(c.q)]
    yield [m.BasicConsume(0, c.other, "second", no_ack=True), publish(c.other)]


def a_global_prefetch_and_an_earlier_get(c):
    yield [declare(c.q), *[publish(c.q)] * 3, get(c.q), m.BasicQos(0, 2, True)]
    yield consume(c.q)


def methods_that_rabbitmq_lacks(c):
    yield from (m.BasicCancelOk("consumer"), m.ExchangeBound("amq.direct"))


def an_expiration_stays_as_it_was_written(c):
    yield [declare(c.q), publish(c.q, expiration="060000"), get(c.q)]


def the_cc_header_of_a_dead_letter(c):
    yield [declare(c.dead), declare(c.q, **c.to_dead), publish(c.q, headers={"CC": [c.missing]})]
    yield from (get(c.q), REJECT, get(c.dead))


def an_offset_past_the_end_of_a_stream(c):
    yield [m.ConfirmSelect(), declare(c.stream, queue_type="stream"), m.BasicQos(0, 9)]
    yield from (consume(c.stream, stream_offset=2), *(publish(c.stream, b"%d" % number) for number in range(3)))


def a_get_from_a_quorum_queue_is_no_consumer(c):
    yield from ([m.ConfirmSelect(), declare(c.q, queue_type="quorum"), publish(c.q)], get(c.q))


def requeued_messages_of_a_quorum_queue_go_by_priority(c):
    queue = c.uncounted
    yield from ([m.ConfirmSelect(), declare(queue, queue_type="quorum"), consume(queue)], publish(queue, b"normal"))
    yield from (publish(queue, b"high", priority=5), m.ChannelClose(), get(queue, no_ack=True))


def a_stream_adds_no_delivery_mode(c):
    yield [m.ConfirmSelect(), declare(c.stream, queue_type="stream"), m.BasicQos(0, 1), publish(c.stream)]
    yield consume(c.stream, stream_offset=0)


def a_quorum_queue_keeps_its_limit_exactly(c):
    yield [m.ConfirmSelect(), declare(c.q, queue_type="quorum", max_length=1, overflow="reject-publish")]
    yield from (publish(c.q, b"%d" % number) for number in range(4))
