"""Virtual hosts."""

from msgspec.structs import replace

from qmesh.admin import authorization, views
from qmesh.admin.api.nodes import check_node
from qmesh.admin.call import Call
from qmesh.admin.declarations import VirtualHostDeclaration
from qmesh.admin.errors import HttpError, bad_request
from qmesh.admin.paging import columns_of, listing_of_rows
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.admin.statistics import CLIENT_COUNTERS, Statistics, lengths_of
from qmesh.broker import VirtualHost

routes = Routes()

_PROTECTION = "/api/vhosts/{vhost}/deletion/protection"


class _VirtualHost(VirtualHostDeclaration, kw_only=True):
    tracing: bool = False


@routes.get("/api/vhosts", requires=authorization.login)
async def list_virtual_hosts(call: Call) -> Reply:
    rows = []
    async for some in call.node.slices(views.visible_hosts(call)):
        rows += [await _describe(call, host) for host in some]
    return await listing_of_rows(call, rows)


@routes.get("/api/vhosts/{vhost}", requires=authorization.scope_of_vhost)
async def show_virtual_host(call: Call, vhost: str) -> object:
    return columns_of(call, await _describe(call, call.broker.virtual_host(vhost)))


@routes.put("/api/vhosts/{vhost}", requires=authorization.administrator)
def add_virtual_host(call: Call, vhost: str) -> Reply:
    existed, declared = vhost in call.broker.virtual_hosts, call.json(_VirtualHost)
    if declared.tracing:
        raise bad_request("qmesh has no firehose: leave tracing off, and use `qmesh tail` or `qmesh trace`")
    declared.apply(call.administration, vhost)
    return put_reply(existed)


@routes.delete("/api/vhosts/{vhost}", requires=authorization.administrator)
async def delete_virtual_host(call: Call, vhost: str) -> None:
    if refusal := call.broker.virtual_host(vhost).settings.deletion_refusal(vhost):
        raise HttpError(412, refusal)
    async for _ in call.node.slices(call.administration.delete_virtual_host(vhost)):
        pass


@routes.post(_PROTECTION, requires=authorization.administrator)
@routes.delete(_PROTECTION, requires=authorization.administrator)
def protect(call: Call, vhost: str) -> None:
    settings = replace(call.broker.virtual_host(vhost).settings, protected_from_deletion=call.request.method == b"POST")
    call.administration.put_virtual_host(vhost, settings)


@routes.post("/api/vhosts/{vhost}/start/{node}", requires=authorization.administrator)
def start(call: Call, vhost: str, node: str) -> None:
    """A virtual host that exists is running."""
    check_node(call, node)
    call.broker.virtual_host(vhost)


async def _describe(call: Call, host: VirtualHost) -> views.Row:
    statistics, queues = Statistics(call), await views.visible_queues(call, [host])
    if authorization.sees_all(call.user):
        total, _ = await views.survey(call, queues)
        figures = statistics.read(host.message_stats, **lengths_of(total))
    else:
        figures = await statistics.sum_queues(queues)
    return {
        **views.host_definition(host),
        "protected_from_deletion": host.settings.protected_from_deletion,
        "tracing": False,
        "cluster_state": {call.node.name: "running"},
        **statistics.lengths(figures),
        "message_stats": statistics.counters(figures, CLIENT_COUNTERS),
    }
