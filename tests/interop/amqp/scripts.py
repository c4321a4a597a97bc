"""Random AMQP sessions, mistakes included, whose outcome does not depend on a broker's timing.

Three rules keep them so. A channel has one consumer, since deliveries from two queues may come in either order.
Consumers differ in priority, since equals may take turns in any order. And a queue's dead letters go to a partner
that nothing else feeds.
"""

from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.properties import Properties
from qmesh.protocols.amqp09.wire.tables import encode_table

MADE_UP = object()
"""Stands for the last name that the broker chose, such as that of a server-named queue."""
CHANNELS = [("first", 1), ("first", 2), ("second", 1)]
STEPS = 300
KEYS = ["a", "b", "a.b", "a.b.c", "b.c", ""]
PATTERNS = [*KEYS, "#", "*", "a.*", "a.#", "#.c", "*.b.#", "#.#"]
BAD_ARGUMENTS = [
    {"x-message-ttl": -1},
    {"x-message-ttl": "soon"},
    {"x-expires": 0},
    {"x-max-length": -1},
    {"x-max-priority": "high"},
    {"x-overflow": "sideways"},
    {"x-dead-letter-exchange": 7},
]


class Publish(NamedTuple):
    method: m.BasicPublish
    properties: Properties
    body: bytes


class Settle(NamedTuple):
    """An ack, nack or reject of the channel's unsettled delivery number `which`, counting round and round."""

    method: m.Method
    which: int


class Pause(NamedTuple):
    seconds: float


class Stray(NamedTuple):
    """A method on channel number `on`, whether that is open or not."""

    on: int
    method: m.Method


class Script:
    """`steps` gives pairs of a channel and an action, or a list of actions with no look at the broker between them."""

    exchanges = queues = unwatched = ()
    """Each is deleted in the end. The depths and consumers of the `queues` are compared after each step."""

    def allows(self, action, channel):
        return True

    def overlook(self, headers):
        """Take from a delivery's headers what is not to be compared."""


