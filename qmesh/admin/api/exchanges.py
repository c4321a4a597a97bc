"""Exchanges: list, declare and delete."""

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import ExchangeDeclaration
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.broker import Right
from qmesh.broker.access.rules import Access

routes = Routes()


@routes.get("/api/exchanges", requires=authorization.login)
@routes.get("/api/exchanges/{vhost}", requires=authorization.scope_of_vhost)
async def list_exchanges(call: Call, vhost: str | None = None) -> Reply:
    exchanges = await views.visible_exchanges(call, views.visible_hosts(call, vhost))
    return await listing(call, exchanges, views.exchange_definition)


@routes.get("/api/exchanges/{vhost}/{exchange}", requires=authorization.scope_of("exchange"))
def show_exchange(call: Call, vhost: str, exchange: str) -> object:
    found = call.broker.virtual_host(vhost).topology.exchange(views.exchange_name(exchange))
    return columns_of(call, views.exchange_definition(found))


@routes.put("/api/exchanges/{vhost}/{exchange}", requires=authorization.may(Right.CONFIGURE, "exchange"))
def declare_exchange(call: Call, vhost: str, exchange: str) -> Reply:
    host, declaration = call.broker.virtual_host(vhost), call.json(ExchangeDeclaration)
    Access(call.user, vhost).check_declare_exchange(exchange, dict(declaration.arguments or {}))
    existed = exchange in host.topology.exchanges
    declaration.apply(host, views.exchange_name(exchange))
    return put_reply(existed)


@routes.delete("/api/exchanges/{vhost}/{exchange}", requires=authorization.may(Right.CONFIGURE, "exchange"))
def delete_exchange(call: Call, vhost: str, exchange: str) -> None:
    topology = call.broker.virtual_host(vhost).topology
    topology.delete_exchange(topology.exchange(views.exchange_name(exchange)).name, call.flag("if-unused"))
