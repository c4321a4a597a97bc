"""Lists and cancels delayed messages."""

from operator import itemgetter
from typing import Any

from qmesh.broker.access import Right
from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of, synced
from qmesh.broker.errors import NotFoundError
from qmesh.broker.inspection.access_scope import AccessScope, Resource
from qmesh.broker.inspection.pages import Page, Paging, View, from_cursor, to_cursor
from qmesh.broker.inspection.reading import batches, read_live
from qmesh.broker.inspection.views import Viewer, jsonable
from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.timers import Destination, Timer, unwrap
from qmesh.broker.store import Entry
from qmesh.topic_names import TOPIC_HOST

_LOOKED_AT_MAX = 1000  # for a user who may read few of them


def place_of(destination: Destination, scope: AccessScope) -> tuple[View, Resource]:
    kind, *fields = destination
    virtual_host, name = (TOPIC_HOST, fields[0]) if kind == "topic" else fields[:2]
    place = {"kind": kind, "vhost": virtual_host, "name": jsonable(name)}
    return place, scope.topic(name) if kind == "topic" else (virtual_host, name)


def can_view(broker: Broker, scope: AccessScope, destination: Destination, position: int) -> bool:
    """Whether the user may see a delayed message. Rights don't extend to a deleted virtual host of the same name."""
    is_theirs = scope.user.unrestricted or not broker.is_orphan(destination, position)
    return is_theirs and scope.reads(place_of(destination, scope)[1])


async def list_delayed(broker: Broker, scope: AccessScope, paging: Paging) -> Page:
    """A page of the delayed messages, soonest first."""
    viewer, page = Viewer(broker.codecs, paging), Page()
    start = tuple(from_cursor(paging.cursor, 2)) if paging.cursor else (0, 0)
    count = paging.limit if scope.user.unrestricted else max(paging.limit, _LOOKED_AT_MAX)
    timers: list[Timer] = await result_of(broker.timers.list_from, start, count + 1)

    def describe(waiting: list[tuple[View, Message] | None]) -> int:
        """Off the loop. Returns how many it got through."""
        for at, each in enumerate(waiting):
            if not viewer.room:
                return at
            if each is not None:
                page.items.append(viewer.view(each[1]) | each[0])
        return len(waiting)

    passed = 0
    for batch in batches(timers[:count], itemgetter(2)):
        offsets = [offset for _, offset, _ in batch]
        envelopes = await read_live(broker, broker.timers.stream, offsets)
        opened = [_opened(broker, envelopes.get(each), scope) for each in offsets]
        passed += await in_background(broker, describe, opened)
        if not viewer.room:
            break
    page.cursor = to_cursor(*timers[passed][:2]) if passed < len(timers) else None
    return page


def _opened(broker: Broker, envelope: Message | None, scope: AccessScope) -> tuple[View, Message] | None:
    """None if it has gone, or is not for this user to see."""
    if envelope is None:
        return None
    destination, message = unwrap(envelope)
    place, _ = place_of(destination, scope)
    facts = {"stored_ms": None, "due_ms": envelope.time_ms, "destination": place}
    return (facts, message) if can_view(broker, scope, destination, envelope.position) else None


async def cancel_delayed(broker: Broker, scope: AccessScope, position: int) -> None:
    """Cancel the delayed message at a log position. That is durable after the next sync."""
    await synced(broker)
    found: tuple[Any, Entry] | None = await result_of(broker.store.locate, position, [broker.timers.stream])
    destination = found and unwrap(found[1][1])[0]
    if not (found and destination and can_view(broker, scope, destination, position)):
        raise NotFoundError(f"no delayed message that you may read waits at {position}: it may have fallen due")
    scope.user.check(Right.WRITE, *place_of(destination, scope)[1])
    broker.timers.cancel(found[1][0])
