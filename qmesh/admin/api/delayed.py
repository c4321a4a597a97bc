"""Delayed messages. A user sees those whose exchange or topic it may read."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.errors import not_found
from qmesh.admin.inspecting import paging_of, scope_of
from qmesh.admin.routing import Routes
from qmesh.broker import inspection

routes = Routes()


@routes.get("/api/delayed", requires=authorization.login)
async def list_delayed(call: Call) -> object:
    page = await inspection.list_delayed(call.broker, scope_of(call), paging_of(call))
    total = call.broker.timers.stream.live_count if authorization.sees_all(call.user) else None
    return {"items": page.items, "cursor": page.cursor, "total": total}


@routes.delete("/api/delayed/{position}", requires=authorization.login)
async def cancel(call: Call, position: str) -> None:
    if not (position.isascii() and position.isdigit()):
        raise not_found("a delayed message goes by its position, a number: take it from the list")
    await inspection.cancel_delayed(call.broker, scope_of(call), int(position))
