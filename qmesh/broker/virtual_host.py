"""A virtual host: a name space of queues and exchanges, and the way a published message takes through it."""

import secrets
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Sized
from enum import Enum, auto
from typing import Any

from qmesh.broker.batch import Batch
from qmesh.broker.codecs import Amendment
from qmesh.broker.context import Context
from qmesh.broker.errors import (
    AccessRefusedError,
    BlockedError,
    LimitError,
    NotFoundError,
    PreconditionFailedError,
    ResourceLockedError,
    UnconvertibleError,
)
from qmesh.broker.message import Message
from qmesh.broker.queues.arguments import QueueArguments
from qmesh.broker.queues.queue import Queue, QueueDefinition
from qmesh.broker.routing.exchange import Exchange
from qmesh.broker.routing.router import Route
from qmesh.broker.routing.topic_exchange import TOPIC_HOST, TOPIC_PREFIX
from qmesh.broker.routing.topology import SavedRows, Topology, check_equivalent, check_not_reserved
from qmesh.broker.store import Stream, Table, TableRow
from qmesh.broker.timers import Timers
from qmesh.broker.topics.topic import Topic, TopicPartition
from qmesh.broker.topics.topics import Topics
from qmesh.broker.values import pack_table, unpack_table
from qmesh.net import ThrottledLogger

_NESTED_DISPATCHES_MAX = 16  # a longer chain of full queues goes on in later turns, and not down the stack


class QueueRow(TableRow):
    auto_delete: bool
    arguments: bytes
    stream_ids: list[int]
    """One for each priority."""


QUEUES = Table("queues", tuple[str, str], QueueRow)  # by virtual host and name


class Outcome(Enum):
    ROUTED = auto()
    UNROUTABLE = auto()
    REJECTED = auto()
    """A full queue refused it. Other queues may have it all the same."""


_ROUTED = Outcome.ROUTED  # looking up an enum's member is slow


