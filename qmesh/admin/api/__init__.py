"""The routes, one subject to a module. A module takes part by having a `routes`."""

from qmesh.admin.routing import Route, routes_in


def make_routes() -> list[Route]:
    return routes_in(__name__)