class RandomScript(Script):
    """It keeps clear of the deliberate differences, but for those that a `strict` broker doesn't have."""

    def __init__(self, seed, prefix, strict=False):
        self.strict = strict
        self.random = random = Random(seed)
        self.missing = f"{prefix}missing"
        kinds = ["direct", "fanout", "topic", "headers"]
        self.exchanges = [m.ExchangeDeclare(exchange=prefix + kind, type=kind) for kind in kinds]
        self.exchanges[0].arguments = random.choice([{}, {"alternate-exchange": f"{prefix}fanout"}])
        self.exchanges[1].internal = self.chance(0.2)
        self.exchanges[2].auto_delete = self.chance(0.3)
        self.fed_queues = [self.invent_queue(f"{prefix}q{number}") for number in range(3)]
        source, partner = self.fed_queues[0], m.QueueDeclare(queue=f"{prefix}dead", durable=strict)
        source.arguments |= {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": partner.queue}
        partner.arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": source.queue}
        self.queues = [*self.fed_queues, partner]
        self.bindings = []
        self.published = 0

    def allows(self, action, channel):
        match action:
            case m.BasicConsume():
                return not channel.consumer
            case m.BasicQos(global_=True):  # RabbitMQ would count what basic.get took against the window, for ever
                return not (channel.unsettled or channel.uncommitted)
        return True

    def overlook(self, headers):
        if "x-death" in headers:
            headers.pop("CC", None)

    def steps(self):
        for action in [*self.exchanges, *self.queues, *(self.bind() for _ in range(6))]:
            yield CHANNELS[0], action
        weights = {
            self.publish: 36,
            self.settle: 24,
            self.get: 12,
            self.consume: 7,
            self.declare_queue: 6,
            self.declare_exchange: 3,
            self.bind: 5,
            self.unbind: 2,
            self.remove: 2,
            self.transact: 1.5,
            self.control_channel: 5,
        }
        channel = CHANNELS[0]
        for make in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            if self.chance(0.2):
                channel = self.random.choice(CHANNELS)
            action = make()
            if isinstance(action, m.BasicConsume):
                action.arguments = {"x-priority": CHANNELS.index(channel)}
            for each in action if isinstance(action, list) else [action]:
                yield channel, each

    def chance(self, probability):
        return self.random.random() < probability

    def invent_queue(self, name):
        options = [
            {"x-max-length": self.random.randrange(1, 5)},
            {"x-max-length": 3, "x-overflow": "reject-publish"},
            {"x-max-length-bytes": 40},
            {"x-max-priority": 3},
            {"x-message-ttl": 3_600_000},
            {"x-queue-type": "classic", "note": "not compared"},
        ]
        return m.QueueDeclare(
            queue=name,
            durable=self.chance(0.2) or self.strict,
            exclusive=self.chance(0.08),
            auto_delete=self.chance(0.15),
            arguments=self.random.choice([{}, *options]) | self.random.choice([{}, {}, {}, *options]),
        )

    def queue(self, among=None):
        return self.missing if self.chance(0.03) else self.random.choice(among or self.queues).queue

    def exchange(self):
        if self.chance(0.05):
            return self.random.choice([self.missing, ""])
        return self.random.choice(self.exchanges).exchange

    def headers(self):
        return {name: self.random.choice([1, "one"]) for name in "hi" if self.chance(0.6)}

    def declare_queue(self):
        usual = self.random.choice(self.queues)
        changes = [
            {"passive": True},
            {"passive": True, "queue": self.missing},
            {"durable": not usual.durable},
            {"exclusive": not usual.exclusive},
            {"auto_delete": not usual.auto_delete},
            {"queue": "amq.mine"},
            {"arguments": usual.arguments | {"x-max-length": 9}},
            {"arguments": usual.arguments | {"note": "changed"}},
            {"arguments": self.random.choice(BAD_ARGUMENTS)},
        ]
        return replace(usual, **self.random.choice(changes)) if self.chance(0.3) else usual

    def declare_exchange(self):
        usual = self.random.choice(self.exchanges)
        changes = [
            {"passive": True, "exchange": self.exchange()},
            {"type": "topic"},
            {"type": "unheard-of"},
            {"durable": True},
            {"internal": not usual.internal},
            {"exchange": self.random.choice(["", "amq.mine", "amq.direct"]), "durable": True},
        ]
        return replace(usual, **self.random.choice(changes)) if self.chance(0.3) else usual

    def bind(self):
        source, key, arguments = self.exchange(), self.random.choice(KEYS), {}
        if source.endswith("topic"):
            key = self.random.choice(PATTERNS)
        elif source.endswith("headers"):
            arguments = self.headers() | self.random.choices([{}, {"x-match": "any"}, {"x-match": "?"}], [5, 5, 1])[0]
        if self.chance(0.2):
            binding = m.ExchangeBind(destination=self.exchange(), source=source)
        else:
            binding = m.QueueBind(queue=self.queue(self.fed_queues), exchange=source)
        self.bindings.append(replace(binding, routing_key=key, arguments=arguments))
        return self.bindings[-1]

    def unbind(self):
        old = self.random.choice(self.bindings)
        if isinstance(old, m.ExchangeBind):
            return m.ExchangeUnbind(0, old.destination, old.source, old.routing_key, arguments=old.arguments)
        return m.QueueUnbind(0, old.queue, old.exchange, old.routing_key, old.arguments)

    def remove(self):
        queue, exchange = self.random.choice(self.queues), self.random.choice(self.exchanges)
        return self.random.choice(
            [
                m.QueuePurge(queue=self.queue()),
                m.QueueDelete(queue=self.queue()),
                m.ExchangeDelete(exchange=self.exchange()),
                [m.QueueDelete(0, queue.queue, if_unused=self.chance(0.4), if_empty=self.chance(0.4)), queue],
                [m.ExchangeDelete(0, exchange.exchange, if_unused=self.chance(0.5)), exchange],
            ]
        )

    def publish(self):
        self.published += 1
        method = m.BasicPublish(exchange=self.exchange(), routing_key=self.random.choice(KEYS))
        if self.chance(0.4):
            method = m.BasicPublish(routing_key=self.queue(self.fed_queues))
        method.mandatory = self.chance(0.3)
        headers = self.headers()
        for name in ("CC", "BCC"):
            if self.chance(0.08):
                headers[name] = self.random.choices([[self.random.choice(KEYS), self.fed_queues[1].queue], 1], [9, 1])[
                    0
                ]
        properties = Properties(
            headers=encode_table(headers) if headers else None,
            delivery_mode=self.random.choice([None, 1, 2]),
            priority=self.random.choice([None, 0, 1, 2, 9]),
            expiration=self.random.choices([None, "3600000", "soon", "-1"], [90, 8, 0.5, 0.5])[0],
            user_id=self.random.choices([None, "guest", "somebody"], [94, 5, 1])[0],
            message_id=str(self.published),
        )
        return Publish(method, properties, self.random.randbytes(self.random.choice([0, 5, 20])))

    def get(self):
        return m.BasicGet(queue=self.queue(), no_ack=self.chance(0.25))

    def consume(self):
        if self.chance(0.25):
            return m.BasicCancel("consumer")
        return m.BasicConsume(0, self.queue(), "consumer", no_ack=self.chance(0.15), exclusive=self.chance(0.15))

    def settle(self):
        multiple, requeue = self.chance(0.3), self.chance(0.5)
        method = self.random.choice(
            [m.BasicAck(0, multiple), m.BasicNack(0, multiple, requeue), m.BasicReject(0, requeue)]
        )
        if self.chance(0.03):
            return replace(method, delivery_tag=self.random.choice([0, 1, 1000]))
        return Settle(method, self.random.randrange(100))

    def transact(self):
        work = [make() for make in self.random.choices([self.publish, self.get, self.settle], k=6)]
        # RabbitMQ delivers between the parts of a commit, so a requeue that has company could be overtaken.
        work = [each for each in work if not getattr(getattr(each, "method", each), "requeue", False)]
        if self.chance(0.3):
            work = [Settle(m.BasicNack(0, self.chance(0.5), requeue=True), self.random.randrange(100))]
        may_be_refused = not self.strict and any("x-overflow" in each.arguments for each in self.queues)
        if may_be_refused and any(isinstance(each, Publish) for each in work):  # RabbitMQ would apply the acks
            work = [each for each in work if isinstance(each, Publish | m.BasicGet)]
        verdicts = self.random.choices([m.TxCommit(), m.TxRollback()], [2, 1], k=2)
        ending = [m.ChannelClose()] if self.chance(0.6) else []
        return [m.TxSelect(), m.TxRollback(), *work[:3], verdicts[0], *work[3:], verdicts[1], *ending]

    def control_channel(self):
        qos = m.BasicQos(prefetch_count=self.random.randrange(4), global_=self.chance(0.4))
        return self.random.choices(
            [qos, m.ConfirmSelect(), m.BasicRecover(requeue=True), m.ChannelClose()], [4, 3, 1, 1]
        )[0]
