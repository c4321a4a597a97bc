"""Policies and operator policies."""

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import PolicyDeclaration
from qmesh.admin.paging import columns_of, listing_of_rows
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.broker.policies import PolicyKind

routes = Routes()


def _add_routes(path: str, kind: PolicyKind, may_change: authorization.Rule) -> None:
    @routes.get(path, requires=authorization.login)
    @routes.get(path + "/{vhost}", requires=authorization.scope_of_vhost)
    async def list_policies(call: Call, vhost: str | None = None) -> Reply:
        return await listing_of_rows(call, views.policy_rows(views.visible_hosts(call, vhost), kind))

    @routes.get(path + "/{vhost}/{policy}", requires=authorization.scope_of_vhost)
    def show_policy(call: Call, vhost: str, policy: str) -> object:
        host = call.broker.virtual_host(vhost)
        return columns_of(call, views.policy_definition(host, host.policies.get(kind, policy)))

    @routes.put(path + "/{vhost}/{policy}", requires=may_change)
    async def put_policy(call: Call, vhost: str, policy: str) -> Reply:
        host = call.broker.virtual_host(vhost)
        existed, new = policy in host.policies.by_kind[kind], call.json(PolicyDeclaration).as_policy(kind, policy)
        await call.session.administration.put_policies(vhost, [new])
        return put_reply(existed)

    @routes.delete(path + "/{vhost}/{policy}", requires=may_change)
    async def delete_policy(call: Call, vhost: str, policy: str) -> None:
        await call.session.administration.delete_policy(vhost, kind, policy)


_add_routes("/api/policies", PolicyKind.POLICY, authorization.policymaker)
_add_routes("/api/operator-policies", PolicyKind.OPERATOR, authorization.administrator)
