"""Exchanges: list, declare and delete."""

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import ExchangeDeclaration
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.admin.statistics import EXCHANGE_COUNTERS, Statistics
from qmesh.broker import DEFAULT_EXCHANGE, Exchange

routes = Routes()


@routes.get("/api/exchanges", requires=authorization.login)
@routes.get("/api/exchanges/{vhost}", requires=authorization.scope_of_vhost)
async def list_exchanges(call: Call, vhost: str | None = None) -> Reply:
    exchanges = await views.visible_exchanges(call, views.visible_hosts(call, vhost))
    return await listing(call, exchanges, lambda exchange: _describe(call, exchange), labels=_labels)


@routes.get("/api/exchanges/{vhost}/{exchange}", requires=authorization.scope_of("exchange"))
def show_exchange(call: Call, vhost: str, exchange: str) -> object:
    found = call.broker.virtual_host(vhost).topology.exchange(views.exchange_name(exchange))
    return columns_of(call, _describe(call, found))


@routes.put("/api/exchanges/{vhost}/{exchange}", requires=authorization.session)
def declare_exchange(call: Call, vhost: str, exchange: str) -> Reply:
    session = call.session
    existed = exchange in session.host.topology.exchanges
    call.json(ExchangeDeclaration).apply(session, views.exchange_name(exchange))
    return put_reply(existed)


@routes.delete("/api/exchanges/{vhost}/{exchange}", requires=authorization.session)
def delete_exchange(call: Call, vhost: str, exchange: str) -> None:
    call.session.delete_exchange(views.exchange_name(exchange), call.flag("if-unused"), must_exist=True)


def _describe(call: Call, exchange: Exchange) -> views.Row:
    host = call.broker.virtual_hosts.get(exchange.virtual_host_name)  # it may have gone during a long list
    row = views.exchange_definition(exchange) | (views.policy_names(host, exchange) if host else {})
    if exchange.message_stats is not None:
        statistics = Statistics(call)
        row["message_stats"] = statistics.counters(statistics.read(exchange.message_stats), EXCHANGE_COUNTERS)
    return row


def _labels(exchange: Exchange) -> list[str]:
    return [exchange.name or DEFAULT_EXCHANGE, exchange.virtual_host_name, exchange.definition.type]
