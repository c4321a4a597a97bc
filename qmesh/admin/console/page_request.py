"""A request for a console page: its user, its calls to the API, and its reply."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast
from urllib.parse import parse_qsl, quote

import attrs
import msgspec

from qmesh.admin import authorization, guards, views
from qmesh.admin.call import Call
from qmesh.admin.connection import FORM_BYTES_MAX, form_too_large
from qmesh.admin.console import rendering
from qmesh.admin.console.actions import Actions
from qmesh.admin.console.charts import Span
from qmesh.admin.console.sessions import Sessions
from qmesh.admin.errors import HttpError, bad_request
from qmesh.admin.replies import Reply, encode
from qmesh.admin.routing import Route
from qmesh.broker import DEFAULT_EXCHANGE, AccessRefusedError, NotFoundError, Right
from qmesh.net import Address

REFRESH_SECONDS = 3
ROWS = 50
TOKEN = "once"
"""The parameter in a form's address that makes it act once."""

_SCHEMES = {"amqp": "amqp", "nameserver": "rocketmq", "http": "http"}


@attrs.frozen
class PageRequest:
    """An `api` argument names a route, as in `GET /api/topics/{topic}`. The page's query fills in its path."""

    api: Mapping[str, Route]
    sessions: Sessions
    actions: Actions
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
        if len(self.call.body) > FORM_BYTES_MAX:
            raise form_too_large()
        return dict(parse_qsl(self.call.body.decode(errors="replace"), keep_blank_values=True))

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

    def name(self, kind: str) -> str:
        """The name that the address gives for a `queue`, a `vhost` or the like."""
        if kind not in self.query:
            raise bad_request(f"the address names no {kind}: choose one from its list")
        return self.query[kind]

    def naming(self, **names: str) -> "PageRequest":
        """This request, with further names for the paths of routes."""
        return attrs.evolve(self, call=attrs.evolve(self.call, query={**self.query, **names}))

    async def fetch(self, api: str, body: object = None, **query: object) -> Any:
        """The route's JSON. A list must be asked for by the page."""
        result = await self.run(api, body, **query)
        data = result.body if isinstance(result, Reply) else encode(result)
        return msgspec.json.decode(data if isinstance(data, bytes) else b"".join([piece async for piece in data]))

    async def numbered_page(self, api: str) -> Any:
        """The page that the query asks for, of a list in RabbitMQ's style. The filter also matches what a row shows."""
        chosen = self._chosen("page", "sort", "sort_reverse")
        return await self.fetch(api, page_size=ROWS, search=self.query.get("name", ""), **chosen)

    async def cursor_page(self, api: str, limit: int = ROWS) -> Any:
        return await self.fetch(api, limit=limit, **self._chosen("cursor", "name", "key", "partition", "offset"))

    def span(self, kept_ms: int) -> Span:
        """The time that the query asks the charts to show, of a history that is `kept_ms` long."""
        return Span.chosen(self.query.get("span"), kept_ms, self.call.broker.scheduler.now_ms())

    async def exists(self, api: str) -> bool:
        try:
            await self.run(api)
        except (NotFoundError, HttpError) as error:
            if isinstance(error, HttpError) and error.status != 404:
                raise
            return False
        return True

    def _chosen(self, *names: str) -> dict[str, str]:
        return {name: self.query[name] for name in names if name in self.query}

    async def run(self, api: str, body: object = None, **query: object) -> Any:
        texts = {name: str(value) for name, value in query.items()}
        call = attrs.evolve(self._call_to(api), query=texts, body=encode(body))
        return await self.api[api].run(call)

    def check(self, api: str) -> None:
        self.api[api].requires(self._call_to(api))

    def may(self, api: str, **names: str) -> bool:
        try:
            self.naming(**names).check(api)
        except AccessRefusedError:
            return False
        return True

    def check_right(self, right: Right, name: str) -> None:
        """For a route that leaves this check to its handler. The name is in the query's virtual host."""
        self.call.user.check(right, self.name("vhost"), name)

    def _call_to(self, api: str) -> Call:
        names = [part[1:-1] for part in self.api[api].pattern if part.startswith("{")]
        return attrs.evolve(self.call, path={name: self.name(name) for name in names})

    def show(self, template: str, status: int = 200, **values: Any) -> Reply:
        return rendering.render(template, status, request=self, **values)

    def show_live(self, template: str, at_first: bool, **values: Any) -> Reply:
        """A page that can reload itself. While it does, it must have no field to type in."""
        live = self.call.flag("live") if "live" in self.query else at_first
        page = self.show(template, live=live, **values)
        return attrs.evolve(page, headers={"Refresh": str(REFRESH_SECONDS)}) if live else page

    # For templates

    @property
    def sees_all(self) -> bool:
        return authorization.sees_all(self.call.user)

    def has_right(self, right: str, vhost: str, name: str) -> bool:
        return self.call.user.may(Right(right), vhost, name or DEFAULT_EXCHANGE)

    def hosts_with_right(self, right: str) -> list[str]:
        """The virtual hosts in which the user has that right on some name. `^$` is RabbitMQ's way to say none."""
        user, hosts = self.call.user, sorted(self.call.broker.virtual_hosts)
        granted = {vhost for vhost, each in user.permissions.items() if getattr(each, right) not in ("", "^$")}
        return [vhost for vhost in hosts if user.unrestricted or vhost in granted]

    def field(self, name: str, default: str = "") -> str:
        """What a form's field shows: after a refusal, that is what the user had typed."""
        return self.form.get(name, "") if self.refusal else default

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
