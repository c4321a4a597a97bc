"""The pages of exchanges, and the forms that declare and delete one, bind, unbind and publish."""

import uuid

from qmesh.admin import authorization
from qmesh.admin.console import forms
from qmesh.admin.console.actions import Report
from qmesh.admin.console.page_request import ROWS, PageRequest
from qmesh.admin.console.queues import QUEUE, queue_url
from qmesh.admin.console.rendering import url
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker import DEFAULT_EXCHANGE, Right
from qmesh.broker.routing.exchange_types import exchange_type_names

pages = Routes()

_EXCHANGE = "/api/exchanges/{vhost}/{exchange}"
_BINDINGS = {
    "queue": "/api/bindings/{vhost}/e/{exchange}/q/{queue}",
    "exchange": "/api/bindings/{vhost}/e/{exchange}/e/{destination}",
}


@pages.get("/exchanges", requires=authorization.login)
async def exchanges(request: PageRequest) -> Reply:
    return request.show_live("exchanges.html", at_first=False, page=await request.numbered_page("GET /api/exchanges"))


@pages.get("/exchange", requires=authorization.login)
async def exchange(request: PageRequest) -> Reply:
    return request.show_live(
        "exchange.html",
        at_first=False,
        exchange=await request.fetch(f"GET {_EXCHANGE}"),
        outgoing=await request.numbered_page(f"GET {_EXCHANGE}/bindings/source"),
        incoming=await request.fetch(f"GET {_EXCHANGE}/bindings/destination", page_size=ROWS),
    )


@pages.get("/exchanges/declare", requires=authorization.login)
def declare_form(request: PageRequest) -> Reply:
    return request.show("forms/declare_exchange.html", types=exchange_type_names(request.call.broker.plugins))


@pages.post("/exchanges/declare", requires=authorization.login)
async def declare(request: PageRequest) -> Report:
    form = request.form
    request = request.naming(vhost=form.get("vhost", ""), exchange=forms.required(form, "name"))
    settings = {"type": form.get("type", "direct"), "arguments": forms.table(form, "arguments")}
    flags = {name: name in form for name in ("durable", "auto_delete", "internal")}
    if (await request.run(f"PUT {_EXCHANGE}", settings | flags)).status != 201:
        return Report("That exchange exists already", _url(request), "the exchange", "It has those very settings.")
    return Report(f"Declared the exchange {request.query['exchange']}", _url(request), "the exchange")


@pages.get("/exchange/delete", requires=authorization.login)
async def delete_form(request: PageRequest) -> Reply:
    request.check_right(Right.CONFIGURE, request.name("exchange"))
    found = await request.fetch(f"GET {_EXCHANGE}")
    bindings = await request.fetch(f"GET {_EXCHANGE}/bindings/source", page_size=1)
    return request.show("forms/delete_exchange.html", exchange=found, binding_count=bindings["total_count"])


@pages.post("/exchange/delete", requires=authorization.login)
async def delete(request: PageRequest) -> Report:
    await request.run(f"DELETE {_EXCHANGE}")
    return Report(f"Deleted the exchange {request.query['exchange']}", "/exchanges", "the exchanges")


@pages.get("/exchange/bind", requires=authorization.login)
async def bind_exchange_form(request: PageRequest) -> Reply:
    request.check_right(Right.READ, request.name("exchange"))
    return request.show("forms/bind_exchange.html", exchange=await request.fetch(f"GET {_EXCHANGE}"))


@pages.post("/exchange/bind", requires=authorization.login)
async def bind_exchange(request: PageRequest) -> Report:
    name, kind = forms.required(request.form, "destination"), request.form.get("kind")
    title = await _bind(request.naming(queue=name, destination=name), "exchange" if kind == "exchange" else "queue")
    return Report(title, _url(request), "the exchange")


@pages.get("/queue/bind", requires=authorization.login)
async def bind_queue_form(request: PageRequest) -> Reply:
    request.check_right(Right.WRITE, request.name("queue"))
    return request.show("forms/bind_queue.html", queue=await request.fetch(f"GET {QUEUE}"))


@pages.post("/queue/bind", requires=authorization.login)
async def bind_queue(request: PageRequest) -> Report:
    title = await _bind(request.naming(exchange=forms.required(request.form, "exchange")), "queue")
    return Report(title, queue_url(request), "the queue")


async def _bind(request: PageRequest, kind: str) -> str:
    binding = {"routing_key": request.form.get("routing_key", ""), "arguments": forms.table(request.form, "arguments")}
    await request.run(f"POST {_BINDINGS[kind]}", binding)
    return f"Bound {request.query['queue']} to {request.query['exchange']}"


@pages.get("/binding/delete", requires=authorization.login)
async def unbind_form(request: PageRequest) -> Reply:
    request.check(f"DELETE {_binding(request)}")
    return request.show("forms/unbind.html", binding=await request.fetch(f"GET {_binding(request)}"))


@pages.post("/binding/delete", requires=authorization.login)
async def unbind(request: PageRequest) -> Report:
    await request.run(f"DELETE {_binding(request)}")
    query = request.query
    title = f"Unbound {query['queue' if 'queue' in query else 'destination']} from {query['exchange']}"
    if await request.exists(f"GET {_EXCHANGE}"):
        return Report(title, _url(request), "the exchange")
    return Report(title, "/exchanges", "the exchanges", "That was its last binding, so the exchange deleted itself.")


@pages.get("/exchange/publish", requires=authorization.login)
@pages.get("/queue/publish", requires=authorization.login)
def publish_form(request: PageRequest) -> Reply:
    kind = "queue" if request.path == "/queue/publish" else "exchange"
    name = request.name(kind) or DEFAULT_EXCHANGE
    request.check_right(Right.WRITE, DEFAULT_EXCHANGE if kind == "queue" else name)
    return request.show("forms/publish.html", kind=kind, name=name, vhost=request.name("vhost"))


@pages.post("/exchange/publish", requires=authorization.login)
@pages.post("/queue/publish", requires=authorization.login)
async def publish(request: PageRequest) -> Report:
    form, is_to_queue = request.form, request.path == "/queue/publish"
    key = form.get("routing_key", "")
    if is_to_queue:
        request, key = request.naming(exchange=DEFAULT_EXCHANGE), request.name("queue")
    message_id = form.get("message_id", "").strip() or str(uuid.uuid4())
    properties = {"message_id": message_id, "delivery_mode": 2, "headers": forms.table(form, "headers")}
    if content_type := form.get("content_type", "").strip():
        properties["content_type"] = content_type
    message = {"routing_key": key, "payload": forms.multiline(form, "body"), "properties": properties}
    answer = await request.fetch(f"POST {_EXCHANGE}/publish", message)
    back = (queue_url(request), "the queue") if is_to_queue else (_url(request), "the exchange")
    if not answer["routed"]:
        return Report("No queue took the message", *back, "No binding matches it, so it was dropped.")
    return Report("Published the message", *back, f"Its id is {message_id}.", trace_key=message_id)


def _url(request: PageRequest) -> str:
    return url("/exchange", vhost=request.query["vhost"], exchange=request.query["exchange"])


def _binding(request: PageRequest) -> str:
    return _BINDINGS["queue" if "queue" in request.query else "exchange"] + "/{key}"
