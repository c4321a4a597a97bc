"""The pages of topics and consumer groups, and the forms that declare, delete, publish and reset offsets."""

from datetime import datetime
from typing import Any

from qmesh.admin import authorization
from qmesh.admin.console import forms
from qmesh.admin.console.actions import Report
from qmesh.admin.console.page_request import PageRequest
from qmesh.admin.console.rendering import url
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.admin.wording import counted

pages = Routes()

TOPIC = "/api/topics/{topic}"
_GROUP = "/api/groups/{group}"
_MOVES_SHOWN_MAX = 16


@pages.get("/topics", requires=authorization.login)
async def topics(request: PageRequest) -> Reply:
    return request.show_live("topics.html", at_first=False, page=await request.cursor_page("GET /api/topics"))


@pages.get("/topic", requires=authorization.login)
async def topic(request: PageRequest) -> Reply:
    return request.show_live("topic.html", at_first=False, topic=await request.fetch(f"GET {TOPIC}"))


@pages.get("/topics/declare", requires=authorization.login)
def declare_form(request: PageRequest) -> Reply:
    return request.show("forms/declare_topic.html")


@pages.post("/topics/declare", requires=authorization.login)
async def declare(request: PageRequest) -> Report:
    name = forms.required(request.form, "name")
    if await (request := request.naming(topic=name)).exists(f"GET {TOPIC}"):  # A PUT would change it.
        raise bad_request(f"the topic {name!r} exists already: choose another name")
    await request.run(f"PUT {TOPIC}", {"partitions": forms.whole_number(request.form, "partitions", 4)})
    return Report(f"Declared the topic {name}", url("/topic", topic=name), "the topic")


@pages.get("/topic/delete", requires=authorization.login)
async def delete_form(request: PageRequest) -> Reply:
    request.check(f"DELETE {TOPIC}")
    return request.show("forms/delete_topic.html", topic=await request.fetch(f"GET {TOPIC}"))


@pages.post("/topic/delete", requires=authorization.login)
async def delete(request: PageRequest) -> Report:
    await request.run(f"DELETE {TOPIC}")
    return Report(f"Deleted the topic {request.query['topic']}", "/topics", "the topics")


@pages.get("/topic/publish", requires=authorization.login)
async def publish_form(request: PageRequest) -> Reply:
    request.check(f"POST {TOPIC}/send")
    return request.show("forms/publish_to_topic.html", topic=await request.fetch(f"GET {TOPIC}"))


@pages.post("/topic/publish", requires=authorization.login)
async def publish(request: PageRequest) -> Report:
    form = request.form
    message = {
        "body": forms.multiline(form, "body"),
        "tag": form.get("tag", "").strip(),
        "keys": form.get("keys", "").split(),
        "properties": forms.pairs(form, "properties"),
        "delay_ms": forms.whole_number(form, "delay", 0) * 1000,
    }
    message_id = (await request.fetch(f"POST {TOPIC}/send", message))["message_id"]
    back = url("/topic", topic=request.query["topic"])
    return Report("Published the message", back, "the topic", f"Its id is {message_id}.", trace_key=message_id)


@pages.get("/groups", requires=authorization.login)
async def groups(request: PageRequest) -> Reply:
    return request.show_live("groups.html", at_first=False, page=await request.cursor_page("GET /api/groups"))


@pages.get("/group", requires=authorization.login)
async def group(request: PageRequest) -> Reply:
    found = await request.fetch(f"GET {_GROUP}")
    return request.show_live("group.html", at_first=False, group=found, may_reset=bool(_resettable(request, found)))


@pages.get("/group/reset", requires=authorization.login)
async def reset_form(request: PageRequest) -> Reply:
    request.check(f"POST {_GROUP}/reset")
    found = await request.fetch(f"GET {_GROUP}")
    return request.show("forms/reset_group.html", group=found, topics=_resettable(request, found))


@pages.post("/group/reset", requires=authorization.login)
async def reset(request: PageRequest) -> Report:
    form = request.form
    wanted = {"topic": form.get("topic", ""), "to": _time_ms(form) if form.get("to") == "time" else form.get("to")}
    moves = (await request.fetch(f"POST {_GROUP}/reset", wanted))["offsets"]
    name, lines = request.query["group"], [_describe_move(**each) for each in moves[:_MOVES_SHOWN_MAX]]
    if len(moves) > len(lines):
        lines.append(f"and {counted(len(moves) - len(lines), 'other partition')}")
    text = f"Its members go on from these offsets in {wanted['topic']} at their next pull:"
    return Report(f"Reset the offsets of {name}", url("/group", group=name), "the group", text, lines)


def _describe_move(partition: int, before: int | None, after: int) -> str:
    return f"partition {partition}: {'no offset' if before is None else f'{before:,}'} before, and now {after:,}"


def _resettable(request: PageRequest, group: dict[str, Any]) -> list[str]:
    """The group's topics in which this user may move its offsets."""
    names = [each["topic"] for each in group["topics"]] if request.may(f"POST {_GROUP}/reset") else []
    return [name for name in names if request.may(f"GET {TOPIC}/messages", topic=name)]


def _time_ms(form: forms.Form) -> int:
    """A time in the broker's zone, as the console shows times."""
    try:
        return round(datetime.fromisoformat(form.get("time", "")).timestamp() * 1000)
    except (ValueError, OverflowError, OSError):
        raise bad_request("the form gives no date and time: fill in both") from None
