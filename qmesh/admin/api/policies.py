"""What RabbitMQ has and qmesh doesn't. Tools list these whether or not they use them."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.errors import bad_request
from qmesh.admin.importing import NO_POLICIES
from qmesh.admin.routing import Routes

routes = Routes()


@routes.get("/api/policies", requires=authorization.login)
@routes.get("/api/policies/{vhost}", requires=authorization.scope_of_vhost)
@routes.get("/api/operator-policies", requires=authorization.login)
@routes.get("/api/parameters", requires=authorization.login)
@routes.get("/api/vhost-limits", requires=authorization.login)
def list_none(call: Call, **_: str) -> object:
    return []


@routes.put("/api/policies/{vhost}/{policy}", requires=authorization.scope_of_vhost)
def refuse_policy(call: Call, **_: str) -> None:
    raise bad_request(NO_POLICIES)
