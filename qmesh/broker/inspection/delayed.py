"""The messages that wait for their time."""

from typing import Any

from qmesh.broker.access import Right
from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of, synced
from qmesh.broker.errors import NotFoundError
from qmesh.broker.inspection.pages import READ_BYTES, READ_BYTES_MAX, Page, Paging, View, from_cursor, to_cursor
from qmesh.broker.inspection.sight import Resource, Sight
from qmesh.broker.inspection.views import Viewer, plain
from qmesh.broker.message import Message
from qmesh.broker.routing.topic_exchange import TOPIC_HOST
from qmesh.broker.store import Entry
from qmesh.broker.timers import Destination, Turn, unwrap

_LOOKED_AT_MAX = 1000  # for a user who may read few of them


def place_of(destination: Destination, sight: Sight) -> tuple[View, Resource]:
    kind, *fields = destination
    virtual_host, name = (TOPIC_HOST, fields[0]) if kind == "topic" else fields[:2]
    place = {"kind": kind, "vhost": virtual_host, "name": plain(name)}
    return place, sight.topic(name) if kind == "topic" else (virtual_host, name)


async def list_delayed(broker: Broker, sight: Sight, paging: Paging) -> Page:
    """Soonest first."""
    timers, viewer, page = broker.timers, Viewer(broker.codecs, paging), Page()
    start = tuple(from_cursor(paging.cursor, 2)) if paging.cursor else (0, 0)
    count = paging.limit if sight.user.unrestricted else max(paging.limit, _LOOKED_AT_MAX)
    turns: list[Turn] = await result_of(timers.list_from, start, count + 1)
    parcels: dict[int, Message] = {}
    read_bytes = 0
    for at, (due_ms, offset) in enumerate(turns):
        if at == count or read_bytes >= READ_BYTES_MAX or not viewer.room:
            page.cursor = to_cursor(due_ms, offset)
            break
        if offset not in parcels and timers.stream.is_live(offset):
            parcels = await _read_parcels(broker, [offset for _, offset in turns[at:count]])
            read_bytes += sum(len(parcel.payload) for parcel in parcels.values())
        if offset in parcels:
            destination, message = unwrap(parcels[offset])
            place, resource = place_of(destination, sight)
            if sight.reads(resource):
                view = await in_background(broker, viewer.view, message)
                page.items.append(view | {"stored_ms": None, "due_ms": due_ms, "destination": place})
    return page


async def _read_parcels(broker: Broker, offsets: list[int]) -> dict[int, Message]:
    """The first, and those after it that one read can fetch."""
    rising = 1
    while rising < len(offsets) and offsets[rising] > offsets[rising - 1]:
        rising += 1
    stream = broker.timers.stream
    entries: list[Entry] = await result_of(broker.store.read, stream, offsets[:rising], READ_BYTES)
    return dict(entries)


async def cancel_delayed(broker: Broker, sight: Sight, position: int) -> None:
    """It is durable with the next sync."""
    await synced(broker)
    found: tuple[Any, Entry] | None = await result_of(broker.store.locate, position, [broker.timers.stream])
    resource = found and place_of(unwrap(found[1][1])[0], sight)[1]
    if not (found and resource and sight.reads(resource)):
        raise NotFoundError(f"no delayed message that you may read waits at {position}: it may have fallen due")
    sight.user.check(Right.WRITE, *resource)
    broker.timers.cancel(found[1][0])
