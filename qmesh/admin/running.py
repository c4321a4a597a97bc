"""Running one of the API's routes, for a request or for a page of the console."""

import inspect

from qmesh.admin.call import Call
from qmesh.admin.routing import Route
from qmesh.broker.deferreds import synced


async def run(route: Route, call: Call) -> object:
    """The rule, then the handler. Unless the method is GET, it returns once everything done so far is on disk."""
    route.requires(call)
    if route.method != "GET":
        call.node.check_disk()
    result = route.handler(call, **call.path)
    if inspect.isawaitable(result):
        result = await result
    if route.method != "GET":
        await synced(call.broker)
    return result
