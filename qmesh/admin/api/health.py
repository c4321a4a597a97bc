"""Whether the broker can do its job."""

import re
from datetime import UTC, datetime

from qmesh.admin import authorization, views
from qmesh.admin.api.transfers import take
from qmesh.admin.call import Call, whole_number
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply, json_reply
from qmesh.admin.routing import Routes
from qmesh.broker import BrokerError, NeutralMessage
from qmesh.broker.deferreds import synced
from qmesh.protocols.formats import AMQP_0_9_1

routes = Routes()

_CHECKS = "/api/health/checks/"
_DAYS = {"days": 1, "weeks": 7, "months": 30, "years": 365}
_NO_LISTENER = "there is no such listener: turn it on in the broker's settings"
_PROTOCOL_VERSION = re.compile(r"(?:(?<=amqp)|(?<=stomp)|(?<=http))[0-9][0-9._-]*$")
_PROTOCOL_ALIASES = {"amqps": "amqp/ssl", "stomps": "stomp/ssl", "management": "http"}


@routes.get("/healthz", requires=authorization.public)
def health(call: Call) -> Reply:
    return _verdict(views.anonymized_trouble(call.broker))


@routes.get("/livez", requires=authorization.public)
def liveness(call: Call) -> Reply:
    return _verdict(None)


@routes.get("/readyz", requires=authorization.public)
def readiness(call: Call) -> Reply:
    """A broker whose publishers are stopped is still ready, since its consumers must reach it."""
    return _verdict(_why_out_of_service(call))


@routes.get("/api/healthchecks/node", requires=authorization.login)
@routes.get(_CHECKS + "is-in-service", requires=authorization.login)
@routes.get(_CHECKS + "virtual-hosts", requires=authorization.login)
@routes.get(_CHECKS + "metadata-store/initialized", requires=authorization.login)
@routes.get(_CHECKS + "metadata-store/initialized/with-data", requires=authorization.login)
@routes.get(_CHECKS + "quorum-queues-without-elected-leaders/all-vhosts", requires=authorization.login)
def is_in_service(call: Call) -> Reply:
    """One process serves every virtual host and queue, so these are all the same question."""
    return _verdict(_why_out_of_service(call))


@routes.get(_CHECKS + "alarms", requires=authorization.login)
@routes.get(_CHECKS + "local-alarms", requires=authorization.login)
def alarms(call: Call) -> Reply:
    alarm = call.broker.alarm
    if alarm.reason is None:
        return _verdict(None)
    reasons = {"disk": alarm.blocked_reason, "memory": alarm.memory.shortage}
    raised = [{"node": call.node.name, "resource": resource} for resource, reason in reasons.items() if reason]
    return _verdict(views.why_blocked(call) or alarm.reason, alarms=raised)


@routes.get(_CHECKS + "certificate-expiration/{within}/{unit}", requires=authorization.login)
def certificate_expiration(call: Call, within: str, unit: str) -> Reply:
    if unit.lower() not in _DAYS:
        raise bad_request(f"the unit is {unit[:40]!r}: use {', '.join(_DAYS)}")
    seconds = whole_number("the period", within) * _DAYS[unit.lower()] * 86_400
    expired = [
        {"node": call.node.name, "listener": label, "expires_on": datetime.fromtimestamp(at, UTC)}
        for label, at in call.node.certificate_expiries().items()
        if at < call.broker.scheduler.now_ms() / 1000 + seconds
    ]
    return _verdict("a certificate expires in that time: renew it", expired=expired) if expired else _verdict(None)


@routes.get(_CHECKS + "port-listener/{port}", requires=authorization.login)
def port_listener(call: Call, port: str) -> Reply:
    wanted, ports = whole_number("the port", port), [at.port for _, at in call.node.listeners() if at.port]
    return _verdict(None, port=wanted) if wanted in ports else _verdict(_NO_LISTENER, missing=wanted, ports=ports)


@routes.get(_CHECKS + "protocol-listener/{protocols}", requires=authorization.login)
def protocol_listener(call: Call, protocols: str) -> Reply:
    active = sorted({views.protocol_of(*each) for each in call.node.listeners()})
    wanted = [_PROTOCOL_VERSION.sub("", name) for name in protocols.lower().split(",")]
    missing = [name for each in wanted if (name := _PROTOCOL_ALIASES.get(each, each)) not in active]
    return _verdict(_NO_LISTENER, missing=missing, protocols=active) if missing else _verdict(None, protocols=active)


@routes.get(_CHECKS + "node-is-quorum-critical", requires=authorization.login)
def is_quorum_critical(call: Call) -> Reply:
    """Whether the replica set would stop confirming without this node."""
    if call.node.replication is None:
        return _verdict(None, reason="single node cluster")
    status = call.node.replication.status()
    others = sum([each.in_sync and each.role != "down" and each.node != status.node for each in status.members])
    if others >= status.copies_min:
        return _verdict(None)
    return _verdict(f"without this node, {others} of the {status.copies_min} copies needed would be left: keep it up")


@routes.get(_CHECKS + "below-node-connection-limit", requires=authorization.login)
def is_below_connection_limit(call: Call) -> Reply:
    return _verdict(_why_full(call))


@routes.get(_CHECKS + "ready-to-serve-clients", requires=authorization.login)
def is_ready_to_serve_clients(call: Call) -> Reply:
    listens = any(listener not in ("http", "nameserver") for listener, _ in call.node.listeners())
    return _verdict(_why_out_of_service(call) or _why_full(call) or (None if listens else _NO_LISTENER))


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


def _why_out_of_service(call: Call) -> str | None:
    return "the broker is stopping" if call.broker.is_closing or call.broker.store.failure else None


def _why_full(call: Call) -> str | None:
    limit = call.node.connection_limit
    return f"all {limit.most} connections are in use: {limit.cure}" if limit and limit.count >= limit.most else None


def _verdict(trouble: str | None, **details: object) -> Reply:
    if trouble:
        return json_reply({"status": "failed", "reason": trouble, **details}, 503)
    return json_reply({"status": "ok", **details})
