"""Where a message went, and one stored copy of it in full."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.errors import bad_request
from qmesh.admin.inspecting import paging_of, position_in, scope_of
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker import inspection

routes = Routes()


@routes.get("/api/trace", requires=authorization.login)
async def trace(call: Call) -> object:
    return await inspection.trace(call.broker, scope_of(call), call.query.get("key", ""), paging_of(call, limit=20))


@routes.get("/api/messages/{position}", requires=authorization.login)
async def show_message(call: Call, position: str) -> object:
    view, _ = await inspection.find_message(call.broker, scope_of(call), position_in(position), paging_of(call))
    return view


@routes.get("/api/messages/{position}/body", requires=authorization.login)
async def download_body(call: Call, position: str) -> Reply:
    """Always as a file of plain bytes, so that a browser never runs what a client sent."""
    view, body = await inspection.find_message(call.broker, scope_of(call), position_in(position), paging_of(call))
    if view["error"] is not None:
        raise bad_request(f"that message can't be read: {view['error']}")
    name = f"message-{view['position']}.{'txt' if view['encoding'] == 'text' else 'bin'}"
    return Reply(body, "application/octet-stream", headers={"Content-Disposition": f'attachment; filename="{name}"'})
