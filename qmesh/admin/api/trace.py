"""Where a message went."""

from qmesh.admin import needs
from qmesh.admin.call import Call
from qmesh.admin.inspecting import paging_of, sight_of
from qmesh.admin.routing import Routes
from qmesh.broker import inspection

routes = Routes()


@routes.get("/api/trace", needs=needs.login)
async def trace(call: Call) -> object:
    return await inspection.trace(call.broker, sight_of(call), call.query.get("key", ""), paging_of(call, limit=20))
