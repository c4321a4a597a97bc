"""The pages that show messages: the browser, trace, delayed messages and dead letters."""

from typing import Any

from qmesh.admin import authorization
from qmesh.admin.console.actions import Report
from qmesh.admin.console.dashboards import cursor_page
from qmesh.admin.console.page_request import PageRequest
from qmesh.admin.console.rendering import url
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.admin.wording import counted

pages = Routes()

MESSAGES = 20
REPLAY_ROUNDS_MAX = 20
"""How many of the API's replays one press of the button runs."""

_SOURCES = {"queue": "/api/queues/{vhost}/{queue}", "topic": "/api/topics/{topic}"}


@pages.get("/queue/messages", requires=authorization.login)
@pages.get("/topic/messages", requires=authorization.login)
async def browse(request: PageRequest) -> Reply:
    page = await cursor_page(request, f"GET {_SOURCES[_kind(request)]}/messages", MESSAGES)
    return request.show("messages.html", page=page, source=_source(request))


@pages.get("/trace", requires=authorization.login)
async def trace(request: PageRequest) -> Reply:
    page = await cursor_page(request, "GET /api/trace", MESSAGES) if request.query.get("key") else None
    return request.show("trace.html", page=page)


@pages.get("/delayed", requires=authorization.login)
async def delayed(request: PageRequest) -> Reply:
    return request.show("delayed.html", page=await cursor_page(request, "GET /api/delayed", MESSAGES))


@pages.post("/delayed/cancel", requires=authorization.login)
async def cancel(request: PageRequest) -> Report:
    await request.run("DELETE /api/delayed/{position}")
    return Report(f"Cancelled message #{request.query['position']}", "/delayed", "delayed messages")


@pages.get("/dead-letters", requires=authorization.login)
async def dead_letter_places(request: PageRequest) -> Reply:
    return request.show("places.html", page=await cursor_page(request, "GET /api/dead-letters"))


@pages.get("/queue/dead-letters", requires=authorization.login)
@pages.get("/topic/dead-letters", requires=authorization.login)
async def dead_letters(request: PageRequest) -> Reply:
    page = await cursor_page(request, f"GET {_SOURCES[_kind(request)]}/dead-letters", MESSAGES)
    return request.show("letters.html", page=page, source=_source(request))


@pages.post("/queue/dead-letters/replay", requires=authorization.login)
@pages.post("/topic/dead-letters/replay", requires=authorization.login)
async def replay(request: PageRequest) -> Report:
    api, rounds = f"POST {_SOURCES[_kind(request)]}/dead-letters/replay", []
    if request.query.get("position"):
        rounds.append(await request.fetch(api, {"position": request.call.number("position", 0)}))
    elif request.call.flag("all"):
        cursor = request.query.get("cursor")
        for _ in range(REPLAY_ROUNDS_MAX):
            rounds.append(await request.fetch(api, {"all": True, "cursor": cursor}))
            # A refusal of the next round would hide what these have done.
            if not (cursor := rounds[-1]["cursor"]) or request.call.broker.alarm.blocked_reason:
                break
    else:
        raise bad_request("the form doesn't say what to replay: use a button on the page of dead letters")
    text = "A replayed letter goes back to the queue or group where it died."
    if skipped := sum(each["skipped"] for each in rounds):
        text = f"{counted(skipped, 'message')} could not be replayed, and stayed:"
    return Report(
        f"Replayed {counted(sum(each['replayed'] for each in rounds), 'dead letter')}",
        url(f"/{_kind(request)}/dead-letters", **_source(request)["query"]),
        "the dead letters",
        text,
        problems=list(dict.fromkeys(reason for each in rounds for reason in each["reasons"])),
        continue_at=rounds[-1]["cursor"] and request.here(cursor=rounds[-1]["cursor"]),
    )


def _kind(request: PageRequest) -> str:
    return request.path.split("/")[1]


def _source(request: PageRequest) -> dict[str, Any]:
    """The queue or topic, in the API's shape for a place, and with the query that names it."""
    kind = _kind(request)
    vhost, name = request.query["vhost"] if kind == "queue" else None, request.query[kind]
    return {"kind": kind, "vhost": vhost, "name": name, "query": {"vhost": vhost, kind: name}}
