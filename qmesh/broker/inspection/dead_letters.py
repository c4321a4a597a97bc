"""Dead letters: the messages that are parked in a queue after dying in another, and a group's dead-letter topic.

A message also carries `x-death` while it goes round between a work queue and its retry queue. That one is not parked.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, cast

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background
from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.inspection.browsing import Scanner, Source, browse
from qmesh.broker.inspection.pages import READ_BYTES, Page, Paging, View
from qmesh.broker.inspection.views import Decoded, Viewer, jsonable
from qmesh.broker.messages.codecs import NeutralMessage
from qmesh.broker.messages.message import Message
from qmesh.broker.queues.interfaces import IQueue
from qmesh.broker.routing.exchange import Exchange
from qmesh.broker.store import Entry
from qmesh.broker.topics.codec import ERROR
from qmesh.broker.topics.topic import Topic
from qmesh.broker.virtual_host import VirtualHost
from qmesh.topic_names import DEAD_LETTER_PREFIX, owner_of

_SAMPLE_COUNT = 256


def last_death(decoded: Decoded) -> View | None:
    """The newest entry of `x-death`. A client may have written that header, so only its `queue` is checked."""
    match decoded.headers.get("x-death") if isinstance(decoded, NeutralMessage) else None:
        case [{"queue": str()} as death, *_]:
            return dict(death)
    return None


def describe_death(death: View) -> View:
    reason, count, time = death.get("reason"), death.get("count"), death.get("time")
    kind, name = ("queue", death["queue"]) if death["queue"] else ("exchange", str(death.get("exchange")))
    return {
        "kind": kind,
        "name": jsonable(name),
        "reason": jsonable(reason) if isinstance(reason, str) else "unknown",
        "count": count if isinstance(count, int) else 1,
        "time_ms": round(time.timestamp() * 1000) if isinstance(time, datetime) else None,
    }


def group_that_failed(topic: Topic) -> str:
    if (group := owner_of(topic.name, DEAD_LETTER_PREFIX)) is None:
        raise PreconditionFailedError(f"{topic} is no group's dead-letter topic: list its messages instead")
    return group


def describe_failure(broker: Broker, group: str, letter: Message, view: View) -> View:
    """The death of a letter in a group's dead-letter topic."""
    count = broker.topics.codec.retry_count(letter) if letter.format == broker.topics.format else 1
    reason = view["headers"].get(ERROR) or "failed"
    return {"kind": "group", "name": group, "reason": reason, "count": max(count, 1), "time_ms": letter.time_ms}


class Parking:
    """Says which messages of one queue are parked there. Make it on the loop, and then use it on any thread."""

    def __init__(self, broker: Broker, queue: IQueue) -> None:
        self._name = queue.name
        self._has_ttl = queue.arguments.message_ttl is not None
        host = broker.virtual_host(queue.virtual_host.name)
        self._leads_to = {each.name for each in _dead_letter_queues(host, [queue])}

    def death_of(self, decoded: Decoded) -> View | None:
        """The last death of a parked message, and None for any other."""
        if (death := last_death(decoded)) is None or not isinstance(decoded, NeutralMessage):
            return None
        history = [each.get("queue") for each in cast(list[Any], decoded.headers["x-death"]) if isinstance(each, dict)]
        is_back = self._name in (death["queue"], decoded.headers.get("x-first-death-queue")) or (
            death.get("reason") == "expired" and self._name in history
        )
        will_go_back = (self._has_ttl or decoded.ttl_ms is not None) and any(
            isinstance(name, str) and name in self._leads_to for name in history
        )
        return None if is_back or will_go_back else death


async def list_dead_letters(broker: Broker, source: Source, paging: Paging) -> Page:
    def of_queue(parking: Parking, viewer: Viewer, message: Message) -> View | None:
        death = parking.death_of(decoded := viewer.decode(message))
        return death and viewer.view(message, decoded) | {"death": describe_death(death)}

    def of_topic(group: str, viewer: Viewer, message: Message) -> View:
        view = viewer.view(message)
        return view | {"death": describe_failure(broker, group, message, view)}

    if isinstance(source, Topic):
        return await browse(broker, source, paging, partial(of_topic, group_that_failed(source)))
    return await browse(broker, source, paging, partial(of_queue, Parking(broker, source)))


class DeadLetterPlaces:
    """The queues and topics that may hold dead letters, for one answer."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._expected: set[IQueue] = set()
        for host in broker.virtual_hosts.values():
            self._expected |= _dead_letter_queues(host, host.queues.values())

    def __iter__(self) -> Iterator[Source]:
        """Letters outlast the definitions that sent them, so every queue that nobody consumes is a candidate too."""
        for queue in self._broker.queues():
            if (queue.waiting_count or queue.unsettled_count) and (queue in self._expected or not queue.subscriptions):
                yield queue
        yield from (topic for topic in self._broker.topics if topic.name.startswith(DEAD_LETTER_PREFIX))

    async def count(self, place: Source) -> tuple[int, bool]:
        """How many letters it holds, and whether that is exact. A long queue is judged by its first messages."""
        if isinstance(place, Topic):
            return place.message_count, True
        if place not in self._expected and not any(await self._are_parked(place, 1)):
            return 0, False
        verdicts = await self._are_parked(place, _SAMPLE_COUNT)
        total = sum(stream.live_count for stream in place.streams)
        if len(verdicts) >= total or not any(verdicts):
            return sum(verdicts), len(verdicts) >= total
        return total * sum(verdicts) // len(verdicts), False

    async def _are_parked(self, queue: IQueue, count: int) -> list[bool]:
        broker, scanner, entries = self._broker, Scanner(self._broker, queue), list[Entry]()
        while len(entries) < count and scanner.read_bytes < READ_BYTES and (part := scanner.next_part()):
            entries += await scanner.read(part, count - len(entries))
        if queue.deleted:
            return []
        parking, viewer = Parking(broker, queue), Viewer(broker.codecs, Paging())
        return await in_background(broker, lambda: [bool(parking.death_of(viewer.decode(each))) for _, each in entries])


def _dead_letter_queues(host: VirtualHost, sources: Iterable[IQueue]) -> set[IQueue]:
    """The queues that the dead-letter exchanges of some queues lead to, whatever the keys of their bindings."""
    exchanges = host.topology.exchanges
    ways = {(each.arguments.dead_letter_exchange, each.arguments.dead_letter_routing_key) for each in sources}
    found = {host.queues[key] for name, key in ways if name == "" and key is not None and key in host.queues}
    unvisited = [exchanges[name] for name, _ in ways if name and name in exchanges]
    visited: set[Exchange] = set()
    while unvisited:
        if (exchange := unvisited.pop()) not in visited:
            visited.add(exchange)
            destinations = [binding.destination for binding in exchange.bindings]
            found.update(each for each in destinations if each.destination_type == "queue")
            unvisited += [each for each in destinations if isinstance(each, Exchange)]
            if exchange.alternate in exchanges:
                unvisited.append(exchanges[exchange.alternate])
    return found
