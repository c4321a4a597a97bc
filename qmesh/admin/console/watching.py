"""The pages of names and counts."""

from collections.abc import Callable, Hashable
from typing import Any

from qmesh.admin import authorization
from qmesh.admin.console import charts
from qmesh.admin.console.history import Figures
from qmesh.admin.console.rendering import url
from qmesh.admin.console.visit import Pages, Visit
from qmesh.admin.errors import not_found
from qmesh.admin.replies import Reply
from qmesh.admin.wording import counted

routes = Pages()

ROWS = 50
_LONGEST_ROWS = 6
_QUEUE = "/api/queues/{vhost}/{queue}"
_PURGE = f"DELETE {_QUEUE}/contents"


@routes.page("GET", "/")
async def overview(visit: Visit) -> Reply:
    def audience() -> Hashable:
        return "everything" if authorization.sees_all(visit.call.user) else visit.call.user

    subject, whole = audience(), await visit.ask("GET /api/overview", longest=_LONGEST_ROWS)
    drawn = _charts(visit, subject, "GET /api/overview", whole, lambda: audience() == subject)
    return visit.show_live("overview.html", at_first=True, whole=whole, longest=whole["longest_queues"], **drawn)


@routes.page("GET", "/queues")
async def queues(visit: Visit) -> Reply:
    return visit.show_live("queues.html", at_first=False, page=await _numbered_page(visit, "GET /api/queues"))


@routes.page("GET", "/queue")
async def queue(visit: Visit) -> Reply:
    found = await visit.ask(f"GET {_QUEUE}")
    return visit.show_live(
        "queue.html",
        at_first=True,
        queue=found,
        bindings=await _numbered_page(visit, f"GET {_QUEUE}/bindings"),
        may_read=visit.may(f"GET {_QUEUE}/messages"),
        may_purge=visit.may(_PURGE),
        **_charts(visit, (found["vhost"], found["name"]), f"GET {_QUEUE}", found),
    )


@routes.page("GET", "/queue/purge")
async def ask_to_purge(visit: Visit) -> Reply:
    visit.check(_PURGE)
    return visit.show("purge.html", queue=await visit.ask(f"GET {_QUEUE}"))


@routes.page("POST", "/queue/purge")
async def purge(visit: Visit) -> Reply:
    count = int((await visit.run(_PURGE)).headers["X-Message-Count"])
    back = url("/queue", vhost=visit.query["vhost"], queue=visit.query["queue"])
    return visit.show("done.html", title=f"Purged {counted(count, 'message')}", back=back, back_to="the queue")


@routes.page("GET", "/topics")
async def topics(visit: Visit) -> Reply:
    return visit.show_live("topics.html", at_first=False, page=await cursor_page(visit, "GET /api/topics"))


@routes.page("GET", "/topic")
async def topic(visit: Visit) -> Reply:
    found, may_read = await visit.ask("GET /api/topics/{topic}"), visit.may("GET /api/topics/{topic}/messages")
    return visit.show_live("topic.html", at_first=False, topic=found, may_read=may_read)


@routes.page("GET", "/groups")
async def groups(visit: Visit) -> Reply:
    return visit.show_live("groups.html", at_first=False, page=await cursor_page(visit, "GET /api/groups"))


@routes.page("GET", "/group")
async def group(visit: Visit) -> Reply:
    return visit.show_live("group.html", at_first=False, group=await visit.ask("GET /api/groups/{group}"))


@routes.page("GET", "/connections")
async def connections(visit: Visit) -> Reply:
    return visit.show_live("connections.html", at_first=False, page=await _numbered_page(visit, "GET /api/connections"))


@routes.page("GET", "/disk")
async def disk(visit: Visit) -> Reply:
    return visit.show_live("disk.html", at_first=False, disk=await visit.ask("GET /api/disk", limit=ROWS))


async def cursor_page(visit: Visit, api: str, limit: int = ROWS) -> Any:
    return await visit.ask(api, limit=limit, **_chosen(visit, "cursor", "name", "key", "partition", "offset"))


async def _numbered_page(visit: Visit, api: str) -> Any:
    return await visit.ask(api, page_size=ROWS, **_chosen(visit, "page", "name", "sort", "sort_reverse"))


def _chosen(visit: Visit, *names: str) -> dict[str, str]:
    return {name: visit.query[name] for name in names if name in visit.query}


def _charts(
    visit: Visit, subject: Hashable, api: str, answer: Any, is_same_sight: Callable[[], bool] = lambda: True
) -> dict[str, charts.Chart]:
    """`answer` is what `api` has just given."""

    async def read() -> Figures:
        if not (visit.call.user.is_current and is_same_sight()):
            raise not_found("the visitor no longer sees these figures")
        return _figures(await visit.ask(api))

    samples = visit.console.histories.look(visit.call.broker, subject, _figures(answer), read)
    return {"rates": charts.rates(samples), "backlog": charts.backlog(samples)}


def _figures(answer: Any) -> Figures:
    stats, counts = answer["message_stats"], answer.get("queue_totals", answer)
    ready, unsettled = counts["messages_ready"], counts["messages_unacknowledged"]
    return Figures(stats["publish"], stats["deliver_get"], stats["ack"], ready, unsettled)
