"""Queues: list, declare, purge and delete."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

from qmesh.admin import authorization, views
from qmesh.admin.api.channels import consumer_rows, unacknowledged_without_consumer
from qmesh.admin.call import Call
from qmesh.admin.declarations import QueueDeclaration
from qmesh.admin.errors import bad_request
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.admin.statistics import QUEUE_COUNTERS, Statistics
from qmesh.admin.wording import counted
from qmesh.broker import IQueue, Right, VirtualHost

routes = Routes()

_SORT_KEYS: dict[str, Callable[[IQueue], Any]] = {
    "vhost": attrgetter("virtual_host.name"),
    "messages": lambda queue: (stats := queue.stats()).waiting + stats.unsettled,
    "messages_ready": attrgetter("waiting_count"),
    "messages_unacknowledged": attrgetter("unsettled_count"),
    "message_bytes": lambda queue: queue.stats().stored_bytes,
    "consumers": lambda queue: len(queue.subscriptions),
    "message_stats.publish": lambda queue: queue.stats().published,
    "message_stats.deliver_get": lambda queue: queue.message_stats.totals()["deliver_get"],
    "message_stats.ack": lambda queue: queue.message_stats.counts.get("ack", 0),
    "message_stats.publish_details.rate": lambda queue: queue.message_stats.rates.get("publish", 0),
    "message_stats.deliver_get_details.rate": lambda queue: queue.message_stats.rates.get("deliver_get", 0),
    "message_stats.ack_details.rate": lambda queue: queue.message_stats.rates.get("ack", 0),
    "oldest_ready_age": lambda queue: queue.ages().waiting or 0,
    "oldest_unacknowledged_age": lambda queue: queue.ages().unsettled or 0,
}


@routes.get("/api/queues", requires=authorization.login)
@routes.get("/api/queues/detailed", requires=authorization.login)
@routes.get("/api/queues/{vhost}", requires=authorization.scope_of_vhost)
async def list_queues(call: Call, vhost: str | None = None) -> Reply:
    queues = await views.visible_queues(call, views.visible_hosts(call, vhost))
    return await listing(call, queues, _describer(call), keys=_SORT_KEYS, labels=lambda each: [each.virtual_host.name])


@routes.get("/api/queues/{vhost}/{queue}", requires=authorization.scope_of("queue"))
async def show_queue(call: Call, vhost: str, queue: str) -> object:
    found = views.any_queue(call, vhost, queue)
    found.dispatch()
    consumers = await consumer_rows(call, vhost, found) if found.subscriptions else []
    others = await unacknowledged_without_consumer(call, found)
    single = (each for each in consumers if each["activity_status"] == "single_active")
    details = {
        "consumer_details": consumers,
        "exclusive_consumer_tag": next((each["consumer_tag"] for each in consumers if each["exclusive"]), None),
        "single_active_consumer_tag": next((each["consumer_tag"] for each in single), None),
        "unacknowledged_without_consumer": others,
    }
    return columns_of(call, {"policy": None, "operator_policy": None} | _describer(call)(found) | details)


@routes.put("/api/queues/{vhost}/{queue}", requires=authorization.session)
def declare_queue(call: Call, vhost: str, queue: str) -> Reply:
    session = call.session
    existed = queue in session.host.queues
    call.json(QueueDeclaration).apply(session, queue)
    return put_reply(existed)


@routes.delete("/api/queues/{vhost}/{queue}", requires=authorization.may(Right.CONFIGURE, "queue"))
def delete_queue(call: Call, vhost: str, queue: str) -> Reply:
    found = call.session.queue(queue)
    if call.flag("if-empty") and (held := found.unsettled_count):  # RabbitMQ would drop these, as AMQP's delete does.
        raise bad_request(f"{found} is not empty: wait until its consumers settle {counted(held, 'message')} in flight")
    return _dropped(call.session.delete_queue(queue, call.flag("if-unused"), call.flag("if-empty")))


@routes.delete("/api/queues/{vhost}/{queue}/contents", requires=authorization.may(Right.READ, "queue"))
def purge_queue(call: Call, vhost: str, queue: str) -> Reply:
    return _dropped(call.session.purge_queue(queue))


def _dropped(count: int) -> Reply:
    return Reply(status=204, headers={"X-Message-Count": str(count)})


def _describer(call: Call) -> Callable[[IQueue], views.Row]:
    if not call.flag("disable_stats"):
        statistics = Statistics(call)
        return lambda queue: _describe(call, queue) | _figures(statistics, queue)
    if call.flag("enable_queue_totals"):
        return lambda queue: _describe(call, queue) | views.message_counts(queue.stats())
    return lambda queue: _describe(call, queue)


def _describe(call: Call, queue: IQueue) -> views.Row:
    host, limit = cast(VirtualHost, queue.virtual_host), queue.arguments.delivery_limit
    row = {
        **views.queue_definition(queue),
        "type": queue.arguments.queue_type,
        **views.policy_names(host, queue),
        "effective_policy_definition": host.policies_of(queue).definition,
        "exclusive": queue.definition.owner is not None or queue in call.broker.connections.claims,
        "node": call.node.name,
        "state": "running",
        "internal": False,
    }
    if queue.arguments.queue_type == "quorum":
        row["delivery_limit"] = "unlimited" if limit is None else limit
    return row


def _figures(statistics: Statistics, queue: IQueue) -> views.Row:
    stats, ages = queue.stats(), queue.ages()
    figures = statistics.read_queue(queue, stats)
    return {
        "consumers": stats.consumers,
        "consumers_throttled": stats.throttled_consumers,
        **statistics.lengths(figures),
        "oldest_ready_age": None if ages.waiting is None else ages.waiting / 1000,
        "oldest_unacknowledged_age": None if ages.unsettled is None else ages.unsettled / 1000,
        "message_bytes": stats.stored_bytes,
        "message_stats": statistics.counters(figures, QUEUE_COUNTERS),
    }
