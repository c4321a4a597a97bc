"""Browsing, tailing and dead letters, for queues and topics alike. Nothing here consumes, except a replay."""

from collections.abc import Callable

import attrs

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.inspecting import (
    LIMIT_MAX,
    page_by_key,
    paging_of,
    replay_wanted,
    scope_of,
    source_of,
    visible_handlers,
)
from qmesh.admin.routing import Handler, Routes
from qmesh.broker import Right, Topic, inspection
from qmesh.broker.inspection.pages import to_cursor
from qmesh.topic_names import TOPIC_HOST

routes = Routes()


def _of_queue_and_topic(method: str, ending: str) -> Callable[[Handler], Handler]:
    of_queue = routes.add(
        method, "/api/queues/{vhost}/{queue}/" + ending, requires=authorization.may(Right.READ, "queue")
    )
    of_topic = routes.add(method, "/api/topics/{topic}/" + ending, requires=authorization.may(Right.READ, "topic"))
    return lambda handler: of_queue(of_topic(handler))


@_of_queue_and_topic("GET", "messages")
async def browse(call: Call, **_: str) -> object:
    source, paging = source_of(call), paging_of(call)
    if isinstance(source, Topic) and call.query.get("partition"):
        paging = attrs.evolve(paging, partition=call.number("partition", 0))
    if not paging.cursor and (isinstance(source, Topic) or source.arguments.queue_type == "stream"):
        paging = attrs.evolve(paging, cursor=to_cursor(paging.partition or 0, call.number("offset", 0)))
    return await inspection.browse(call.broker, source, paging)


@_of_queue_and_topic("GET", "tail")
async def tail(call: Call, **_: str) -> object:
    paging = paging_of(call)
    if not paging.cursor:
        paging = attrs.evolve(paging, limit=call.number("last", 10, 0, LIMIT_MAX))
    return await inspection.tail(call.broker, source_of(call), paging)


@_of_queue_and_topic("GET", "dead-letters")
async def dead_letters(call: Call, **_: str) -> object:
    return await inspection.list_dead_letters(call.broker, source_of(call), paging_of(call))


@_of_queue_and_topic("POST", "dead-letters/replay")
async def replay(call: Call, **_: str) -> object:
    wanted = replay_wanted(call)
    if wanted.position is not None:
        return await inspection.replay_one(call.broker, scope_of(call), source_of(call), wanted.position)
    return await inspection.replay_all(call.broker, scope_of(call), source_of(call), wanted.cursor)


@routes.get("/api/dead-letters", requires=authorization.login)
async def dead_letter_places(call: Call) -> object:
    scope, candidates = scope_of(call), inspection.DeadLetterPlaces(call.broker)

    async def describe(key: str) -> inspection.View | None:
        if handler := handlers.get(key):
            view: inspection.View = {"kind": "handler", "vhost": TOPIC_HOST, "bus": handler.bus, "name": handler.name}
            return view | {"messages": handler.dead_letters, "estimated": False}
        if isinstance(place := places[key], Topic):
            kind, resource = "topic", scope.topic(place.name)
        else:
            kind, resource = "queue", (place.virtual_host.name, place.name)
        count, is_exact = await candidates.count(place) if authorization.sees(call.user, *resource) else (0, True)
        view = {"kind": kind, "vhost": resource[0], "name": place.name, "messages": count, "estimated": not is_exact}
        return view if count else None

    handlers = {f"handler {each.name!r} of {each.bus}": each for each in await visible_handlers(call) if each.letters}
    places = {str(place): place for place in candidates}
    return await page_by_key(call, [*places, *handlers], describe)
