"""Policies and operator policies, and RabbitMQ's list of parameters."""

from collections.abc import Iterable
from operator import itemgetter

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import PolicyDeclaration
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.broker.policies import PolicyKind

routes = Routes()


def _add_routes(path: str, kind: PolicyKind, may_change: authorization.Rule) -> None:
    @routes.get(path, requires=authorization.login)
    @routes.get(path + "/{vhost}", requires=authorization.scope_of_vhost)
    async def list_policies(call: Call, vhost: str | None = None) -> Reply:
        return await _listing(call, views.policy_rows(views.visible_hosts(call, vhost), kind))

    @routes.get(path + "/{vhost}/{policy}", requires=authorization.scope_of_vhost)
    def show_policy(call: Call, vhost: str, policy: str) -> object:
        host = call.broker.virtual_host(vhost)
        return columns_of(call, views.policy_definition(host, host.policies.get(kind, policy)))

    @routes.put(path + "/{vhost}/{policy}", requires=may_change)
    async def put_policy(call: Call, vhost: str, policy: str) -> Reply:
        host = call.broker.virtual_host(vhost)
        existed, new = policy in host.policies.by_kind[kind], call.json(PolicyDeclaration).as_policy(kind, policy)
        new.check()
        await host.put_policies([new])
        return put_reply(existed)

    @routes.delete(path + "/{vhost}/{policy}", requires=may_change)
    async def delete_policy(call: Call, vhost: str, policy: str) -> None:
        await call.broker.virtual_host(vhost).delete_policy(kind, policy)


_add_routes("/api/policies", PolicyKind.POLICY, authorization.policymaker)
_add_routes("/api/operator-policies", PolicyKind.OPERATOR, authorization.administrator)


@routes.get("/api/parameters", requires=authorization.login)
@routes.get("/api/parameters/{component}", requires=authorization.login)
@routes.get("/api/parameters/{component}/{vhost}", requires=authorization.scope_of_vhost)
async def list_parameters(call: Call, component: str | None = None, vhost: str | None = None) -> Reply:
    rows = views.parameter_rows(views.visible_hosts(call, vhost))
    return await _listing(call, (row for row in rows if component in (None, row["component"])))


async def _listing(call: Call, rows: Iterable[views.Row]) -> Reply:
    return await listing(
        call, [row async for some in call.node.slices(rows) for row in some], dict, name=itemgetter("name")
    )
