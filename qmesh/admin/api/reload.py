"""Has the server read its own settings again. The request carries none."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.routing import Route
from qmesh.broker.settings import ReloadReport


async def reload(call: Call) -> list[ReloadReport]:
    """One report for each member of a replica set, the leader's first."""
    own = await call.node.reload()
    return [own, *(await call.node.replication.reload_followers() if call.node.replication else ())]


routes = [Route("POST", "/api/reload", authorization.administrator, reload, waits_for_sync=False)]
