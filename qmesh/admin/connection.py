"""One HTTP connection: twisted.web's parser on a qmesh channel, within bounds.

Input is fed to the parser in small pieces, and not at all while a login is checked or a request is answered. So a body
is judged before it is kept, and pipelined requests wait in the socket. It all runs on the core's loop.
"""

# twisted.web has no types, and `untyped_calls_exclude` doesn't reach the methods that a subclass inherits.
# mypy: allow-untyped-calls

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectionDone
from twisted.logger import Logger
from twisted.python.failure import Failure
from twisted.web import http

from qmesh.admin.console.rendering import error_page
from qmesh.admin.errors import HttpError, bad_request
from qmesh.admin.guards import SECURITY_HEADERS, client_of
from qmesh.admin.replies import Reply, error_reply
from qmesh.broker import BrokerError, StoreError, User
from qmesh.net import (
    ConnectionLimit,
    HandlerContext,
    InboundHandler,
    MemoryCharge,
    MemoryUse,
    ReadTimeout,
    ScheduledTask,
)

if TYPE_CHECKING:
    from qmesh.admin.server import AdminServer

KIB, MIB = 1 << 10, 1 << 20
HEAD_BYTES_MAX = 16 * KIB
HEADERS_MAX = 100
ANONYMOUS_BODY_BYTES_MAX = 4 * KIB
FORM_BYTES_MAX = 64 * KIB  # the console checks its own login only once the body is in
USER_BODY_BYTES_MAX = 4 * MIB
ADMINISTRATOR_BODY_BYTES_MAX = 32 * MIB
HEAD_SECONDS = 10.0
BODY_SECONDS = 60.0
IDLE_SECONDS = 60.0
STALL_SECONDS = 60.0

_FEED_BYTES = 4 * KIB
_UNREAD_BYTES_MAX = 16 * KIB
_LINGER_SECONDS = 2.0

_log = Logger()


class Request(http.Request):
    channel: _Parser
    client: Any
    host: Any

    def __init__(self, channel: _Parser, queued: bool = False) -> None:
        super().__init__(channel, parsePOSTFormSubmission=False)
        self._connection = channel.connection
        self.body = bytearray()
        self.login: User | HttpError | None = None
        """None while it is being checked."""

    @property
    def is_abandoned(self) -> bool:
        """Whether its client has gone."""
        return not self._connection.is_open

    def gotLength(self, length: int | None) -> None:
        self._connection.head_received(self, length or 0)

    def handleContentChunk(self, data: bytes) -> None:
        self.body += data

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        self.method, self.uri, self.clientproto = command, path, version
        self._connection.body_received()


class _Parser(http.HTTPChannel):
    requestFactory: Any = Request
    maxHeaders = HEADERS_MAX
    totalHeadersSize = MAX_LENGTH = HEAD_BYTES_MAX

    def __init__(self, connection: HttpConnection) -> None:
        super().__init__()
        self.connection = connection

    def lineLengthExceeded(self, line: bytes) -> None:
        self._respondToBadRequestAndDisconnect()

    def _respondToBadRequestAndDisconnect(self) -> None:
        self.connection.refuse(_malformed())


class _Transport:
    """As much of a Twisted transport as the parser uses. The connection does the flow control itself."""

    def __init__(self, ctx: HandlerContext) -> None:
        self._ctx = ctx
        self.disconnecting = False

    def write(self, data: bytes) -> None:
        if not self.disconnecting:
            self._ctx.write_and_flush(data)

    def writeSequence(self, pieces: list[bytes]) -> None:
        self.write(b"".join(pieces))

    def loseConnection(self) -> None:
        self.disconnecting = True
        self._ctx.close()

    def getPeer(self) -> Any:
        return self._ctx.channel.remote_address

    def getHost(self) -> Any:
        return self._ctx.channel.local_address


