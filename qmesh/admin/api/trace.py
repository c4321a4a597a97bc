"""Where a message went."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.inspecting import paging_of, scope_of
from qmesh.admin.routing import Routes
from qmesh.broker import inspection

routes = Routes()


@routes.get("/api/trace", requires=authorization.login)
async def trace(call: Call) -> object:
    return await inspection.trace(call.broker, scope_of(call), call.query.get("key", ""), paging_of(call, limit=20))