class VirtualHost:
    """`owner` arguments stand for a connection: any object, compared by identity."""

    def __init__(self, context: Context, timers: Timers, topics: Topics, name: str) -> None:
        self._context = context
        self._store = context.store
        self._alarm = context.alarm
        self._traffic = context.traffic
        self._now_ms = context.scheduler.now_ms
        self._timers = timers
        self.name = name
        self.warn = ThrottledLogger()
        self.batch = Batch(context)
        self.queues: dict[str, Queue] = {}
        self.topology = Topology(context, name, self.queues, topics)
        self._router = self.topology.router
        self._owned: dict[int, dict[Queue, None]] = {}
        self._nested_dispatches = 0
        self._refusals: deque[tuple[Queue, Message]] = deque()
        if name == TOPIC_HOST:
            topics.attach(self)

    def restore(self, saved: SavedRows, delivered_below: Callable[[Stream], int]) -> None:
        for (_, name), row in saved[QUEUES]:
            definition = QueueDefinition(name=name, auto_delete=row.auto_delete, table=unpack_table(row.arguments))
            streams = [self._store.streams[each] for each in row.stream_ids]
            arguments = self._parse(definition)
            self.queues[name] = Queue(self._context, self, definition, arguments, streams, delivered_below)
        self.topology.restore(saved)

    # Publishing

    def publish(self, exchange: str, key: str, message: Message, extra_keys: Sequence[str] = ()) -> Outcome:
        """Route and store a message. Confirm it only from `Broker.when_synced`.

        Raises `UnconvertibleError` for one that reaches a topic and that its readers couldn't be given.
        """
        if self._alarm.blocked_reason is not None:
            raise BlockedError(self._alarm.blocked_reason)
        route = None if extra_keys else self._router.known.get((exchange, key))
        if route is None:
            route = self._router.route(self.publishable_exchange(exchange), [key, *extra_keys], message)
        if not route.streams:
            self._traffic.published += 1
            return self._follow(route, [key, *extra_keys], message)[0]
        batch = self.batch
        (batch.runs.get(route) or batch.start_run(route)).append(message)
        if not batch.is_open:
            batch.flush()
        return _ROUTED

    def queues_for(self, exchange: str, key: str, message: Message, extra_keys: Sequence[str] = ()) -> Sequence[Queue]:
        """Where `publish` would put a message now. It stores nothing, and raises what `publish` would of the route."""
        self.batch.flush()
        route = None if extra_keys else self._router.known.get((exchange, key))
        route = route or self._router.route(self.publishable_exchange(exchange), [key, *extra_keys], message)
        if route.topics:
            self._context.codecs.check_for_topics(message)
        return route.queues

    def has_ready_consumer(self, exchange: str, key: str, message: Message, extra_keys: Sequence[str] = ()) -> bool:
        """Whether some consumer would get the message at once, if it were published now."""
        return any(queue.would_deliver_at_once() for queue in self.queues_for(exchange, key, message, extra_keys))

    def publishable_exchange(self, name: str) -> Exchange:
        exchange = self.topology.exchange(name)
        if exchange.definition.internal:
            raise AccessRefusedError(f"cannot publish to internal {exchange}")
        return exchange

    def forward(self, exchange: str, keys: Sequence[str], message: Message, avoiding: Container[object] = ()) -> bool:
        """Publish a message that the broker already holds, except to the queues named. False if it went nowhere."""
        if exchange not in self.topology.exchanges:
            return False
        route = self._router.route(self.topology.exchanges[exchange], keys, message)
        queues = [queue for queue in route.queues if queue.name not in avoiding]
        return self._follow(Route(queues, route.delays, route.topics), keys, message)[1]

    def add_topic(self, topic: Topic) -> Sized:
        return self.topology.add_topic(topic).bindings

    def remove_topic(self, topic: Topic) -> None:
        self.topology.remove_topic(topic)

    def share(self, partition: TopicPartition, message: Message) -> None:
        """Store a topic's message in a partition, and wherever the bindings of the topic's exchange lead."""
        exchange = self.topology.exchanges[TOPIC_PREFIX + partition.topic.name]
        keys = [self._context.codecs.routing_key(message)]
        route = self._router.known.get((exchange.name, keys[0])) or self._router.route(exchange, keys, message)
        self._follow(route, keys, message, partition)

    def _follow(
        self, route: Route, keys: Sequence[str], message: Message, home: TopicPartition | None = None
    ) -> tuple[Outcome, bool]:
        """Also returns whether the message was stored anywhere."""
        self.batch.flush()
        if route.topics and home is None:
            self._context.codecs.check_for_topics(message)
        for exchange, delay_ms in route.delays:
            # As in RabbitMQ's plugin, consumers see the delay negated. That also lets it through when it is due.
            waiting = self._context.codecs.amend(message, Amendment(headers={"x-delay": -delay_ms}))
            due_ms = self._context.scheduler.due_after(delay_ms)
            self._timers.add(due_ms, ["exchange", self.name, exchange.name, list(keys)], waiting)
        partitions = [
            home if home and home.topic is each.topic else each.topic.partition_for(keys[0]) for each in route.topics
        ]
        refusing = dict.fromkeys(queue for queue in route.queues if queue.refuses(message))
        backlogs = [queue.backlog_for(message) for queue in route.queues if queue not in refusing]
        if streams := [each.stream for each in backlogs] + [each.stream for each in partitions]:
            self._store.append(streams, message, self._now_ms())
        for partition in partitions:
            partition.push((message,))
            if backlogs:
                partition.mark_shared()
        for backlog in backlogs:
            backlog.push((message,))
        for backlog in backlogs:
            if backlog.queue.limited:  # what consumers take at once doesn't count against the limit
                self._dispatch_at_once(backlog.queue)
        is_stored = bool(streams or route.delays)
        if refusing:
            self._dead_letter_refused(refusing, message)
            return Outcome.REJECTED, is_stored
        return Outcome.ROUTED if is_stored else Outcome.UNROUTABLE, is_stored

    def _dispatch_at_once(self, queue: Queue) -> None:
        if self._nested_dispatches < _NESTED_DISPATCHES_MAX:
            self._nested_dispatches += 1
            try:
                queue.dispatch()
            finally:
                self._nested_dispatches -= 1

    def _dead_letter_refused(self, queues: Iterable[Queue], message: Message) -> None:
        """A dead letter may be refused in its turn. Each queue passes it on once, or a few would multiply it."""
        refusals, is_nested = self._refusals, bool(self._refusals)
        refusals.extend((queue, message) for queue in queues if queue.arguments.overflow == "reject-publish-dlx")
        if is_nested:
            return
        done = set()
        try:
            while refusals:
                queue, message = refusals[0]
                if queue not in done:
                    done.add(queue)
                    try:
                        queue.dead_letters.forward(message, "maxlen")
                    except UnconvertibleError as error:
                        queue.warn("A message that {queue} refused is no dead letter: {reason!r}", error)
                refusals.popleft()
        finally:
            refusals.clear()

    # Queues

    def queue(self, name: str, owner: object) -> Queue:
        queue = self.queues.get(name)
        if queue is None:
            raise NotFoundError(f"no queue {name!r} in vhost {self.name!r}")
        if queue.definition.owner is not None and queue.definition.owner is not owner:
            raise _locked(queue)
        return queue

    def declare_queue(
        self,
        name: str,
        owner: object,
        *,
        durable: bool = True,
        exclusive: bool = False,
        auto_delete: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> Queue:
        """Make a queue, or check that the one of that name is the same. An empty name asks for a fresh one."""
        definition = QueueDefinition(
            name=name or f"amq.gen-{secrets.token_urlsafe(16)}",
            durable=durable,
            auto_delete=auto_delete,
            owner=owner if exclusive else None,
            table=arguments or {},
        )
        if name in self.queues:
            return self._redeclare(self.queue(name, owner), definition)
        check_not_reserved("queue", name)
        parsed = self._parse(definition)
        if parsed.queue_type == "quorum" and (auto_delete or not definition.survives_restart or not name):
            raise PreconditionFailedError(
                f"invalid property for quorum queue {name!r}: it must be named and durable, "
                "and neither exclusive nor auto-delete"
            )
        if len(self.queues) >= self._context.settings.queues_max:
            raise LimitError(f"vhost {self.name!r} has its limit of {len(self.queues)} queues: delete some")
        table = pack_table(definition.table)
        with self._store.atomic():
            streams = [
                self._store.create_stream(definition.survives_restart) for _ in range((parsed.max_priority or 0) + 1)
            ]
            if definition.survives_restart:
                self._store.put(
                    QUEUES, (self.name, definition.name), QueueRow(auto_delete, table, [each.id for each in streams])
                )
        queue = self.queues[definition.name] = Queue(self._context, self, definition, parsed, streams, lambda _: 0)
        if exclusive:
            self._owned.setdefault(id(owner), {})[queue] = None
        self._router.forget()
        queue.touch()
        return queue

    def delete_queue(self, name: str, owner: object, if_unused: bool = False, if_empty: bool = False) -> int:
        """Returns how many messages were waiting. A missing queue is no error."""
        if name not in self.queues:
            return 0
        queue = self.queue(name, owner)
        count = queue.message_count()
        if if_empty and count:
            raise PreconditionFailedError(f"{queue} not empty")
        if if_unused and queue.subscriptions:
            raise PreconditionFailedError(f"{queue} in use")
        self.remove_queue(queue)
        return count

    def release(self, owner: object) -> None:
        """Delete the exclusive queues of a connection that has ended."""
        for queue in list(self._owned.get(id(owner), ())):
            self.remove_queue(queue)
        self._owned.pop(id(owner), None)

    def remove_queue(self, queue: Queue) -> None:
        if queue.deleted:
            return
        self.batch.flush()
        del self.queues[queue.name]
        self._owned.get(id(queue.definition.owner), {}).pop(queue, None)
        with self._store.atomic():
            self.topology.unbind_all(queue)
            self._store.delete(QUEUES, (self.name, queue.name))
            queue.destroy()

    def clear(self) -> None:
        """Delete every queue and exchange."""
        for queue in list(self.queues.values()):
            self.remove_queue(queue)
        self.topology.clear()

    def _parse(self, definition: QueueDefinition) -> QueueArguments:
        return QueueArguments.parse(definition.table, f"queue {definition.name!r} in vhost {self.name!r}")

    def _redeclare(self, queue: Queue, new: QueueDefinition) -> Queue:
        old = queue.definition
        if new.owner is not old.owner:
            raise _locked(queue)
        # An exclusive queue ends with its connection, so its durability means nothing.
        flags = [
            ("durable", new.survives_restart, old.survives_restart),
            ("auto_delete", new.auto_delete, old.auto_delete),
        ]
        check_equivalent(queue, flags + self._parse(new).differences(queue.arguments))
        queue.touch()
        return queue


def _locked(queue: Queue) -> ResourceLockedError:
    return ResourceLockedError(
        f"cannot obtain exclusive access to locked {queue}: "
        "it is another connection's, or was declared with another exclusive flag"
    )
