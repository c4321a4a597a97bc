"""Delayed messages. A user sees those whose exchange or topic it may read."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.inspecting import paging_of, position_in, scope_of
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
    await inspection.cancel_delayed(call.broker, scope_of(call), position_in(position))
