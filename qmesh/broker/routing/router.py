"""Follows bindings from an exchange to the queues that should get a message."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from qmesh.broker.codecs import Codecs
from qmesh.broker.message import Message
from qmesh.broker.queues.backlog import Backlog
from qmesh.broker.queues.queue import Queue
from qmesh.broker.routing.exchange import Exchange
from qmesh.broker.routing.matchers import Headers
from qmesh.broker.routing.topic_exchange import TopicExchange
from qmesh.broker.store import Stream

_CACHED_QUEUES_MAX = 50_000


@attrs.frozen(eq=False)
class Route:
    queues: Sequence[Queue]
    delays: Sequence[tuple[Exchange, int]] = ()
    """Delaying exchanges that it reached, each with the ms to wait before going on from there."""
    topics: Sequence[TopicExchange] = ()
    backlogs: Sequence[Backlog] = ()
    """Set, like `streams`, for a way that is the same for every message and ends in plain queues."""
    streams: Sequence[Stream] = ()


class Router:
    def __init__(self, exchanges: Mapping[str, Exchange], queues: Mapping[str, Queue], codecs: Codecs) -> None:
        self._exchanges = exchanges
        self._queues = queues
        self._codecs = codecs
        self.known: dict[tuple[str, str], Route] = {}
        """Routes that depend on nothing but the exchange and one key."""
        self._known_size = 0
        self._plain: dict[tuple[Queue, ...], Route] = {}  # shared, so that keys which lead the same way batch together

    def forget(self) -> None:
        """Call this when a queue, exchange or binding comes or goes."""
        self.known.clear()
        self._plain.clear()
        self._known_size = 0

    def route(self, start: Exchange, keys: Sequence[str], message: Message) -> Route:
        decoded: list[Mapping[str, Any]] = []

        def headers() -> Mapping[str, Any]:
            if not decoded:
                decoded.append(self._codecs.headers(message))
            return decoded[0]

        queues: dict[Queue, None] = {}
        delays = []
        topics = []
        seen = {start}
        pending = deque([start])
        while pending:
            exchange = pending.popleft()
            if exchange.delays and (delay_ms := _delay_ms(headers().get("x-delay"))) > 0:
                delays.append((exchange, delay_ms))
                continue
            if isinstance(exchange, TopicExchange):
                topics.append(exchange)
            for destination in self._destinations(exchange, keys, headers):
                if isinstance(destination, Queue):
                    queues[destination] = None
                elif destination not in seen:
                    seen.add(destination)
                    pending.append(destination)

        if decoded or len(keys) > 1 or start.definition.internal:
            return Route(list(queues), delays, topics)
        if self._known_size > _CACHED_QUEUES_MAX:
            self.forget()
        route = Route(list(queues), topics=topics) if topics else self._route_to(tuple(queues))
        self._known_size += len(queues) + 4
        self.known[start.name, keys[0]] = route
        return route

    def _route_to(self, queues: tuple[Queue, ...]) -> Route:
        if queues not in self._plain:
            if any(queue.limited or len(queue.backlogs) > 1 for queue in queues):
                return Route(queues)
            backlogs = [queue.backlogs[0] for queue in queues]
            self._plain[queues] = Route(queues, backlogs=backlogs, streams=[backlog.stream for backlog in backlogs])
        return self._plain[queues]

    def _destinations(self, exchange: Exchange, keys: Sequence[str], headers: Headers) -> Sequence[Queue | Exchange]:
        if not exchange.name:
            return [self._queues[key] for key in keys if key in self._queues]
        matched = [binding.destination for key in keys for binding in exchange.matcher.match(key, headers)]
        if not matched and exchange.alternate and exchange.alternate in self._exchanges:
            return [self._exchanges[exchange.alternate]]
        return matched


def _delay_ms(header: object) -> int:
    """Clients send any kind of number here, or its digits. Anything else means no delay, as in RabbitMQ's plugin."""
    try:
        return min(int(header), 2**62) if isinstance(header, int | float | str) and header is not True else 0
    except (ValueError, OverflowError):
        return 0
