"""Whether the broker can do its job."""

from qmesh.admin import authorization, views
from qmesh.admin.api.transfers import take
from qmesh.admin.call import Call
from qmesh.admin.replies import Reply, json_reply
from qmesh.admin.routing import Routes
from qmesh.broker import BrokerError, NeutralMessage
from qmesh.broker.deferreds import synced
from qmesh.protocols.formats import AMQP_0_9_1

routes = Routes()


@routes.get("/healthz", requires=authorization.public)
def health(call: Call) -> Reply:
    return _verdict(views.nameless_trouble(call.broker))


@routes.get("/livez", requires=authorization.public)
def liveness(call: Call) -> Reply:
    return _verdict(None)


@routes.get("/readyz", requires=authorization.public)
def readiness(call: Call) -> Reply:
    """A broker whose publishers are stopped is still ready, since its consumers must reach it."""
    return _verdict("the broker is stopping" if call.broker.is_closing or call.broker.store.failure else None)


@routes.get("/api/health/checks/alarms", requires=authorization.monitoring)
@routes.get("/api/health/checks/local-alarms", requires=authorization.monitoring)
def alarms(call: Call) -> Reply:
    return _verdict(call.broker.alarm.reason)


@routes.get("/api/aliveness-test/{vhost}", requires=authorization.scope_of_vhost)
async def aliveness_test(call: Call, vhost: str) -> Reply:
    """Sends a message through a private queue. It uses no `Session`, since a monitor needs no permissions for it."""
    host, owner = call.broker.virtual_host(vhost), object()
    try:
        queue = host.declare_queue("", owner, exclusive=True)
        probe = NeutralMessage(body=b"test_message", routing_key=queue.name)
        host.publish("", queue.name, call.broker.codecs[AMQP_0_9_1.id].encode(probe))
        await synced(call.broker)
        return _verdict(None if await take(call.broker, queue) else "the test message didn't arrive: see the log")
    except BrokerError as error:
        return _verdict(views.why_blocked(call) or str(error))
    finally:
        host.release(owner)


def _verdict(trouble: str | None) -> Reply:
    return json_reply({"status": "failed", "reason": trouble}, 503) if trouble else json_reply({"status": "ok"})
