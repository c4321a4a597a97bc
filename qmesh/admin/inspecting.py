"""What the routes that look inside the broker share."""

from collections.abc import Awaitable, Callable, Iterable

import msgspec

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.errors import bad_request, not_found
from qmesh.admin.views import any_queue
from qmesh.broker import Topic
from qmesh.broker.inspection import AccessScope, BusHandler, Page, Paging, Source, View
from qmesh.bus_names import BusNames

LIMIT_MAX = 1000
BODY_BYTES_MAX = 16 << 20


class Replay(msgspec.Struct, forbid_unknown_fields=True):
    position: int | None = None
    all: bool = False
    cursor: str | None = None


def replay_wanted(call: Call) -> Replay:
    wanted = call.json(Replay)
    if wanted.all == (wanted.position is not None):
        raise bad_request('say what to replay: either {"position": N} or {"all": true}')
    return wanted


async def visible_handlers(call: Call) -> list[BusHandler]:
    """The handlers of the event buses whose dead-letter topics the user may see."""
    scope, handlers = scope_of(call), await call.node.bus_handlers.all()
    return [each for each in handlers if authorization.sees(call.user, *scope.topic(BusNames(each.bus).dead_topic))]


def paging_of(call: Call, limit: int = 100) -> Paging:
    return Paging(
        cursor=call.query.get("cursor") or None,
        limit=call.number("limit", limit, 1, LIMIT_MAX),
        body_bytes=call.number("body_bytes", 4096, 0, BODY_BYTES_MAX),
    )


def scope_of(call: Call) -> AccessScope:
    return AccessScope(call.user)


def position_in(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise not_found("a message goes by its position, a number: take it from a list")
    return int(text)


def topic_named(call: Call, name: str) -> Topic:
    if (topic := call.broker.topics.get(name)) is None:
        raise not_found(f"no topic {name!r}: check the name, or make it with `qmesh topic create`")
    return topic


def source_of(call: Call) -> Source:
    """The queue or topic that the path names."""
    if "topic" in call.path:
        return topic_named(call, call.path["topic"])
    return any_queue(call, call.path["vhost"], call.path["queue"])


async def page_by_key(
    call: Call, keys: Iterable[str], describe: Callable[[str], View | Awaitable[View | None] | None]
) -> Page:
    """In the order of the keys, of those that contain the call's `name`. `describe` may pass one over."""
    paging, part, page = paging_of(call), call.query.get("name", "").strip().lower(), Page()
    start = paging.cursor or ""
    async for some in call.node.slices(sorted(key for key in keys if key >= start and part in key.lower())):
        for key in some:
            view = describe(key)
            if (view := await view if isinstance(view, Awaitable) else view) is not None:
                if len(page.items) == paging.limit:
                    return Page(page.items, key)
                page.items.append(view)
    return page
