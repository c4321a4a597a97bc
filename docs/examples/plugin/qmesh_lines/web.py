"""A route on the broker's HTTP listener."""

from qmesh.plugin import Routes, authorization

routes = Routes()


@routes.get("/api/lines/users", requires=authorization.monitoring)
def users(call):
    return sorted(each.user.name for each in call.broker.connections if each.protocol == "Lines")
