"""The limits of virtual hosts and users."""

from collections.abc import Mapping

from msgspec import Struct

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.paging import listing
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker.runtime.quotas import Kind

routes = Routes()


class _Limit(Struct):
    value: int


@routes.get("/api/vhost-limits", requires=authorization.login)
@routes.get("/api/vhost-limits/{vhost}", requires=authorization.scope_of_vhost)
async def list_vhost_limits(call: Call, vhost: str | None = None) -> Reply:
    limited = [host for host in views.visible_hosts(call, vhost) if host.settings.limits]
    return await listing(call, limited, lambda host: _describe(call, "vhost", host.name, host.settings.limits))


@routes.put("/api/vhost-limits/{vhost}/{limit}", requires=authorization.administrator)
def put_vhost_limit(call: Call, vhost: str, limit: str) -> None:
    host = call.broker.virtual_host(vhost)
    call.administration.set_limits(vhost, host.settings.limits | {limit: call.json(_Limit).value})


@routes.delete("/api/vhost-limits/{vhost}/{limit}", requires=authorization.administrator)
def delete_vhost_limit(call: Call, vhost: str, limit: str) -> None:
    host = call.broker.virtual_host(vhost)
    call.administration.set_limits(vhost, _without(host.settings.limits, limit))


@routes.get("/api/user-limits", requires=authorization.administrator)
@routes.get("/api/user-limits/{user}", requires=authorization.administrator)
async def list_user_limits(call: Call, user: str | None = None) -> Reply:
    users = call.administration.users() if user is None else [call.administration.user(user)]
    limited = [each for each in users if each.limits]
    return await listing(call, limited, lambda each: _describe(call, "user", each.name, each.limits))


@routes.put("/api/user-limits/{user}/{limit}", requires=authorization.administrator)
def put_user_limit(call: Call, user: str, limit: str) -> None:
    limits = call.administration.user(user).limits
    call.administration.set_user_limits(user, {**limits, limit: call.json(_Limit).value})


@routes.delete("/api/user-limits/{user}/{limit}", requires=authorization.administrator)
def delete_user_limit(call: Call, user: str, limit: str) -> None:
    call.administration.set_user_limits(user, _without(call.administration.user(user).limits, limit))


def _without(limits: Mapping[str, int], limit: str) -> dict[str, int]:
    return {name: value for name, value in limits.items() if name != limit}


def _describe(call: Call, kind: Kind, name: str, limits: Mapping[str, int]) -> views.Row:
    row: views.Row = {kind: name, "value": limits}
    if call.flag("used"):
        quota = call.broker.quotas.of(kind, name)
        row["used"] = {limit: quota.used(limit) for limit in quota.limits}
    return row
