"""Dead letters: the messages of a queue that carry `x-death`, and those of a group's dead-letter topic."""

from collections.abc import Iterator
from datetime import datetime

from qmesh.broker.broker import Broker
from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.inspection.browsing import Source, browse
from qmesh.broker.inspection.pages import Page, Paging, View
from qmesh.broker.inspection.views import Decoded, Viewer, jsonable
from qmesh.broker.messages.codecs import NeutralMessage
from qmesh.broker.messages.message import Message
from qmesh.broker.queues.interfaces import IQueue
from qmesh.broker.routing.exchange import Exchange
from qmesh.broker.topics.topic import Topic
from qmesh.broker.virtual_host import UNROUTABLE_QUEUE, VirtualHost
from qmesh.topic_names import DEAD_LETTER_PREFIX, owner_of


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


async def list_dead_letters(broker: Broker, source: Source, paging: Paging) -> Page:
    def of_queue(viewer: Viewer, message: Message) -> View | None:
        death = last_death(decoded := viewer.decode(message))
        if death is None or death["queue"] == source.name:  # it is back where it died
            return None
        return viewer.view(message, decoded) | {"death": describe_death(death)}

    def of_topic(viewer: Viewer, message: Message) -> View:
        count = broker.topics.codec.retry_count(message) if message.format == broker.topics.format else 1
        death = {"kind": "group", "name": group, "reason": "failed", "count": max(count, 1)}
        return viewer.view(message) | {"death": death | {"time_ms": message.time_ms}}

    if not isinstance(source, Topic):
        return await browse(broker, source, paging, of_queue)
    group = group_that_failed(source)
    return await browse(broker, source, paging, of_topic)


def dead_letter_places(broker: Broker) -> Iterator[Source]:
    """Where dead letters may lie, going by the definitions. No message is read."""
    for host in broker.virtual_hosts.values():
        yield from _dead_letter_queues(host)
    yield from (topic for topic in broker.topics if topic.name.startswith(DEAD_LETTER_PREFIX))


def _dead_letter_queues(host: VirtualHost) -> set[IQueue]:
    exchanges = host.topology.exchanges
    ways = {
        (each.arguments.dead_letter_exchange, each.arguments.dead_letter_routing_key) for each in host.queues.values()
    }
    found = {host.queues[key] for name, key in ways if name == "" and key is not None and key in host.queues}
    if UNROUTABLE_QUEUE in host.queues:
        found.add(host.queues[UNROUTABLE_QUEUE])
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
