"""RabbitMQ's runtime parameters, which here are another way to reach operator policies and virtual hosts' limits."""

from typing import Generic, TypeVar

from msgspec import Struct

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import PolicyDeclaration
from qmesh.admin.errors import bad_request, not_found
from qmesh.admin.paging import listing_of_rows
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.broker.policies import PolicyKind

T = TypeVar("T")

routes = Routes()

_PARAMETER = "/api/parameters/{component}/{vhost}/{parameter}"
_GLOBAL_PARAMETER = "/api/global-parameters/{parameter}"


class _Parameter(Struct, Generic[T]):
    value: T


@routes.get("/api/parameters", requires=authorization.login)
@routes.get("/api/parameters/{component}", requires=authorization.login)
@routes.get("/api/parameters/{component}/{vhost}", requires=authorization.scope_of_vhost)
async def list_parameters(call: Call, component: str | None = None, vhost: str | None = None) -> Reply:
    rows = views.parameter_rows(views.visible_hosts(call, vhost))
    return await listing_of_rows(call, (row for row in rows if component in (None, row["component"])))


@routes.get(_PARAMETER, requires=authorization.scope_of_vhost)
def show_parameter(call: Call, component: str, vhost: str, parameter: str) -> object:
    if (row := _find(call, component, vhost, parameter)) is None:
        raise not_found(f"vhost {vhost!r} has no {component!r} parameter {parameter!r}: list them to see which it has")
    return row


@routes.put(_PARAMETER, requires=authorization.administrator)
async def put_parameter(call: Call, component: str, vhost: str, parameter: str) -> Reply:
    existed = _find(call, component, vhost, parameter) is not None
    if component == "operator_policy":
        policy = call.json(_Parameter[PolicyDeclaration]).value.as_policy(PolicyKind.OPERATOR, parameter)
        await call.administration.put_policies(vhost, [policy])
    elif (component, parameter) == ("vhost-limits", "limits"):
        call.administration.set_limits(vhost, call.json(_Parameter[dict[str, int]]).value)
    else:
        raise bad_request(f"qmesh has no {component!r} parameter {parameter!r}: do that job in a client")
    return put_reply(existed)


@routes.delete(_PARAMETER, requires=authorization.administrator)
async def delete_parameter(call: Call, component: str, vhost: str, parameter: str) -> None:
    show_parameter(call, component, vhost, parameter)
    if component == "operator_policy":
        await call.administration.delete_policy(vhost, PolicyKind.OPERATOR, parameter)
    else:
        call.administration.set_limits(vhost, {})


@routes.get("/api/global-parameters", requires=authorization.login)
def list_global_parameters(call: Call) -> object:
    return [show_global_parameter(call, "cluster_name")]


@routes.get(_GLOBAL_PARAMETER, requires=authorization.login)
def show_global_parameter(call: Call, parameter: str) -> object:
    if parameter != "cluster_name":
        raise not_found(f"no global parameter {parameter!r}: qmesh has only cluster_name")
    return {"name": parameter, "value": call.node.cluster}


@routes.put("/api/cluster-name", requires=authorization.administrator)
@routes.put(_GLOBAL_PARAMETER, requires=authorization.administrator)
@routes.delete(_GLOBAL_PARAMETER, requires=authorization.administrator)
def change_global_parameter(call: Call, **_: str) -> None:
    raise bad_request("qmesh's only global parameter is the cluster's name: set `cluster` in its settings")


def _find(call: Call, component: str, vhost: str, name: str) -> views.Row | None:
    rows = views.parameter_rows([call.broker.virtual_host(vhost)])
    return next((row for row in rows if (row["component"], row["name"]) == (component, name)), None)
