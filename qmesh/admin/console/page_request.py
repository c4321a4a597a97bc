"""A request for a console page: its user, its calls to the API, and its reply."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast
from urllib.parse import parse_qsl, quote

import attrs
import msgspec

from qmesh.admin import guards, views
from qmesh.admin.call import Call
from qmesh.admin.console import rendering
from qmesh.admin.console.actions import Actions
from qmesh.admin.console.history import Histories
from qmesh.admin.console.sessions import Sessions
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply, encode
from qmesh.admin.routing import Route
from qmesh.broker import AccessRefusedError
from qmesh.net import Address

REFRESH_SECONDS = 3
TOKEN = "once"
"""The parameter in a form's address that makes it act once."""

_FORM_BYTES_MAX = 64 << 10
_SCHEMES = {"amqp": "amqp", "nameserver": "rocketmq", "http": "http"}


@attrs.frozen
class PageRequest:
    """An `api` argument names a route, as in `GET /api/topics/{topic}`. The page's query fills in its path."""

    api: Mapping[str, Route]
    sessions: Sessions
    actions: Actions
    histories: Histories
    call: Call
    path: str
    refusal: str | None = None
    """Why the form that this page shows again was refused."""

    @property
    def peer(self) -> Address:
        return cast(Address, self.call.request.client)

    @property
    def reached(self) -> Address:
        return cast(Address, self.call.request.host)

    @property
    def query(self) -> Mapping[str, str]:
        return self.call.query

    @cached_property
    def form(self) -> Mapping[str, str]:
        """The fields that the browser sent. There are none in a GET."""
        return dict(parse_qsl(self.call.body[:_FORM_BYTES_MAX].decode(errors="replace"), keep_blank_values=True))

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

    def naming(self, **names: str) -> "PageRequest":
        """This request, with further names for the paths of routes."""
        return attrs.evolve(self, call=attrs.evolve(self.call, query={**self.query, **names}))

    async def fetch(self, api: str, body: object = None, **query: object) -> Any:
        """The route's JSON. A list must be asked for by the page."""
        result = await self.run(api, body, **query)
        data = result.body if isinstance(result, Reply) else encode(result)
        return msgspec.json.decode(data if isinstance(data, bytes) else b"".join([piece async for piece in data]))

    async def run(self, api: str, body: object = None, **query: object) -> Any:
        texts = {name: str(value) for name, value in query.items()}
        call = attrs.evolve(self._call_to(api), query=texts, body=encode(body))
        return await self.api[api].run(call)

    def check(self, api: str) -> None:
        self.api[api].requires(self._call_to(api))

    def may(self, api: str) -> bool:
        try:
            self.check(api)
        except AccessRefusedError:
            return False
        return True

    def _call_to(self, api: str) -> Call:
        names = [part[1:-1] for part in self.api[api].pattern if part.startswith("{")]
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
        return rendering.url(self.path, **{**self.query, TOKEN: None, **changes})

    def action_url(self, address: str | None = None) -> str:
        """Where a form posts to: the action at an address, by default this page's own, with a token."""
        address = address or self.here()
        return f"{address}{'&' if '?' in address else '?'}{TOKEN}={self.actions.new_token()}"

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
