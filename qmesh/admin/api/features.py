"""What tools ask in order to learn what a broker can do."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.errors import bad_request
from qmesh.admin.routing import Routes
from qmesh.protocols.amqp.identity import RABBITMQ_VERSION

routes = Routes()

FEATURE_FLAGS = {
    "detailed_queues_endpoint": "The route /api/queues/detailed",
    "drop_unroutable_metric": "A count of the unroutable messages that were dropped",
    "empty_basic_get_metric": "A count of the gets that found no message",
    "implicit_default_bindings": "Each queue is bound to the default exchange",
    "quorum_queue": "Queues of the type quorum",
    "stream_filtering": "Consumers can filter a stream",
    "stream_queue": "Queues of the type stream",
    "virtual_host_metadata": "Descriptions and tags of virtual hosts",
}
"""Those of RabbitMQ's flags that name something which qmesh has. They are always on."""


@routes.get("/api/version", requires=authorization.login)
def version(call: Call) -> object:
    return RABBITMQ_VERSION


@routes.get("/api/feature-flags", requires=authorization.login)
def list_feature_flags(call: Call) -> object:
    fixed = {"doc_url": "", "state": "enabled", "stability": "required", "provided_by": "qmesh"}
    return [{"name": name, "desc": about, **fixed} for name, about in FEATURE_FLAGS.items()]


@routes.put("/api/feature-flags/{flag}/enable", requires=authorization.administrator)
def enable_feature_flag(call: Call, flag: str) -> None:
    if flag not in FEATURE_FLAGS:
        raise bad_request(f"qmesh has no feature flag {flag!r}: GET /api/feature-flags lists those that it has")


@routes.get("/api/deprecated-features", requires=authorization.login)
@routes.get("/api/deprecated-features/used", requires=authorization.login)
@routes.get("/api/extensions", requires=authorization.login)
def list_nothing(call: Call) -> object:
    """qmesh deprecates nothing that clients use, and its console takes no scripts."""
    return []


@routes.get("/api/auth", requires=authorization.login)
def oauth_settings(call: Call) -> object:
    return {"oauth_enabled": False}
