"""Sessions written by hand, for rules that random ones would seldom meet."""

from itertools import permutations

from msgspec.structs import replace

from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.properties import Properties
from tests.interop.amqp.scripts import BAD_ARGUMENTS, CHANNELS, Publish, Script, Settle


class QuorumDeclarations(Script):
    def __init__(self, prefix):
        self.queues = [m.QueueDeclare(queue=f"{prefix}quorum", durable=True, arguments={"x-queue-type": "quorum"})]

    def steps(self):
        (usual,) = self.queues
        arguments = [
            *(usual.arguments | each for each in BAD_ARGUMENTS if "x-max-priority" not in each),
            usual.arguments | {"x-dead-letter-routing-key": "alone"},
            usual.arguments | {"x-dead-letter-exchange": "", "x-dead-letter-strategy": "sometimes"},
            {"x-queue-type": "unheard-of"},
        ]
        flags = [{"durable": False}, {"exclusive": True}, {"auto_delete": True}]
        wrong = [replace(usual, **each) for each in flags] + [replace(usual, arguments=each) for each in arguments]
        others = [{}, {"x-queue-type": "classic"}, usual.arguments | {"x-delivery-limit": 3}]
        different = [replace(usual, arguments=each) for each in others]
        for action in [*wrong, replace(usual, queue=""), usual, usual, *wrong, *different]:
            yield CHANNELS[0], action


class SingleActiveConsumers(Script):
    """Three consumers come, and go in the same order, for each way to rank them."""

    def __init__(self, prefix):
        self.queues = [m.QueueDeclare(queue=f"{prefix}single", arguments={"x-single-active-consumer": True})]

    def steps(self):
        (declare,) = self.queues
        publish = Publish(m.BasicPublish(routing_key=declare.queue), Properties(), b"work")
        consume = m.BasicConsume(0, declare.queue, "consumer")
        for action in (declare, replace(declare, arguments={}), replace(consume, exclusive=True)):
            yield CHANNELS[0], action
        for priorities in [(0, 0, 0), *permutations(range(3))]:
            for channel, priority in zip(CHANNELS, priorities, strict=True):
                yield channel, m.BasicQos(prefetch_count=1)
                yield channel, replace(consume, arguments={"x-priority": priority})
                yield channel, publish
            yield CHANNELS[2], m.BasicGet(queue=declare.queue, no_ack=True)
            for channel in CHANNELS:
                # RabbitMQ gives a successor nothing until the next event, so nothing waits at a hand-over.
                leave = m.QueuePurge(queue=declare.queue), m.BasicCancel("consumer"), Settle(m.BasicAck(), 0)
                for action in (*leave, m.ChannelClose(), publish):
                    yield channel, action
