"""The pages that show counts: the overview, queues, policies, topics, groups, connections and the disk."""

from collections.abc import Callable, Hashable
from typing import Any

from qmesh.admin import authorization
from qmesh.admin.console import charts
from qmesh.admin.console.actions import Report
from qmesh.admin.console.history import Counts
from qmesh.admin.console.page_request import PageRequest
from qmesh.admin.console.rendering import url
from qmesh.admin.errors import not_found
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.admin.wording import counted

pages = Routes()

ROWS = 50
_LONGEST_ROWS = 6
_QUEUE = "/api/queues/{vhost}/{queue}"
_PURGE = f"DELETE {_QUEUE}/contents"


@pages.get("/", requires=authorization.login)
async def overview(request: PageRequest) -> Reply:
    def audience() -> Hashable:
        return "everything" if authorization.sees_all(request.call.user) else request.call.user

    subject, whole = audience(), await request.fetch("GET /api/overview", longest=_LONGEST_ROWS)
    drawn = _charts(request, subject, "GET /api/overview", whole, lambda: audience() == subject)
    shows_set = request.call.node.replication is not None and request.may("GET /api/cluster")
    parts = {"longest": whole["longest_queues"], "replica_set": shows_set and await request.fetch("GET /api/cluster")}
    return request.show_live("overview.html", at_first=True, whole=whole, **parts, **drawn)


@pages.get("/queues", requires=authorization.login)
async def queues(request: PageRequest) -> Reply:
    return request.show_live("queues.html", at_first=False, page=await _numbered_page(request, "GET /api/queues"))


@pages.get("/queue", requires=authorization.login)
async def queue(request: PageRequest) -> Reply:
    found = await request.fetch(f"GET {_QUEUE}")
    return request.show_live(
        "queue.html",
        at_first=True,
        queue=found,
        bindings=await _numbered_page(request, f"GET {_QUEUE}/bindings"),
        may_read=request.may(f"GET {_QUEUE}/messages"),
        may_purge=request.may(_PURGE),
        **_charts(request, (found["vhost"], found["name"]), f"GET {_QUEUE}", found),
    )


@pages.get("/queue/purge", requires=authorization.login)
async def confirm_purge(request: PageRequest) -> Reply:
    request.check(_PURGE)
    return request.show("purge.html", queue=await request.fetch(f"GET {_QUEUE}"))


@pages.post("/queue/purge", requires=authorization.login)
async def purge(request: PageRequest) -> Report:
    count = int((await request.run(_PURGE)).headers["X-Message-Count"])
    back = url("/queue", vhost=request.query["vhost"], queue=request.query["queue"])
    return Report(f"Purged {counted(count, 'message')}", back, "the queue")


@pages.get("/policies", requires=authorization.login)
async def policies(request: PageRequest) -> Reply:
    kinds = {"Policies": "GET /api/policies", "Operator policies": "GET /api/operator-policies"}
    lists = {heading: await _numbered_page(request, api) for heading, api in kinds.items()}
    limits = await request.fetch("GET /api/vhost-limits", page_size=ROWS)
    return request.show("policies.html", lists=lists, limits=limits)


@pages.get("/topics", requires=authorization.login)
async def topics(request: PageRequest) -> Reply:
    return request.show_live("topics.html", at_first=False, page=await cursor_page(request, "GET /api/topics"))


@pages.get("/topic", requires=authorization.login)
async def topic(request: PageRequest) -> Reply:
    found, may_read = await request.fetch("GET /api/topics/{topic}"), request.may("GET /api/topics/{topic}/messages")
    return request.show_live("topic.html", at_first=False, topic=found, may_read=may_read)


@pages.get("/groups", requires=authorization.login)
async def groups(request: PageRequest) -> Reply:
    return request.show_live("groups.html", at_first=False, page=await cursor_page(request, "GET /api/groups"))


@pages.get("/group", requires=authorization.login)
async def group(request: PageRequest) -> Reply:
    return request.show_live("group.html", at_first=False, group=await request.fetch("GET /api/groups/{group}"))


@pages.get("/connections", requires=authorization.login)
async def connections(request: PageRequest) -> Reply:
    return request.show_live(
        "connections.html", at_first=False, page=await _numbered_page(request, "GET /api/connections")
    )


@pages.get("/disk", requires=authorization.login)
async def disk(request: PageRequest) -> Reply:
    return request.show_live("disk.html", at_first=False, disk=await request.fetch("GET /api/disk", limit=ROWS))


async def cursor_page(request: PageRequest, api: str, limit: int = ROWS) -> Any:
    return await request.fetch(api, limit=limit, **_chosen(request, "cursor", "name", "key", "partition", "offset"))


async def _numbered_page(request: PageRequest, api: str) -> Any:
    return await request.fetch(api, page_size=ROWS, **_chosen(request, "page", "name", "sort", "sort_reverse"))


def _chosen(request: PageRequest, *names: str) -> dict[str, str]:
    return {name: request.query[name] for name in names if name in request.query}


def _charts(
    request: PageRequest, subject: Hashable, api: str, answer: Any, is_same_scope: Callable[[], bool] = lambda: True
) -> dict[str, charts.Chart]:
    """The rate and backlog charts. `answer` is the reply that the route `api` has just given."""

    async def read() -> Counts:
        if not (request.call.user.is_current and is_same_scope()):
            raise not_found("the user no longer sees these stats")
        return _stats(await request.fetch(api))

    samples = request.histories.record(request.call.broker, subject, _stats(answer), read)
    return {"rates": charts.rates(samples), "backlog": charts.backlog(samples)}


def _stats(answer: Any) -> Counts:
    stats, counts = answer["message_stats"], answer.get("queue_totals", answer)
    ready, unsettled = counts["messages_ready"], counts["messages_unacknowledged"]
    return Counts(stats["publish"], stats["deliver_get"], stats["ack"], ready, unsettled)
