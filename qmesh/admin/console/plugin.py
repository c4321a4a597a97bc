"""The console's routes: its pages and its static files."""

from qmesh.admin import api, authorization
from qmesh.admin.call import Call
from qmesh.admin.console import connections, console, dashboards, exchanges, login, messages, queues, topics, users
from qmesh.admin.console.rendering import static_file
from qmesh.admin.errors import not_found
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Route

_PAGE_MODULES = [console, login, dashboards, queues, exchanges, topics, connections, messages, users]
_STATIC_TYPES = {"console.css": "text/css; charset=utf-8", "icon.svg": "image/svg+xml"}


def make_routes() -> list[Route]:
    pages = [page for module in _PAGE_MODULES for page in module.pages]
    routes = console.Console(api.make_routes(), pages).routes()
    return [*routes, Route("GET", "/static/{file}", authorization.public, _static)]


def _static(call: Call, file: str) -> Reply:
    if file not in _STATIC_TYPES:
        raise not_found("the console has no such file: reload the page")
    # Pages put a digest of the file in its URL.
    return Reply(static_file(file), _STATIC_TYPES[file], headers={"Cache-Control": "max-age=31536000, immutable"})
