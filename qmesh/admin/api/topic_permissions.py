"""RabbitMQ's limits on routing keys. qmesh has none, so tools that list them find none, and setting one is refused."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.declarations import NO_KEY_LIMITS
from qmesh.admin.errors import bad_request, not_found
from qmesh.admin.routing import Routes

routes = Routes()

_OF_USER = "/api/topic-permissions/{vhost}/{user}"


@routes.get("/api/topic-permissions", requires=authorization.administrator)
@routes.get("/api/users/{user}/topic-permissions", requires=authorization.administrator)
@routes.get("/api/vhosts/{vhost}/topic-permissions", requires=authorization.administrator)
def list_topic_permissions(call: Call, user: str | None = None, vhost: str | None = None) -> object:
    if user is not None:
        call.administration.user(user)
    if vhost is not None:
        call.broker.virtual_host(vhost)
    return []


@routes.put(_OF_USER, requires=authorization.administrator)
def put_topic_permission(call: Call, **_: str) -> None:
    raise bad_request(NO_KEY_LIMITS)


@routes.get(_OF_USER, requires=authorization.administrator)
@routes.delete(_OF_USER, requires=authorization.administrator)
def find_topic_permission(call: Call, **_: str) -> None:
    raise not_found(NO_KEY_LIMITS)
