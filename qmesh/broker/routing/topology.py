"""One virtual host's exchanges and bindings, kept in memory and in the store."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import attrs
from twisted.logger import Logger

from qmesh.broker.errors import AccessRefusedError, LimitError, NotFoundError, PreconditionFailedError
from qmesh.broker.messages.values import pack_table, unpack_table
from qmesh.broker.policies import EXCHANGE, Policies
from qmesh.broker.queues.interfaces import IQueue
from qmesh.broker.routing.exchange import Binding, Exchange, ExchangeDefinition
from qmesh.broker.routing.exchange_types import FanoutMatcher, TopicMatcher, find_exchange_type
from qmesh.broker.routing.router import Router
from qmesh.broker.runtime.context import Context
from qmesh.broker.runtime.timers import Timers
from qmesh.broker.store import Table, TableRow
from qmesh.broker.topics.settings import TopicSettings
from qmesh.broker.topics.topic import Topic
from qmesh.broker.topics.topics import Topics
from qmesh.topic_names import TOPIC_HOST, TOPIC_PREFIX


class ExchangeRow(TableRow):
    type: str
    auto_delete: bool
    internal: bool
    arguments: bytes


EXCHANGES = Table("exchanges", tuple[str, str], ExchangeRow)  # by virtual host and name
BINDINGS = Table("bindings", tuple[str, str, int, str, str, bytes], type(None))
"""Keyed by virtual host, source, 1 if the destination is an exchange, destination, routing key and arguments."""

SavedRows = Mapping[Table[Any, Any], Iterable[tuple[Any, Any]]]
"""By table, the keys and values that belong to one virtual host."""

_log = Logger()
_TOPIC_NAME = re.compile(r"[A-Za-z0-9_-]{1,127}")
BUILT_IN_EXCHANGES = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.headers": "headers",
    "amq.match": "headers",
    "amq.rabbitmq.trace": "topic",
    "amq.rabbitmq.log": "topic",
}
"""The last two are internal and stay silent. They are there for the applications and definitions that bind to them."""


def check_equivalent(subject: object, differences: Iterable[tuple[str, object, object]]) -> None:
    for name, received, current in differences:
        if received != current:
            raise PreconditionFailedError(
                f"inequivalent arg '{name}' for {subject}: received {_shown(received)} but current is {_shown(current)}"
                ": declare it as it is, or delete it first"
            )


def _shown(value: object) -> str:
    return "none" if value is None else f"'{str(value).lower() if isinstance(value, bool) else value}'"


def check_not_reserved(kind: str, name: str) -> None:
    if name.startswith("amq."):
        raise AccessRefusedError(f"{kind} name {name!r} contains reserved prefix 'amq.*'")


class Topology:
    def __init__(
        self,
        context: Context,
        virtual_host_name: str,
        queues: Mapping[str, IQueue],
        topics: Topics,
        timers: Timers,
        policies: Policies,
        declared: Callable[[Exchange], None],
    ) -> None:
        self._context = context
        self._store = context.store
        self._host = virtual_host_name
        self._queues = queues
        self._topics = topics
        self._timers = timers
        self._policies = policies
        self._declared = declared
        self._find_type = partial(find_exchange_type, context.plugins)
        self.exchanges = {
            name: self._build(ExchangeDefinition(name=name, type=type, internal=name.startswith("amq.rabbitmq.")))
            for name, type in BUILT_IN_EXCHANGES.items()
            if name != "amq.rabbitmq.log" or virtual_host_name == "/"
        }
        self.router = Router(self.exchanges, queues, context.codecs)
        self._leading_to: dict[IQueue | Exchange, dict[Binding, None]] = {}
        self._binding_count = 0

    def restore(self, saved: SavedRows) -> None:
        for (_, name), row in saved[EXCHANGES]:
            definition = ExchangeDefinition(
                name=name,
                type=row.type,
                auto_delete=row.auto_delete,
                internal=row.internal,
                table=unpack_table(row.arguments),
            )
            try:
                self.exchanges[name] = self._build(definition)
            except Exception as error:
                self.exchanges[name] = Exchange(self._host, definition, FanoutMatcher())
                self._disable(self.exchanges[name], error)
        for (_, source, to_exchange, name, key, table), _ in saved[BINDINGS]:
            destination = self.exchanges[name] if to_exchange else self._queues[name]
            binding = Binding(self.exchanges[source], destination, key, unpack_table(table), table)
            try:
                self._add(binding)
            except Exception as error:
                self._disable(binding.source, error)
                self._add(binding)

    def _build(self, definition: ExchangeDefinition) -> Exchange:
        matcher = self._find_type(definition.type).matcher(definition.table, self._find_type)
        return Exchange(self._host, definition, matcher)

    def check_exchange(self, definition: ExchangeDefinition) -> None:
        """Raise what declaring it would for its type and arguments."""
        self._build(definition)

    def _disable(self, exchange: Exchange, error: Exception) -> None:
        """A missing or broken plugin must not stop the start. The exchange keeps its bindings until that is mended."""
        exchange.unusable_reason = f"{exchange} takes no messages until it is deleted or its plugin works: {error}"
        exchange.matcher = FanoutMatcher()
        for binding in exchange.bindings:
            exchange.matcher.add(binding)
        _log.error("The {reason}", reason=exchange.unusable_reason)

    def exchange(self, name: str) -> Exchange:
        if name not in self.exchanges:
            raise NotFoundError(f"no exchange {name!r} in vhost {self._host!r}")
        return self.exchanges[name]

    def declare_exchange(self, definition: ExchangeDefinition) -> Exchange:
        """Make an exchange, or check that the one of that name is the same."""
        exchange = self._build(definition)
        _check_not_default(definition.name)
        if (existing := self.exchanges.get(definition.name)) is not None:
            new, old = definition, existing.definition
            fields = [(n, getattr(new, n), getattr(old, n)) for n in ("type", "durable", "auto_delete", "internal")]
            compared = ("alternate-exchange", *self._find_type(new.type).compared_arguments)
            check_equivalent(existing, fields + [(n, new.table.get(n), old.table.get(n)) for n in compared])
            return existing
        check_not_reserved("exchange", definition.name)
        if definition.name.startswith(TOPIC_PREFIX):
            return self._declare_topic(definition)
        if len(self.exchanges) >= self._context.settings.exchanges_max:
            raise LimitError(f"vhost {self._host!r} has its limit of {len(self.exchanges)} exchanges: delete some")
        self._policies.check_match_time(definition.name, EXCHANGE)
        if definition.survives_restart:
            saved = ExchangeRow(
                definition.type, definition.auto_delete, definition.internal, pack_table(definition.table)
            )
            self._store.put(EXCHANGES, (self._host, definition.name), saved)
        self.exchanges[definition.name] = exchange
        self._declared(exchange)
        self.router.forget()
        return exchange

    def delete_exchange(self, name: str, if_unused: bool = False) -> None:
        """A missing exchange is no error."""
        _check_not_default(name)
        if name.startswith(("amq.", TOPIC_PREFIX)):
            raise AccessRefusedError(f"deletion of system exchange {name!r} in vhost {self._host!r} not allowed")
        if (exchange := self.exchanges.get(name)) is not None:
            if if_unused and exchange.bindings:
                raise PreconditionFailedError(f"{exchange} in use")
            with self._store.atomic():
                self._remove([], [exchange])

    def clear(self) -> Iterator[None]:
        """Delete every binding and declared exchange, yielding after each."""
        for exchange in list(self.exchanges.values()):
            for binding in list(exchange.bindings):
                with self._store.atomic():
                    self._remove([binding], [])
                yield
        for exchange in [each for each in self.exchanges.values() if each.name not in BUILT_IN_EXCHANGES]:
            with self._store.atomic():
                self._remove([], [exchange])
            yield

    def add_topic(self, topic: Topic) -> Exchange:
        definition = ExchangeDefinition(name=TOPIC_PREFIX + topic.name, type="topic")
        exchange = self.exchanges[definition.name] = Exchange(self._host, definition, TopicMatcher(), topic)
        return exchange

    def remove_topic(self, topic: Topic) -> None:
        self._remove([], [self.exchanges[TOPIC_PREFIX + topic.name]])

    def bind(self, source: str, destination: IQueue | Exchange, key: str, table: Mapping[str, Any]) -> None:
        binding = self._binding(source, destination, key, table)
        if binding in binding.source.bindings:
            return
        binding.source.check_usable()
        if self._binding_count >= self._context.settings.bindings_max:
            raise LimitError(f"vhost {self._host!r} has its limit of {self._binding_count} bindings: remove some")
        self._add(binding)
        if binding.survives_restart:
            self._store.put(BINDINGS, self._key(binding), None)

    def unbind(self, source: str, destination: IQueue | Exchange, key: str, table: Mapping[str, Any]) -> None:
        """A missing exchange or binding is no error."""
        if (
            source in self.exchanges
            and (binding := self._binding(source, destination, key, table)) in binding.source.bindings
        ):
            with self._store.atomic():
                self._remove([binding], [])

    def bindings_to(self, destination: IQueue | Exchange) -> list[Binding]:
        return list(self._leading_to.get(destination, ()))

    def unbind_all(self, queue: IQueue) -> None:
        self._remove(self.bindings_to(queue), [])

    def _declare_topic(self, definition: ExchangeDefinition) -> Exchange:
        """Lets a consumer bind before any producer has made the topic."""
        name = definition.name.removeprefix(TOPIC_PREFIX)
        plain = attrs.evolve(definition, table={}) == ExchangeDefinition(name=definition.name, type="topic")
        if self._host != TOPIC_HOST or not plain or "alternate-exchange" in definition.table:
            raise AccessRefusedError(
                f"exchanges called '{TOPIC_PREFIX}*' are topics: plain durable topic exchanges in vhost {TOPIC_HOST!r}"
            )
        if not _TOPIC_NAME.fullmatch(name):
            raise PreconditionFailedError(f"a topic's name is 1 to 127 letters, digits, '_' and '-', not {name!r}")
        self._topics.declare(name, TopicSettings())
        return self.exchanges[definition.name]

    def _binding(self, source: str, destination: IQueue | Exchange, key: str, table: Mapping[str, Any]) -> Binding:
        _check_not_default(source)
        _check_not_default(destination.name)
        return Binding(self.exchange(source), destination, key, table)

    def _key(self, binding: Binding) -> tuple[str, str, int, str, str, bytes]:
        to_exchange = int(binding.destination.destination_type == "exchange")
        return self._host, binding.source.name, to_exchange, binding.destination.name, binding.key, binding.packed_table

    def _add(self, binding: Binding) -> None:
        binding.source.matcher.add(binding)
        binding.source.bindings[binding] = None
        self._leading_to.setdefault(binding.destination, {})[binding] = None
        self._binding_count += 1
        self.router.forget()

    def _remove(self, bindings: list[Binding], exchanges: list[Exchange]) -> None:
        """Also removes the auto-delete exchanges that this leaves unbound, and so on up the chain."""
        while bindings or exchanges:
            if bindings:
                binding = bindings.pop()
                source = binding.source
                if binding in source.bindings:
                    self._remove_binding(binding)
                    if source.definition.auto_delete and not source.bindings:
                        exchanges.append(source)
            elif self.exchanges.pop((exchange := exchanges.pop()).name, None) is not None:
                bindings += [*exchange.bindings, *self.bindings_to(exchange)]
                self._store.delete(EXCHANGES, (self._host, exchange.name))
                if exchange.delays or exchange.unusable_reason:
                    self._timers.note_deleted(self._host, exchange.name)
        self.router.forget()

    def _remove_binding(self, binding: Binding) -> None:
        with _log.failuresHandled("The matcher of {exchange} failed to remove a binding", exchange=binding.source):
            binding.source.matcher.remove(binding)
        del binding.source.bindings[binding]
        del self._leading_to[binding.destination][binding]
        if not self._leading_to[binding.destination]:
            del self._leading_to[binding.destination]
        self._binding_count -= 1
        self._store.delete(BINDINGS, self._key(binding))


def _check_not_default(name: str) -> None:
    if not name:
        raise AccessRefusedError("operation not permitted on the default exchange")
