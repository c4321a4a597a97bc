"""What RabbitMQ has and qmesh doesn't. Tools list these whether or not they use them."""

from qmesh.admin import needs
from qmesh.admin.call import Call
from qmesh.admin.errors import bad_request
from qmesh.admin.importing import NO_POLICIES
from qmesh.admin.routing import Routes

routes = Routes()


@routes.get("/api/policies", needs=needs.login)
@routes.get("/api/policies/{vhost}", needs=needs.sight_of_vhost)
@routes.get("/api/operator-policies", needs=needs.login)
@routes.get("/api/parameters", needs=needs.login)
@routes.get("/api/vhost-limits", needs=needs.login)
def list_none(call: Call, **_: str) -> object:
    return []


@routes.put("/api/policies/{vhost}/{policy}", needs=needs.sight_of_vhost)
def refuse_policy(call: Call, **_: str) -> None:
    raise bad_request(NO_POLICIES)
