"""The pages that show messages: the browser, trace, delayed messages and dead letters."""

from typing import Any, cast

from qmesh.admin import authorization
from qmesh.admin.console.actions import Report
from qmesh.admin.console.page_request import PageRequest
from qmesh.admin.console.rendering import url
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.admin.wording import counted
from qmesh.broker import group_resource, topic_resource
from qmesh.topic_names import TOPIC_HOST

pages = Routes()

MESSAGES = 20
SHOWN_BYTES_MAX = 64 << 10
"""Of a body, on the page of one message."""
REPLAY_ROUNDS_MAX = 20
"""How many of the API's replays one press of the button runs."""

_MESSAGE = "/api/messages/{position}"
_SOURCES = {
    "queue": "/api/queues/{vhost}/{queue}",
    "topic": "/api/topics/{topic}",
    "handler": "/api/handlers/{bus}/{handler}",
}


@pages.get("/queue/messages", requires=authorization.login)
@pages.get("/topic/messages", requires=authorization.login)
async def browse(request: PageRequest) -> Reply:
    source = _SOURCES[_kind(request)]
    if is_newest := request.call.flag("newest"):
        page = {"items": (await request.fetch(f"GET {source}/tail", last=MESSAGES))["items"][::-1], "cursor": None}
    else:
        page = await request.cursor_page(f"GET {source}/messages", MESSAGES)
    return request.show("messages.html", page=page, source=_source(request), is_newest=is_newest)


@pages.get("/message", requires=authorization.login)
async def message(request: PageRequest) -> Reply:
    return request.show("message.html", item=await request.fetch(f"GET {_MESSAGE}", body_bytes=SHOWN_BYTES_MAX))


@pages.get("/message/body", requires=authorization.login)
async def download(request: PageRequest) -> Reply:
    return cast(Reply, await request.run(f"GET {_MESSAGE}/body"))


@pages.get("/trace", requires=authorization.login)
async def trace(request: PageRequest) -> Reply:
    page = await request.cursor_page("GET /api/trace", MESSAGES) if request.query.get("key") else None
    return request.show("trace.html", page=page)


@pages.get("/delayed", requires=authorization.login)
async def delayed(request: PageRequest) -> Reply:
    page = await request.cursor_page("GET /api/delayed", MESSAGES)
    cancellable = [each["position"] for each in page["items"] if _may_cancel(request, **each["destination"])]
    return request.show("delayed.html", page=page, cancellable=cancellable)


def _may_cancel(request: PageRequest, kind: str, vhost: str, name: str) -> bool:
    return request.has_right("write", vhost, topic_resource(name) if kind == "topic" else name)


@pages.post("/delayed/cancel", requires=authorization.login)
async def cancel(request: PageRequest) -> Report:
    await request.run("DELETE /api/delayed/{position}")
    return Report(f"Cancelled message #{request.query['position']}", "/delayed", "delayed messages")


@pages.get("/dead-letters", requires=authorization.login)
async def dead_letter_places(request: PageRequest) -> Reply:
    return request.show("dead_letter_places.html", page=await request.cursor_page("GET /api/dead-letters"))


@pages.get("/queue/dead-letters", requires=authorization.login)
@pages.get("/topic/dead-letters", requires=authorization.login)
@pages.get("/handler/dead-letters", requires=authorization.login)
async def dead_letters(request: PageRequest) -> Reply:
    page = await request.cursor_page(f"GET {_SOURCES[_kind(request)]}/dead-letters", MESSAGES)
    source = _source(request)
    replayable = [each["position"] for each in page["items"] if _may_replay(request, source, each["death"])]
    return request.show("dead_letters.html", page=page, source=source, replayable=replayable)


def _may_replay(request: PageRequest, source: dict[str, Any], death: dict[str, Any]) -> bool:
    if death["kind"] == "handler":
        return request.may(f"POST {_SOURCES['handler']}/dead-letters/replay")
    if death["kind"] == "group":
        return request.has_right("write", TOPIC_HOST, group_resource(death["name"]))
    return request.has_right("write", source["vhost"], death["name"])


@pages.post("/queue/dead-letters/replay", requires=authorization.login)
@pages.post("/topic/dead-letters/replay", requires=authorization.login)
@pages.post("/handler/dead-letters/replay", requires=authorization.login)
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
    text = "A replayed letter goes back to the queue, group or handler where it died."
    if skipped := sum(each["skipped"] for each in rounds):
        text = f"{counted(skipped, 'message')} could not be replayed, and stayed:"
    return Report(
        f"Replayed {counted(sum(each['replayed'] for each in rounds), 'dead letter')}",
        url(f"/{_kind(request)}/dead-letters", **_source(request)["query"]),
        "the dead letters",
        text,
        details=list(dict.fromkeys(reason for each in rounds for reason in each["reasons"])),
        continue_at=rounds[-1]["cursor"] and request.here(cursor=rounds[-1]["cursor"]),
    )


def _kind(request: PageRequest) -> str:
    return request.path.split("/")[1]


def _source(request: PageRequest) -> dict[str, Any]:
    """The queue, topic or handler, in the API's shape for a place, and with the query that names it."""
    kind = _kind(request)
    vhost, name = request.query["vhost"] if kind == "queue" else None, request.query[kind]
    bus = request.query["bus"] if kind == "handler" else None
    return {"kind": kind, "vhost": vhost, "name": name, "query": {"vhost": vhost, "bus": bus, kind: name}}
