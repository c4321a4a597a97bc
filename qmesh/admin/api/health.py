"""Whether the broker can do its job."""

from qmesh.admin import needs
from qmesh.admin.api.transfers import take
from qmesh.admin.call import Call
from qmesh.admin.replies import Reply, json_reply
from qmesh.admin.routing import Routes
from qmesh.broker import BrokerError, Format, NeutralMessage

routes = Routes()


@routes.get("/healthz", needs=needs.nothing)
def health(call: Call) -> Reply:
    """The gate's own words name a queue or a path, which a stranger must not learn."""
    broker = call.broker
    if broker.store.failure is not None:
        return _verdict("the disk has failed: mend it and restart the broker")
    if broker.store.low_on_space:
        return _verdict("the disk is nearly full, so publishers are stopped: consume messages or free other space")
    return _verdict("the broker is stopping" if broker.is_closing else None)


@routes.get("/api/health/checks/alarms", needs=needs.monitoring)
@routes.get("/api/health/checks/local-alarms", needs=needs.monitoring)
def alarms(call: Call) -> Reply:
    return _verdict(call.broker.gate.refusal)


@routes.get("/api/aliveness-test/{vhost}", needs=needs.sight_of_vhost)
async def aliveness_test(call: Call, vhost: str) -> Reply:
    """Sends a message through a private queue, which is gone afterwards."""
    host, owner = call.broker.virtual_host(vhost), object()
    try:
        queue = host.declare_queue("", owner, exclusive=True)
        probe = NeutralMessage(body=b"test_message", routing_key=queue.name)
        host.publish("", queue.name, call.broker.codecs[Format.AMQP_0_9_1].encode(probe))
        await call.node.synced()
        return _verdict(None if await take(call.broker, queue) else "the test message didn't arrive: see the log")
    except BrokerError as error:
        return _verdict(str(error))
    finally:
        host.release(owner)


def _verdict(trouble: str | None) -> Reply:
    return json_reply({"status": "failed", "reason": trouble}, 503) if trouble else json_reply({"status": "ok"})
