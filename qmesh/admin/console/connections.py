"""The pages of connections, with their channels and consumers, and the form that closes one."""

from qmesh.admin import authorization
from qmesh.admin.console.actions import Report
from qmesh.admin.console.page_request import ROWS, PageRequest
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes

pages = Routes()

_CONNECTION = "/api/connections/{connection}"


@pages.get("/connections", requires=authorization.login)
async def connections(request: PageRequest) -> Reply:
    page = await request.numbered_page("GET /api/connections")
    return request.show_live("connections.html", at_first=False, page=page)


@pages.get("/connection", requires=authorization.login)
async def connection(request: PageRequest) -> Reply:
    return request.show_live(
        "connection.html",
        at_first=False,
        connection=await request.fetch(f"GET {_CONNECTION}"),
        channels=await _busiest_first(request, f"GET {_CONNECTION}/channels"),
        consumers=await _busiest_first(request, f"GET {_CONNECTION}/consumers"),
    )


@pages.get("/connection/close", requires=authorization.login)
async def close_form(request: PageRequest) -> Reply:
    request.check(f"DELETE {_CONNECTION}")
    return request.show("forms/close_connection.html", connection=await request.fetch(f"GET {_CONNECTION}"))


@pages.post("/connection/close", requires=authorization.login)
async def close(request: PageRequest) -> Report:
    await request.run(f"DELETE {_CONNECTION}")
    text = "Its unacknowledged messages go back to their queues. The client may connect again by itself."
    return Report("Closed the connection", "/connections", "the connections", text)


async def _busiest_first(request: PageRequest, api: str) -> object:
    return await request.fetch(api, page_size=ROWS, sort="messages_unacknowledged", sort_reverse="true")
