"""From a request to its reply: guards, login, route, rule, handler, sync."""

from collections.abc import Callable, Iterable
from urllib.parse import parse_qsl

from twisted.logger import Logger

from qmesh.admin import authorization, guards
from qmesh.admin.call import Call
from qmesh.admin.connection import HttpConnection, Request
from qmesh.admin.console.rendering import error_page, load_templates
from qmesh.admin.errors import HttpError, bad_request
from qmesh.admin.node import Node
from qmesh.admin.replies import Reply, error_reply, json_reply
from qmesh.admin.routing import Route, Router
from qmesh.broker import AccessRefusedError, BrokerError, StoreError, User
from qmesh.net import Channel, ChannelFuture

_PROBES = (b"/livez", b"/readyz")  # they reveal nothing, and come under whatever name a load balancer has
_log = Logger()


class AdminServer:
    """One broker's HTTP side, shared by its ports. `in_thread` runs a slow task off the loop."""

    def __init__(self, node: Node, routes: Iterable[Route], in_thread: Callable[..., ChannelFuture[None]]) -> None:
        self.node = node
        self._in_thread = in_thread
        self._templates: ChannelFuture[None] | None = None
        self._router = Router(routes)

    def initialize(self, channel: Channel) -> None:
        channel.pipeline.add_last(HttpConnection(self), loop=self.node.broker.loop)

    async def identify(self, request: Request) -> User | HttpError:
        """The user, or the answer to give if the route needs one."""
        headers = request.requestHeaders
        try:
            guards.check_host(headers, request.host, self.node.hosts)
            guards.check_origin(headers)
            if (credentials := guards.credentials_in(headers)) is None:
                return guards.login_refusal(headers, "this needs a login: give a user and password by HTTP Basic")
            return await self.node.broker.users.log_in(credentials, request.client)
        except AccessRefusedError as error:
            return guards.login_refusal(headers, str(error))
        except HttpError as error:
            return error

    async def answer(self, request: Request) -> Reply:
        try:
            if _wants_page(request):
                self._templates = self._templates or self._in_thread(load_templates)
                await self._templates
            reply = await self._dispatch(request)
            if request.method == b"GET" and isinstance(reply.body, bytes):
                self.node.check_room(len(reply.body))
            return reply
        except Exception as error:
            self.node.broker.traffic.refused("HTTP", error)
            return error_page(_refusal_for(error)) if _wants_page(request) else self.reply_to_error(error)

    def reply_to_error(self, error: Exception) -> Reply:
        return error_reply(_refusal_for(error))

    async def _dispatch(self, request: Request) -> Reply:
        path, _, query = request.uri.partition(b"?")
        if path not in _PROBES:
            guards.check_host(request.requestHeaders, request.host, self.node.hosts)
        method = "GET" if request.method == b"HEAD" else request.method.decode("latin-1")
        route, found = self._router.find(method, path)
        if isinstance(request.login, HttpError) and route.requires is not authorization.public:
            raise request.login
        user = None if isinstance(request.login, HttpError) else request.login
        call = Call(self.node, user, found, _parse_query(query), request, bytes(request.body))
        result = await route.run(call)
        if isinstance(result, Reply):
            return result
        return Reply(status=204) if result is None else json_reply(result)


def _refusal_for(error: Exception) -> HttpError:
    """Call it while the error is being handled."""
    if isinstance(error, BrokerError):
        return HttpError.of(error)
    if isinstance(error, HttpError):
        return error
    if isinstance(error, StoreError):
        return HttpError(500, str(error))
    _log.failure("An HTTP request failed")
    return HttpError(500, "the request met a fault in qmesh: see the broker's log, and report it")


def _wants_page(request: Request) -> bool:
    accepted = guards.header(request.requestHeaders, "Accept") or ""
    return "text/html" in accepted and not request.uri.startswith(b"/api/")


def _parse_query(query: bytes) -> dict[str, str]:
    try:
        return dict(parse_qsl(query.decode(), keep_blank_values=True, errors="strict"))
    except ValueError:
        raise bad_request("the query string isn't UTF-8: percent-encode the UTF-8 of each value") from None
