"""Routes: how a module declares them, and how a request finds one.

    routes = Routes()

    @routes.get("/api/queues/{vhost}/{queue}", requires=authorization.scope_of("queue"))
    def show(call: Call, vhost: str, queue: str) -> object: ...

A handler runs on the core's loop, and may be `async` and await Deferreds. It returns a `Reply`, None for 204, or any
other value for JSON, and refuses with `HttpError` or `BrokerError`. Unless the method is GET, the reply waits until
everything done so far is on disk.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar
from urllib.parse import unquote_to_bytes

import attrs

import qmesh.admin
from qmesh.admin.authorization import Rule
from qmesh.admin.errors import HttpError, bad_request, not_found

Handler = TypeVar("Handler", bound=Callable[..., object])

NAME_BYTES_MAX = 1024


@attrs.frozen
class Route:
    method: str
    path: str
    """`{name}` stands for one segment. Only `{exchange}` may be empty, as the default exchange's name is."""
    requires: Rule
    handler: Callable[..., object]
    pattern: list[str] = attrs.field(init=False, eq=False)

    @pattern.default
    def _split_path(self) -> list[str]:
        return _split(self.path)

    def match(self, segments: Sequence[str]) -> dict[str, str] | None:
        if len(segments) != len(self.pattern):
            return None
        found = {}
        for wanted, segment in zip(self.pattern, segments, strict=True):
            if wanted.startswith("{") and (segment or wanted == "{exchange}"):
                found[wanted.strip("{}")] = segment
            elif wanted != segment:
                return None
        return found


class Routes(list[Route]):
    def add(self, method: str, path: str, *, requires: Rule) -> Callable[[Handler], Handler]:
        def declare(handler: Handler) -> Handler:
            self.append(Route(method, path, requires, handler))
            return handler

        return declare

    def get(self, path: str, *, requires: Rule) -> Callable[[Handler], Handler]:
        return self.add("GET", path, requires=requires)

    def put(self, path: str, *, requires: Rule) -> Callable[[Handler], Handler]:
        return self.add("PUT", path, requires=requires)

    def post(self, path: str, *, requires: Rule) -> Callable[[Handler], Handler]:
        return self.add("POST", path, requires=requires)

    def delete(self, path: str, *, requires: Rule) -> Callable[[Handler], Handler]:
        return self.add("DELETE", path, requires=requires)


def discover() -> list[Route]:
    """The `routes` of every module in this package."""
    modules = pkgutil.walk_packages(qmesh.admin.__path__, "qmesh.admin.")
    return [route for each in modules for route in getattr(importlib.import_module(each.name), "routes", ())]


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        # Where two match, the one that is first with a literal segment wins.
        self._routes = sorted(routes, key=lambda route: [part.startswith("{") for part in route.pattern])

    def find(self, method: str, path: bytes) -> tuple[Route, dict[str, str]]:
        try:
            segments = [unquote_to_bytes(part.encode("latin-1")).decode() for part in _split(path.decode("latin-1"))]
        except UnicodeError:
            raise bad_request("the path isn't UTF-8: percent-encode the UTF-8 of each name") from None
        if any(len(segment.encode()) > NAME_BYTES_MAX for segment in segments):
            raise HttpError(414, f"a part of the path is longer than {NAME_BYTES_MAX} bytes: use a shorter name")
        allowed = set()
        for route in self._routes:
            if (found := route.match(segments)) is not None:
                if route.method == method:
                    return route, found
                allowed.add(route.method)
        if allowed:
            listed = ", ".join(sorted(allowed))
            raise HttpError(405, f"this path doesn't take that method: use {listed}", headers={"Allow": listed})
        raise not_found("qmesh has no such path: check it against docs/http.md, and write the vhost '/' as %2F")


def _split(path: str) -> list[str]:
    return path.removesuffix("/").split("/")[1:]
