"""Bindings. A user sees those of which it sees both ends."""

from collections.abc import Iterable
from typing import Literal
from urllib.parse import quote

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import BindingDeclaration
from qmesh.admin.errors import not_found
from qmesh.admin.paging import listing
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker import Binding, Exchange, ExchangeDefinition, IQueue, NotFoundError, Right
from qmesh.broker.routing.exchange_types import DirectMatcher

routes = Routes()

_TO_QUEUE = "/api/bindings/{vhost}/e/{exchange}/q/{queue}"
_TO_EXCHANGE = "/api/bindings/{vhost}/e/{exchange}/e/{destination}"
_SEES_TO_QUEUE = authorization.every(authorization.scope_of("exchange"), authorization.scope_of("queue"))
_SEES_TO_EXCHANGE = authorization.every(authorization.scope_of("exchange"), authorization.scope_of("destination"))
_BINDS_QUEUE = authorization.every(authorization.may(Right.WRITE, "queue"), authorization.may(Right.READ, "exchange"))
_BINDS_EXCHANGE = authorization.every(
    authorization.may(Right.WRITE, "destination"), authorization.may(Right.READ, "exchange")
)


@routes.get("/api/bindings", requires=authorization.login)
@routes.get("/api/bindings/{vhost}", requires=authorization.scope_of_vhost)
async def list_bindings(call: Call, vhost: str | None = None) -> Reply:
    hosts = views.visible_hosts(call, vhost)
    bindings = await views.bindings_from(call, await views.visible_exchanges(call, hosts))
    return await _listing(call, [*await views.visible_queues(call, hosts), *bindings])


@routes.get("/api/queues/{vhost}/{queue}/bindings", requires=authorization.scope_of("queue"))
async def list_to_queue(call: Call, vhost: str, queue: str) -> Reply:
    found = views.any_queue(call, vhost, queue)
    return await _listing(call, [found, *call.broker.virtual_host(vhost).topology.bindings_to(found)])


@routes.get("/api/exchanges/{vhost}/{exchange}/bindings/source", requires=authorization.scope_of("exchange"))
async def list_from_exchange(call: Call, vhost: str, exchange: str) -> Reply:
    host, source = call.broker.virtual_host(vhost), _exchange(call, exchange)
    return await _listing(call, source.bindings if source.name else await views.visible_queues(call, [host]))


@routes.get("/api/exchanges/{vhost}/{exchange}/bindings/destination", requires=authorization.scope_of("exchange"))
async def list_to_exchange(call: Call, vhost: str, exchange: str) -> Reply:
    return await _listing(call, call.broker.virtual_host(vhost).topology.bindings_to(_exchange(call, exchange)))


@routes.get(_TO_QUEUE, requires=_SEES_TO_QUEUE)
@routes.get(_TO_EXCHANGE, requires=_SEES_TO_EXCHANGE)
async def list_between(call: Call, **_: str) -> Reply:
    """As in RabbitMQ, there are none if an end doesn't exist."""
    call.broker.virtual_host(call.path["vhost"])
    try:
        return await _listing(call, await _between(call))
    except NotFoundError:
        return await _listing(call, [])


@routes.post(_TO_QUEUE, requires=authorization.session)
@routes.post(_TO_EXCHANGE, requires=authorization.session)
def bind(call: Call, vhost: str, exchange: str, **_: str) -> Reply:
    kind, name = _destination(call)
    binding = call.json(BindingDeclaration).apply(call.session, views.exchange_name(exchange), kind, name)
    key = views.properties_key(binding)
    return Reply(status=201, headers={"Location": f"{quote(name, safe='')}/{quote(key, safe='')}"})


@routes.get(_TO_QUEUE + "/{key}", requires=_SEES_TO_QUEUE)
@routes.get(_TO_EXCHANGE + "/{key}", requires=_SEES_TO_EXCHANGE)
async def show_binding(call: Call, key: str, **_: str) -> object:
    return _describe(await _find(call, key))


@routes.delete(_TO_QUEUE + "/{key}", requires=_BINDS_QUEUE)
@routes.delete(_TO_EXCHANGE + "/{key}", requires=_BINDS_EXCHANGE)
async def unbind(call: Call, vhost: str, key: str, **_: str) -> None:
    binding, (kind, name) = await _find(call, key), _destination(call)
    call.session.unbind(binding.source.name, name, binding.key, binding.table, to_exchange=kind == "exchange")


def _exchange(call: Call, segment: str) -> Exchange:
    return call.broker.virtual_host(call.path["vhost"]).topology.exchange(views.exchange_name(segment))


def _destination(call: Call) -> tuple[Literal["queue", "exchange"], str]:
    if "queue" in call.path:
        return "queue", call.path["queue"]
    return "exchange", views.exchange_name(call.path["destination"])


async def _between(call: Call) -> list[Binding]:
    vhost, source, (kind, name) = call.path["vhost"], _exchange(call, call.path["exchange"]), _destination(call)
    destination = views.any_queue(call, vhost, name) if kind == "queue" else _exchange(call, name)
    if not source.name and destination.destination_type == "queue":
        return [_default_binding(destination)]
    arriving = call.broker.virtual_host(vhost).topology.bindings_to(destination)
    return await call.node.kept(arriving, lambda binding: binding.source is source)


async def _find(call: Call, key: str) -> Binding:
    for binding in await call.node.kept(await _between(call), lambda each: views.properties_key(each) == key):
        return binding
    raise not_found(f"no binding between those two has the properties_key {key!r}: list them to see which there are")


async def _listing(call: Call, bindings: Iterable[Binding | IQueue]) -> Reply:
    """List bindings, in which a queue stands for its binding to the default exchange. `name` filters destinations."""

    def is_visible(each: Binding | IQueue) -> bool:
        if not isinstance(each, Binding):
            return True
        return all(
            authorization.sees(call.user, each.source.virtual_host_name, end.name)
            for end in (each.source, each.destination)
        )

    def destination_name(each: Binding | IQueue) -> str:
        return each.destination.name if isinstance(each, Binding) else each.name

    visible = None if authorization.sees_all(call.user) else is_visible
    return await listing(call, bindings, _describe, name=destination_name, visible=visible)


def _describe(binding: Binding | IQueue) -> views.Row:
    binding = binding if isinstance(binding, Binding) else _default_binding(binding)
    return views.binding_definition(binding) | {"properties_key": views.properties_key(binding)}


def _default_binding(queue: IQueue) -> Binding:
    default = Exchange(queue.virtual_host.name, ExchangeDefinition(name=""), DirectMatcher())
    return Binding(default, queue, queue.name, {})