class HttpConnection(InboundHandler):
    sharable = False

    def __init__(self, server: AdminServer) -> None:
        self._server = server
        self._loop = server.node.broker.loop
        self._unread = bytearray()
        self._request: Request | None = None  # from its head until it is answered
        self._is_complete = False
        self._is_idle = False
        self._declared_bytes = 0
        self._timer: ScheduledTask | ReadTimeout | None = None
        self._drained: Deferred[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._channel.is_active

    def handler_added(self, ctx: HandlerContext) -> None:
        self._ctx, self._channel = ctx, ctx.channel
        ConnectionLimit.set_idle(ctx.channel, True)
        self._unfinished = MemoryCharge(ctx.channel.memory, MemoryUse.UNFINISHED)
        self._held = MemoryCharge(ctx.channel.memory, MemoryUse.HELD)
        self._transport = _Transport(ctx)
        self._parser = _Parser(self)
        self._parser.makeConnection(self._transport)
        self._expect_head()

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._transport.disconnecting = True
        self._cancel_timer()
        self._parser.connectionLost(Failure(ConnectionDone()))
        del self._parser  # It refers back to us, and a cycle would wait for the garbage collector.
        self._wake_writer()

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        if not self._transport.disconnecting:
            self._unread += data
            self._feed()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if self._channel.is_writable:
            self._wake_writer()

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        if isinstance(error, ConnectionError):  # browsers and probes hang up as they please
            self._channel.abort()
        else:
            ctx.fire_exception_caught(error)

    # Reading

    def head_received(self, request: Request, declared_bytes: int) -> None:
        if self._transport.disconnecting:
            return
        self._request, self._declared_bytes, self._is_idle = request, declared_bytes, False
        self._expect("body", BODY_SECONDS)
        request.client = client_of(request.requestHeaders, self._parser._version, self._channel.remote_address)
        checking = Deferred.fromCoroutine(self._server.identify(request))
        checking.addCallbacks(self._identified, self._failed, (request,))

    def body_received(self) -> None:
        self._is_complete = True
        if not self._transport.disconnecting:
            self._cancel_timer()
            self._answer_when_ready()

    def refuse(self, error: HttpError, describe: Callable[[HttpError], Reply] = error_reply) -> None:
        """Answer before the request has all arrived. Closing at once would reset the connection and lose that."""
        if self._transport.disconnecting:
            return
        reply = describe(error)
        headers = [(name.encode(), each.encode()) for name, values in _headers_of(reply).items() for each in values]
        status = b"%d" % reply.status, http.RESPONSES[reply.status]
        self._parser.writeHeaders(b"HTTP/1.1", *status, [*headers, (b"Connection", b"close")])
        self._parser.write(reply.body)
        self._transport.disconnecting = self._channel.auto_read = True
        self._unread.clear()
        self._unfinished.set(0)
        self._set_timer(_LINGER_SECONDS, self._channel.close)

    def _feed(self) -> None:
        while self._unread and not (self._transport.disconnecting or self._is_waiting()):
            if self._is_idle:
                self._expect_head()
            piece = bytes(self._unread[:_FEED_BYTES])
            del self._unread[:_FEED_BYTES]
            try:
                self._parser.dataReceived(piece)
            except ValueError:  # a Content-Length of more digits than Python converts
                self.refuse(_malformed())
            if self._request is not None and not self._is_complete:
                self._judge_body(self._request)
        if self._channel.auto_read != (has_room := len(self._unread) < _UNREAD_BYTES_MAX):
            self._channel.auto_read = has_room

    def _is_waiting(self) -> bool:
        return self._request is not None and (self._is_complete or self._request.login is None)

    def _identified(self, login: User | HttpError, request: Request) -> None:
        request.login = login
        if not isinstance(login, HttpError):
            ConnectionLimit.set_idle(self._channel, False)
        self._judge_body(request)
        if self._is_complete:
            self._answer_when_ready()
        elif self._unread:
            self._loop.execute(self._feed)

    def _judge_body(self, request: Request) -> None:
        size, login = max(self._declared_bytes, len(request.body)), request.login
        if size <= ANONYMOUS_BODY_BYTES_MAX or login is None or self._transport.disconnecting:
            return
        if isinstance(login, HttpError):
            if not _is_browsers_form(request):
                self.refuse(login)
            elif size > FORM_BYTES_MAX:
                self.refuse(form_too_large(), error_page)
        elif size > (most := ADMINISTRATOR_BODY_BYTES_MAX if login.is_administrator else USER_BODY_BYTES_MAX):
            self.refuse(HttpError(413, f"the body is over this user's limit of {most // MIB} MiB: send less at a time"))
        else:
            self._held.set(len(request.body) if self._is_complete else 0)
            self._unfinished.set(0 if self._is_complete else len(request.body))

    # Answering

    def _answer_when_ready(self) -> None:
        """In a task of its own, so that a run of pipelined requests neither deepens the stack nor holds the loop."""
        if (request := self._request) is not None and request.login is not None:
            ConnectionLimit.set_idle(self._channel, False)
            self._judge_body(request)
            self._loop.execute(lambda: Deferred.fromCoroutine(self._answer(request)).addErrback(self._failed))

    async def _answer(self, request: Request) -> None:
        if not await self._has_room():
            return
        reply = await self._server.answer(request)
        if isinstance(reply.body, bytes):
            begin_reply(request, reply, reply.body)
        else:
            async with aclosing(reply.body):
                await self._stream(request, reply, reply.body)
        if not self._transport.disconnecting:
            self._request, self._is_complete, self._is_idle = None, False, True
            self._held.set(0)
            ConnectionLimit.set_idle(self._channel, True)
            self._watch_output(IDLE_SECONDS)
            request.finish()
            self._feed()

    async def _stream(self, request: Request, reply: Reply, pieces: AsyncGenerator[bytes, None]) -> None:
        try:
            first = await anext(pieces, b"")
        except Exception as error:
            reply = self._server.reply_to_error(error)
            begin_reply(request, reply, reply.body)
            return
        begin_reply(request, reply, first)
        while request.method != b"HEAD" and await self._has_room() and (piece := await anext(pieces, None)) is not None:
            request.write(piece)

    async def _has_room(self) -> bool:
        """Wait until the client takes more. False if it has gone."""
        if not self._transport.disconnecting:
            await self._server.node.yield_to_loop()
        if not (self._channel.is_writable or self._transport.disconnecting):
            self._drained = Deferred()
            self._watch_output(STALL_SECONDS)
            await self._drained
            self._cancel_timer()
        return not self._transport.disconnecting

    def _wake_writer(self) -> None:
        drained, self._drained = self._drained, None
        if drained is not None:
            drained.callback(None)

    def _failed(self, failure: Failure) -> None:
        """Cutting the connection short is the only way left to tell the client that the reply isn't whole."""
        if failure.check(HttpError, BrokerError, StoreError):
            _log.warn("An HTTP reply was cut short: {why}", why=failure.value)
        else:
            _log.failure("An HTTP request failed", failure)
        self._transport.disconnecting = True
        self._channel.abort()

    # Time

    def _expect_head(self) -> None:
        self._is_idle = False
        self._expect("headers", HEAD_SECONDS)

    def _expect(self, part: str, seconds: float) -> None:
        self._cancel_timer()
        self._timer = ReadTimeout(self._ctx, seconds, self._too_slow, part, seconds)

    def _too_slow(self, part: str, seconds: float) -> None:
        if self._channel.connection.bytes_read:
            self.refuse(HttpError(408, f"the request's {part} took over {seconds:.0f} s to arrive: send it again"))
        else:  # a browser's spare connection, which would take a 408 for the answer to its next request
            self._channel.close()

    def _watch_output(self, patience: float) -> None:
        """Close once the client has taken nothing for that long."""
        self._set_timer(patience, self._check_output, patience, self._channel.last_drain_at)

    def _check_output(self, patience: float, drained_before: float, has_polled: bool = False) -> None:
        if self._channel.last_drain_at > drained_before:
            self._watch_output(patience)
        elif not has_polled:  # its next request may have waited through a long turn
            self._set_timer(0, self._check_output, patience, drained_before, True)
        else:
            self._channel.close()

    def _set_timer(self, seconds: float, task: Any, *args: Any) -> None:
        self._cancel_timer()
        self._timer = self._loop.schedule(seconds, task, *args)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


def begin_reply(request: http.Request, reply: Reply, data: object) -> None:
    request.setResponseCode(reply.status)
    for name, values in _headers_of(reply).items():
        request.responseHeaders.setRawHeaders(name, values)
    request.write(data)


def _headers_of(reply: Reply) -> dict[str, list[str]]:
    headers = {**SECURITY_HEADERS, **reply.headers}
    if reply.body:
        headers["Content-Type"] = reply.content_type
    if isinstance(reply.body, bytes) and reply.status not in http.NO_BODY_CODES:
        headers["Content-Length"] = str(len(reply.body))
    return {name: [value] if isinstance(value, str) else value for name, value in headers.items()}


def _malformed() -> HttpError:
    return bad_request(
        f"the request is malformed, or has over {HEADERS_MAX} headers or {HEAD_BYTES_MAX // KIB} KiB of them: "
        "send plain HTTP/1.1"
    )


def form_too_large() -> HttpError:
    return HttpError(413, f"the form is over {FORM_BYTES_MAX // KIB} KiB: use the qmesh command")


def _is_browsers_form(request: Request) -> bool:
    is_form = request.getHeader(b"Content-Type") == b"application/x-www-form-urlencoded"
    return is_form and request.requestHeaders.hasHeader(b"Origin")
