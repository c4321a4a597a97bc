"""A request for a console page: its user, its calls to the API, and its reply."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, cast
from urllib.parse import quote

import attrs
import msgspec

from qmesh.admin import authorization, guards, views
from qmesh.admin.call import Call
from qmesh.admin.console import rendering
from qmesh.admin.console.history import Histories
from qmesh.admin.console.sessions import Sessions
from qmesh.admin.errors import HttpError, bad_request
from qmesh.admin.replies import Reply, encode
from qmesh.admin.routing import Route
from qmesh.broker import AccessRefusedError, Anonymous, BrokerError, User
from qmesh.net import Address

REFRESH_SECONDS = 3

_SCHEMES = {"amqp": "amqp", "nameserver": "rocketmq", "http": "http"}


@attrs.frozen
class PageRequest:
    """An `api` argument names a route, as in `GET /api/topics/{topic}`. The page's query fills in its path."""

    console: Console
    call: Call
    path: str

    @property
    def peer(self) -> Address:
        return cast(Address, self.call.request.client)

    @property
    def reached(self) -> Address:
        return cast(Address, self.call.request.host)

    @property
    def query(self) -> Mapping[str, str]:
        return self.call.query

    @property
    def now(self) -> float:
        return self.call.broker.loop.clock.seconds()

    @property
    def cookie_name(self) -> str:
        """Browsers share cookies between the ports of a host, which may be different brokers."""
        return f"qmesh_session_{self.reached.port}"

    @property
    def token(self) -> str:
        return self.call.request.received_cookies.get(self.cookie_name.encode(), b"").decode("latin-1")

    async def fetch(self, api: str, body: object = None, **query: object) -> Any:
        """The route's JSON. A list must be asked for by the page."""
        result = await self.run(api, body, **query)
        data = result.body if isinstance(result, Reply) else encode(result)
        return msgspec.json.decode(data if isinstance(data, bytes) else b"".join([piece async for piece in data]))

    async def run(self, api: str, body: object = None, **query: object) -> Any:
        texts = {name: str(value) for name, value in query.items()}
        call = attrs.evolve(self._call_to(api), query=texts, body=encode(body))
        return await self.console.api[api].run(call)

    def check(self, api: str) -> None:
        self.console.api[api].requires(self._call_to(api))

    def may(self, api: str) -> bool:
        try:
            self.check(api)
        except AccessRefusedError:
            return False
        return True

    def _call_to(self, api: str) -> Call:
        names = [part[1:-1] for part in self.console.api[api].pattern if part.startswith("{")]
        if missing := [name for name in names if name not in self.query]:
            raise bad_request(f"the address names no {missing[0]}: choose one from its list")
        return attrs.evolve(self.call, path={name: self.query[name] for name in names})

    def show(self, template: str, status: int = 200, **values: Any) -> Reply:
        return rendering.render(template, status, request=self, **values)

    def show_live(self, template: str, at_first: bool, **values: Any) -> Reply:
        """A page that can reload itself. While it does, it must have no field to type in."""
        live = self.call.flag("live") if "live" in self.query else at_first
        page = self.show(template, live=live, **values)
        return attrs.evolve(page, headers={"Refresh": str(REFRESH_SECONDS)}) if live else page

    # For templates

    @property
    def why_blocked(self) -> str | None:
        return views.why_blocked(self.call)

    def here(self, **changes: object) -> str:
        return rendering.url(self.path, **{**self.query, **changes})

    def client_urls(self) -> dict[str, str]:
        """By scheme: where this user's clients would connect."""
        urls: dict[str, str] = {}
        for listener, bound in self.call.node.listeners():
            if listener in _SCHEMES and bound.port:
                urls.setdefault(_SCHEMES[listener], self._url_of(_SCHEMES[listener], bound))
        return urls

    def _url_of(self, scheme: str, bound: Address) -> str:
        if bound.host in ("0.0.0.0", "::"):
            asked_for = guards.host_name(guards.header(self.call.headers, "Host") or "")
            bound = attrs.evolve(bound, host=asked_for or self.reached.host)
        is_guest = self.call.user is self.call.broker.users.guest
        login = "" if is_guest else quote(self.call.user.name, safe="") + "@"
        if is_guest and scheme == "amqp":
            login = "guest:guest@"
        return f"{scheme}{'s' * (bound.scheme == 'tls')}://{login}{bound.authority}{'/%2F' * (scheme == 'amqp')}"


class Console:
    """What one broker's console remembers between requests."""

    def __init__(self, api: Iterable[Route]) -> None:
        self.api = {f"{route.method} {route.path}": route for route in api}
        self.sessions = Sessions()
        self.histories = Histories()

    def route_for(self, page: Route) -> Route:
        """Serve a page, which is a route whose handler takes a `PageRequest`.

        The result needs no Basic login, since the console has its own, and the API routes that a page runs do the sync.
        """
        return Route(page.method, page.path, authorization.public, partial(self._answer, page), waits_for_sync=False)

    async def _answer(self, page: Route, call: Call) -> Reply:
        _check_own_site(call, page.method)
        request = PageRequest(self, call, page.path)
        request = attrs.evolve(request, call=attrs.evolve(call, login=call.login or await self._user_of(request)))
        if request.call.login is None and page.requires is not authorization.public:
            return request.show("login.html", 401, destination=request.here() if page.method == "GET" else "/")
        try:
            page.requires(request.call)
            reply: Any = page.handler(request)
            return reply if isinstance(reply, Reply) else await reply
        except BrokerError as refusal:
            return rendering.error_page(HttpError.of(refusal), request=request)
        except HttpError as error:
            return rendering.error_page(error, request=request)

    async def _user_of(self, request: PageRequest) -> User | None:
        if user := self.sessions.user_of(request.token, request.now):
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
