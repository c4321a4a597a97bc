"""The pages that show messages: the browser, trace, delayed messages and dead letters."""

from typing import Any

from qmesh.admin.console.rendering import url
from qmesh.admin.console.visit import Pages, Visit
from qmesh.admin.console.watching import cursor_page
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply
from qmesh.admin.wording import counted

routes = Pages()

MESSAGES = 20
REPLAY_ROUNDS_MAX = 20
"""How many of the API's replays one press of the button runs."""

_SOURCES = {"queue": "/api/queues/{vhost}/{queue}", "topic": "/api/topics/{topic}"}


@routes.page("GET", "/queue/messages")
@routes.page("GET", "/topic/messages")
async def browse(visit: Visit) -> Reply:
    page = await cursor_page(visit, f"GET {_SOURCES[_kind(visit)]}/messages", MESSAGES)
    return visit.show("messages.html", page=page, source=_source(visit))


@routes.page("GET", "/trace")
async def trace(visit: Visit) -> Reply:
    page = await cursor_page(visit, "GET /api/trace", MESSAGES) if visit.query.get("key") else None
    return visit.show("trace.html", page=page)


@routes.page("GET", "/delayed")
async def delayed(visit: Visit) -> Reply:
    return visit.show("delayed.html", page=await cursor_page(visit, "GET /api/delayed", MESSAGES))


@routes.page("POST", "/delayed/cancel")
async def cancel(visit: Visit) -> Reply:
    await visit.run("DELETE /api/delayed/{position}")
    title = f"Cancelled message #{visit.query['position']}"
    return visit.show("done.html", title=title, back="/delayed", back_to="delayed messages")


@routes.page("GET", "/dead-letters")
async def dead_letter_places(visit: Visit) -> Reply:
    return visit.show("places.html", page=await cursor_page(visit, "GET /api/dead-letters"))


@routes.page("GET", "/queue/dead-letters")
@routes.page("GET", "/topic/dead-letters")
async def dead_letters(visit: Visit) -> Reply:
    page = await cursor_page(visit, f"GET {_SOURCES[_kind(visit)]}/dead-letters", MESSAGES)
    return visit.show("letters.html", page=page, source=_source(visit))


@routes.page("POST", "/queue/dead-letters/replay")
@routes.page("POST", "/topic/dead-letters/replay")
async def replay(visit: Visit) -> Reply:
    api, rounds = f"POST {_SOURCES[_kind(visit)]}/dead-letters/replay", []
    if visit.query.get("position"):
        rounds.append(await visit.ask(api, {"position": visit.call.number("position", 0)}))
    elif visit.call.flag("all"):
        cursor = visit.query.get("cursor")
        for _ in range(REPLAY_ROUNDS_MAX):
            rounds.append(await visit.ask(api, {"all": True, "cursor": cursor}))
            # A refusal of the next round would hide what these have done.
            if not (cursor := rounds[-1]["cursor"]) or visit.call.broker.alarm.blocked_reason:
                break
    else:
        raise bad_request("the form doesn't say what to replay: use a button on the page of dead letters")
    return visit.show(
        "replayed.html",
        title=f"Replayed {counted(sum(each['replayed'] for each in rounds), 'dead letter')}",
        skipped=sum(each["skipped"] for each in rounds),
        reasons=list(dict.fromkeys(reason for each in rounds for reason in each["reasons"])),
        cursor=rounds[-1]["cursor"],
        back=url(f"/{_kind(visit)}/dead-letters", **_source(visit)["query"]),
        back_to="the dead letters",
    )


def _kind(visit: Visit) -> str:
    return visit.path.split("/")[1]


def _source(visit: Visit) -> dict[str, Any]:
    """The queue or topic, in the API's shape for a place, and with the query that names it."""
    kind = _kind(visit)
    vhost, name = visit.query["vhost"] if kind == "queue" else None, visit.query[kind]
    return {"kind": kind, "vhost": vhost, "name": name, "query": {"vhost": vhost, kind: name}}
