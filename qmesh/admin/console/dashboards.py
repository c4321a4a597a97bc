"""The pages about the broker as a whole: the overview, its policies and the disk."""

from qmesh.admin import authorization
from qmesh.admin.console.page_request import ROWS, PageRequest
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker.runtime.history import DAY_MS, HOUR_MS

pages = Routes()

_LONGEST_ROWS = 6


@pages.get("/", requires=authorization.login)
async def overview(request: PageRequest) -> Reply:
    span = request.span(DAY_MS if request.sees_all else HOUR_MS)
    whole = await request.fetch("GET /api/overview", longest=_LONGEST_ROWS, **span.query)
    shows_set = request.call.node.replication is not None and request.may("GET /api/cluster")
    return request.show_live(
        "overview.html",
        at_first=True,
        whole=whole,
        replica_set=shows_set and await request.fetch("GET /api/cluster"),
        span=span,
    )


@pages.get("/policies", requires=authorization.login)
async def policies(request: PageRequest) -> Reply:
    kinds = {"Policies": "GET /api/policies", "Operator policies": "GET /api/operator-policies"}
    lists = {heading: await request.numbered_page(api) for heading, api in kinds.items()}
    limits = await request.fetch("GET /api/vhost-limits", page_size=ROWS, used="true")
    return request.show("policies.html", lists=lists, limits=limits)


@pages.get("/disk", requires=authorization.login)
async def disk(request: PageRequest) -> Reply:
    return request.show_live("disk.html", at_first=False, disk=await request.fetch("GET /api/disk", limit=ROWS))
