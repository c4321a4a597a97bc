"""The pages of queues, and the forms that declare, purge and delete one."""

from qmesh.admin import authorization
from qmesh.admin.console import forms
from qmesh.admin.console.actions import Report
from qmesh.admin.console.page_request import PageRequest
from qmesh.admin.console.rendering import url
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.admin.wording import counted
from qmesh.broker.runtime.history import HOUR_MS

pages = Routes()

QUEUE = "/api/queues/{vhost}/{queue}"


def queue_url(request: PageRequest) -> str:
    return url("/queue", vhost=request.query["vhost"], queue=request.query["queue"])


@pages.get("/queues", requires=authorization.login)
async def queues(request: PageRequest) -> Reply:
    return request.show_live("queues.html", at_first=False, page=await request.numbered_page("GET /api/queues"))


@pages.get("/queue", requires=authorization.login)
async def queue(request: PageRequest) -> Reply:
    span = request.span(HOUR_MS)
    found = await request.fetch(f"GET {QUEUE}", **span.query)
    return request.show_live(
        "queue.html",
        at_first=True,
        queue=found,
        bindings=await request.numbered_page(f"GET {QUEUE}/bindings"),
        span=span,
    )


@pages.get("/queues/declare", requires=authorization.login)
def declare_form(request: PageRequest) -> Reply:
    return request.show("forms/declare_queue.html")


@pages.post("/queues/declare", requires=authorization.login)
async def declare(request: PageRequest) -> Report:
    form = request.form
    request = request.naming(vhost=form.get("vhost", ""), queue=forms.required(form, "name"))
    settings = {"type": form.get("type"), "durable": "durable" in form, "arguments": forms.table(form, "arguments")}
    if (await request.run(f"PUT {QUEUE}", settings)).status != 201:
        return Report("That queue exists already", queue_url(request), "the queue", "It has those very settings.")
    return Report(f"Declared the queue {request.query['queue']}", queue_url(request), "the queue")


@pages.get("/queue/purge", requires=authorization.login)
async def purge_form(request: PageRequest) -> Reply:
    request.check(f"DELETE {QUEUE}/contents")
    return request.show("forms/purge_queue.html", queue=await request.fetch(f"GET {QUEUE}"))


@pages.post("/queue/purge", requires=authorization.login)
async def purge(request: PageRequest) -> Report:
    dropped = _dropped(await request.run(f"DELETE {QUEUE}/contents"))
    return Report(f"Purged {dropped}", queue_url(request), "the queue")


@pages.get("/queue/delete", requires=authorization.login)
async def delete_form(request: PageRequest) -> Reply:
    request.check(f"DELETE {QUEUE}")
    return request.show("forms/delete_queue.html", queue=await request.fetch(f"GET {QUEUE}"))


@pages.post("/queue/delete", requires=authorization.login)
async def delete(request: PageRequest) -> Report:
    dropped = _dropped(await request.run(f"DELETE {QUEUE}"))
    return Report(f"Deleted the queue {request.query['queue']}", "/queues", "the queues", f"It had {dropped} ready.")


def _dropped(reply: Reply) -> str:
    return counted(int(str(reply.headers["X-Message-Count"])), "message")
