"""From a browser's request to a page: the check of its origin, its login, and for a form the action that runs once."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import attrs

from qmesh.admin import authorization, guards
from qmesh.admin.call import Call
from qmesh.admin.console import rendering
from qmesh.admin.console.actions import Actions, Report
from qmesh.admin.console.page_request import TOKEN, PageRequest
from qmesh.admin.console.sessions import Sessions
from qmesh.admin.errors import HttpError
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Route, Routes
from qmesh.broker import AccessRefusedError, Anonymous, BrokerError, User
from qmesh.broker.access.audit import log_action

pages = Routes()


@pages.get("/done", requires=authorization.login)
def report(request: PageRequest) -> Reply:
    submission = request.actions.find(request.call.user, request.query.get("action", ""))
    return request.show("done.html", report=submission.outcome, sent_ms=submission.sent_ms)


class Console:
    """One broker's console. A page is a route whose handler takes a `PageRequest`.

    The handler of a POST that needs a login is an action: a coroutine that returns a `Report`. If it is refused and its
    path also has a page, that page is shown again, with the refusal and what the user typed.
    """

    def __init__(self, api: Iterable[Route], pages: Iterable[Route]) -> None:
        self._pages = {(page.method, page.path): page for page in pages}
        by_name = {f"{route.method} {route.path}": route for route in api}
        self._new_request = partial(PageRequest, by_name, Sessions(), Actions())

    def routes(self) -> list[Route]:
        """These need no Basic login, since the console has its own, and the API routes that a page runs do the sync."""
        return [
            Route(page.method, page.path, authorization.public, partial(self._answer, page), waits_for_sync=False)
            for page in self._pages.values()
        ]

    async def _answer(self, page: Route, call: Call) -> Reply:
        _check_own_site(call, page.method)
        request = self._new_request(call, page.path)
        request = attrs.evolve(request, call=attrs.evolve(call, login=call.login or await _user_of(request)))
        if page.requires is authorization.public:
            return await _show(page, request)
        if request.call.login is None:
            has_page = ("GET", page.path) in self._pages
            return request.show("login.html", 401, destination=request.here() if has_page else "/")
        try:
            return await (_show if page.method == "GET" else _act)(page, request)
        except (BrokerError, HttpError) as refusal:
            error = refusal if isinstance(refusal, HttpError) else HttpError.of(refusal)
        if page.method == "POST" and (form := self._pages.get(("GET", page.path))):
            with suppress(BrokerError, HttpError):
                return attrs.evolve(await _show(form, attrs.evolve(request, refusal=error.reason)), status=error.status)
        return rendering.error_page(error, request=request)


async def _show(page: Route, request: PageRequest) -> Reply:
    page.requires(request.call)
    reply: Any = page.handler(request)
    return reply if isinstance(reply, Reply) else await reply


async def _act(page: Route, request: PageRequest) -> Reply:
    call, act = request.call, cast(Callable[[], Awaitable[Report]], partial(page.handler, request))
    try:
        page.requires(call)
    except AccessRefusedError as refusal:  # it won't reach the API's route, which would log it
        log_action(call.user, request.peer, "HTTP", f"POST {request.here()}", str(refusal))
        raise
    token, content = request.query.get(TOKEN, ""), request.here().encode() + b" " + call.body
    submission = await request.actions.run_once(call.user, token, content, call.broker.scheduler.now_ms(), act)
    return Reply(status=303, headers={"Location": rendering.url("/done", action=submission.id)})


async def _user_of(request: PageRequest) -> User | None:
    if user := request.sessions.user_of(request.token, request.now):
        return user
    try:
        return await request.call.broker.users.log_in(Anonymous(), request.peer)
    except AccessRefusedError:
        return None


def _check_own_site(call: Call, method: str) -> None:
    """Guard against CSRF by the Origin header, since a SameSite cookie can't protect guest, who has none."""
    guards.check_origin(call.headers)
    if method != "GET" and not call.headers.hasHeader(b"Origin"):
        raise HttpError(403, "the form came with no Origin header: use a current browser, or for a script the API")
