"""Whether the broker can do its job."""

from qmesh.admin import needs
from qmesh.admin.call import Call
from qmesh.admin.replies import Reply, json_reply
from qmesh.admin.routing import Routes

routes = Routes()


@routes.get("/healthz", needs=needs.nothing)
def health(call: Call) -> Reply:
    """The gate's own words name a queue or a path, which a stranger must not learn."""
    broker = call.broker
    if broker.store.failure is not None:
        return _verdict("the disk has failed: mend it and restart the broker")
    if broker.store.low_on_space:
        return _verdict("the disk is nearly full, so publishers are stopped: consume messages or free other space")
    return _verdict(broker.gate.refusal and "the broker is stopping")


@routes.get("/api/health/checks/alarms", needs=needs.monitoring)
@routes.get("/api/health/checks/local-alarms", needs=needs.monitoring)
def alarms(call: Call) -> Reply:
    return _verdict(call.broker.gate.refusal)


def _verdict(trouble: str | None) -> Reply:
    return json_reply({"status": "failed", "reason": trouble}, 503) if trouble else json_reply({"status": "ok"})
