"""The deliberate differences from RabbitMQ that vanish on a strict broker."""

from qmesh.protocols.amqp09.wire import methods as m
from tests.interop.amqp.cases import ACK, REJECT, REQUEUE, SIBLING, consume, declare, get, publish
from tests.interop.amqp.scripts import MADE_UP


def channel_flow(c):
    yield m.ChannelFlow(False)


def recover_without_requeue(c):
    yield from (m.BasicRecover(False), m.BasicRecoverAsync(False))


def a_message_over_16_mib(c):
    yield from (publish(c.missing, bytes(size)) for size in (2**24, 2**24 + 1))


def a_commit_that_a_full_queue_refuses(c):
    yield [declare(c.q), declare(c.other, max_length=0, overflow="reject-publish"), publish(c.q), get(c.q)]
    yield [m.TxSelect(), ACK, publish(c.other), m.TxCommit()]


def a_requeued_message_that_is_over_the_limit(c):
    yield from ([declare(c.q, max_length=0), consume(c.q), publish(c.q)], REQUEUE)


def arguments_of_another_queue_type(c):
    for type, arguments in [
        ("classic", {"delivery_limit": 3}),
        ("classic", {"dead_letter_exchange": "", "dead_letter_strategy": "at-least-once"}),
        ("classic", {"max_in_memory_length": 1}),
        ("classic", {"quorum_initial_group_size": 1}),
        ("classic", {"initial_cluster_size": 1}),
        ("quorum", {"max_priority": 3}),
        ("quorum", {"queue_mode": "lazy"}),
        ("quorum", {"queue_version": 2}),
        ("quorum", {"queue_master_locator": "min-masters"}),
        ("stream", {"quorum_initial_group_size": 1}),
    ]:
        yield declare(c.stream, queue_type=type, **arguments)


def arguments_that_change_nothing_here(c):
    for arguments in ({"queue_leader_locator": "here"}, {"quorum_initial_group_size": 0}, {"max_in_memory_bytes": -1}):
        yield declare(c.q, queue_type="quorum", **arguments)
    yield [declare(c.q, queue_type="quorum", quorum_initial_group_size=1), declare(c.q, queue_type="quorum")]
    yield [declare(c.other, queue_version=2), declare(c.other)]


def what_a_quorum_queue_refuses(c):
    yield declare(c.q, queue_type="quorum", single_active_consumer=True)
    yield from ([m.BasicQos(0, 1, True), consume(c.q)], get(c.q))
    yield from (m.QueueDelete(0, c.q, if_unused=True), m.QueueDelete(0, c.q, if_empty=True))


def an_exclusive_consumer_of_a_quorum_queue(c):
    yield [declare(c.q, queue_type="quorum"), m.BasicConsume(0, c.q, "consumer", exclusive=True)]
    yield SIBLING, consume(c.q)


def a_quorum_queue_with_reject_publish_dlx(c):
    yield [m.ConfirmSelect(), declare(c.q, queue_type="quorum", max_length=1, overflow="reject-publish-dlx")]
    yield from (publish(c.q, b"1"), publish(c.q, b"2"), get(c.q, no_ack=True))


def the_default_delivery_limit(c):
    yield [declare(c.q, queue_type="quorum"), publish(c.q), consume(c.q)]
    yield from [REQUEUE] * 21


def a_history_that_a_client_publishes(c):
    deaths = [{"queue": name, "reason": "rejected", "count": 5, "time": 0} for name in (c.q, c.other)]
    yield [declare(c.q, **c.to_dead), declare(c.dead, dead_letter_exchange="", dead_letter_routing_key=c.q)]
    yield publish(c.q, headers={"x-death": deaths, "x-first-death-queue": c.other, "x-last-death-queue": c.other})
    for queue in (c.q, c.dead, c.q):
        yield from (get(queue), REJECT)


def what_a_stream_refuses(c):
    yield declare(c.stream, queue_type="stream")
    yield [m.BasicQos(0, 1), consume(c.stream, priority=1)]
    yield [m.BasicQos(0, 1, True), consume(c.stream)]
    yield [m.BasicQos(0, 1), m.BasicQos(0, 1, True), consume(c.stream)]


def deleting_a_stream_that_is_in_use(c):
    yield [declare(c.stream, queue_type="stream"), m.BasicQos(0, 1), consume(c.stream)]
    yield SIBLING, m.QueueDelete(0, c.stream, if_unused=True)


def a_passive_declaration_of_the_last_queue(c):
    yield [declare(c.q), m.QueueDeclare(0, "", passive=True)]


def declaring_a_server_named_queue_again(c):
    yield [m.QueueDeclare(0, "", exclusive=True), m.QueueDeclare(0, MADE_UP, exclusive=True)]


def transient_queues(c):
    yield from (m.QueueDeclare(0, name, auto_delete=each) for name in (c.q, "") for each in (False, True))
    yield [declare(c.q), m.QueueDeclare(0, c.q)]
