"""Short scripts written by hand. A case is a function that takes a `Case`, and yields actions."""

from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.properties import Properties
from qmesh.protocols.amqp09.wire.tables import encode_table
from tests.interop.amqp.scripts import CHANNELS, Publish, Script, Settle

MINE, SIBLING, STRANGER = CHANNELS
"""The usual channel, another on its connection, and one on another connection."""
ACK, REQUEUE, REJECT = (Settle(each, 0) for each in (m.BasicAck(), m.BasicReject(0, True), m.BasicReject(0, False)))


class Case(Script):
    """The names that a case may use. An action happens on `MINE`, unless it is paired with another channel."""

    def __init__(self, actions, prefix):
        self._actions = actions
        self.q, self.other, self.dead, self.stream, self.x, self.y, self.missing = (
            prefix + name for name in ("q", "other", "dead", "stream", "x", "y", "missing")
        )
        self.uncounted = f"{prefix}uncounted"  # for a quorum queue whose consumers RabbitMQ counts in its own way
        self.queues = [m.QueueDeclare(queue=name) for name in (self.q, self.other, self.dead)]
        self.unwatched = [m.QueueDeclare(queue=name) for name in (self.stream, self.uncounted)]
        self.exchanges = [m.ExchangeDeclare(exchange=name) for name in (self.x, self.y)]
        self.to_dead = {"dead_letter_exchange": "", "dead_letter_routing_key": self.dead}

    def steps(self):
        for each in self._actions(self):
            yield each if type(each) is tuple else (MINE, each)


def cases_in(module):
    found = vars(module).values()
    return [each for each in found if callable(each) and getattr(each, "__module__", None) == module.__name__]


def table(**arguments):
    return {"x-" + name.replace("_", "-"): value for name, value in arguments.items()}


def declare(queue, **arguments):
    return m.QueueDeclare(queue=queue, durable=True, arguments=table(**arguments))


def publish(key, body=b"m", exchange="", mandatory=False, headers=None, **properties):
    encoded = None if headers is None else encode_table(headers)
    return Publish(m.BasicPublish(0, exchange, key, mandatory), Properties(headers=encoded, **properties), body)


def consume(queue, no_ack=False, **arguments):
    return m.BasicConsume(0, queue, "consumer", no_ack=no_ack, arguments=table(**arguments))


def get(queue, no_ack=False):
    return m.BasicGet(0, queue, no_ack)
