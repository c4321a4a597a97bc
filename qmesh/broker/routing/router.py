"""Follows bindings from an exchange to the queues that should get a message."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs

from qmesh.broker.errors import UnconvertibleError
from qmesh.broker.messages.codecs import Codecs, NeutralMessage
from qmesh.broker.messages.message import PRIORITY_MAX, Message
from qmesh.broker.queues.interfaces import IQueue
from qmesh.broker.routing.exchange import Exchange, IDelayingMatcher, LazyMessage
from qmesh.broker.store import Stream
from qmesh.broker.topics.topic import Topic

_CACHED_QUEUES_MAX = 50_000


@attrs.frozen(eq=False)
class Route:
    start: Exchange
    queues: Sequence[IQueue]
    delays: Sequence[tuple[Exchange, int, Mapping[str, Any]]] = ()
    """The delaying exchanges that it reached, each with the ms to wait there and the headers to set."""
    topics: Sequence[Topic] = ()
    streams: Sequence[Stream] = ()
    """The `batch_stream` of each queue, if all have one and the route ends nowhere else."""
    batch_priority_max: int = PRIORITY_MAX
    """The highest priority that `streams` are right for."""
    limited: Sequence[IQueue] = attrs.field(init=False)
    """Those of its queues that have a length limit."""

    @limited.default
    def _find_limited(self) -> Sequence[IQueue]:
        return [queue for queue in self.queues if queue.has_length_limit]


class Router:
    def __init__(self, exchanges: Mapping[str, Exchange], queues: Mapping[str, IQueue], codecs: Codecs) -> None:
        self._exchanges = exchanges
        self._queues = queues
        self._codecs = codecs
        self.cached: dict[tuple[str, str], Route] = {}
        """The routes that depend on nothing but the exchange and one key."""
        self._shared: dict[object, Route] = {}  # so that an exchange's keys which lead the same way batch together
        self._reachable: dict[Exchange, list[Exchange]] = {}
        self._cached_size = 0

    def forget(self) -> None:
        """Call this when a queue, exchange or binding comes, goes or changes."""
        self.cached.clear()
        self._shared.clear()
        self._reachable.clear()
        self._cached_size = 0

    def route(self, start: Exchange, key: str, message: Message) -> Route:
        if not message.extra_keys and (route := self.cached.get((start.name, key))):
            return route
        keys = [key, *message.extra_keys]
        decoded: list[NeutralMessage] = []

        def decode() -> NeutralMessage:
            if not decoded:
                try:
                    decoded.append(self._codecs.salvage(message))
                except UnconvertibleError:
                    decoded.append(NeutralMessage(body=b""))
            return decoded[0]

        queues: dict[IQueue, None] = {}
        delays = []
        topics = []
        seen = {start}
        pending = deque([start])
        is_cacheable = len(keys) == 1 and not start.definition.internal
        while pending:
            exchange = pending.popleft()
            exchange.check_usable()
            is_cacheable = is_cacheable and exchange.matcher.cacheable
            if exchange.delays and (delay := cast(IDelayingMatcher, exchange.matcher).delay(decode)):
                delays.append((exchange, *delay))
                continue
            if exchange.topic is not None:
                topics.append(exchange.topic)
            for destination in self._destinations(exchange, keys, decode):
                if destination.destination_type == "queue":
                    queues[destination] = None
                elif destination not in seen:
                    seen.add(destination)
                    pending.append(destination)

        if self._cached_size > _CACHED_QUEUES_MAX:
            self.forget()
        route = Route(start, list(queues), delays, topics) if delays or topics else self._route_to(start, tuple(queues))
        if is_cacheable and not decoded:
            self._cached_size += len(queues) + 4
            self.cached[start.name, key] = route
        return route

    def reachable(self, start: Exchange) -> list[Exchange]:
        """Every exchange that some message could reach from one, itself included. No matcher is asked."""
        if start not in self._reachable:
            found, seen = [start], {start}
            for exchange in found:
                alternate = self._exchanges.get(exchange.alternate or exchange.name)
                for each in (alternate, *(binding.destination for binding in exchange.bindings)):
                    if each is not None and each.destination_type == "exchange" and each not in seen:
                        seen.add(each)
                        found.append(each)
            if self._cached_size > _CACHED_QUEUES_MAX:
                self.forget()
            self._cached_size += len(found)
            self._reachable[start] = found
        return self._reachable[start]

    def _route_to(self, start: Exchange, queues: tuple[IQueue, ...]) -> Route:
        if (route := self._shared.get((start, queues))) is None:
            streams = [queue.batch_stream for queue in queues if queue.batch_stream is not None]
            priority_max = min([queue.batch_priority_max for queue in queues], default=PRIORITY_MAX)
            route = Route(start, queues, (), (), streams if len(streams) == len(queues) else (), priority_max)
            self._shared[start, queues] = route
            self._cached_size += len(queues) + 1
        return route

    def _destinations(self, exchange: Exchange, keys: list[str], message: LazyMessage) -> Sequence[IQueue | Exchange]:
        if not exchange.name:
            return [self._queues[key] for key in keys if key in self._queues]
        if exchange.ignores_cc:
            keys = keys[:1]
        bindings = (binding for key in keys for binding in exchange.matcher.match(key, message))
        matched = [each.destination for each in bindings if each in exchange.bindings]  # a plugin may keep a stale one
        if not matched and exchange.alternate and exchange.alternate in self._exchanges:
            return [self._exchanges[exchange.alternate]]
        return matched
