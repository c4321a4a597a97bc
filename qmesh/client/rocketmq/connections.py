"""Connections to name servers and brokers, made on demand. Everything here is used on the client's loop."""

import contextlib
import enum
from collections import deque
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, TypeVar

import attrs
from twisted.internet.defer import Deferred

from qmesh.client.errors import (
    BrokerError,
    ClientError,
    ClientStateError,
    ConfigurationError,
    LoginRefusedError,
    RequestTimeoutError,
    UnreachableError,
)
from qmesh.client.rocketmq.url import Cluster
from qmesh.net import (
    Address,
    Bootstrap,
    ChannelFuture,
    ChannelInitializer,
    ChannelOptions,
    EventLoop,
    HandlerContext,
    ScheduledTask,
)
from qmesh.protocols.rocketmq.remoting import Remoting, RequestHandler, ResponseCallback
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.signing import LOGIN_REFUSED, AccessKey

T = TypeVar("T")

REQUEST_SECONDS = 10.0
"""How long a request may take, unless its caller chose a timeout."""

_OPTIONS = ChannelOptions(connect_timeout=3.0, close_timeout=3.0)
_SWEEP_SECONDS = 0.05
_APACHE_5_VERSION = 412  # V5_0_0_SNAPSHOT in Apache's MQVersion.
_WRITTEN = Command(Response.SUCCESS)


class ServerKind(enum.Enum):
    QMESH = enum.auto()
    APACHE_4 = enum.auto()
    APACHE_5 = enum.auto()

    @classmethod
    def of(cls, response: Command) -> "ServerKind":
        if response.language != "JAVA":
            return cls.QMESH
        return cls.APACHE_4 if 0 < response.version < _APACHE_5_VERSION else cls.APACHE_5


class _PendingRequest(NamedTuple):
    request: Command
    callback: ResponseCallback
    deadline: float


class Connection(Remoting):
    """A connection that accepts requests at once.

    While it connects, or the peer isn't reading, requests wait in a queue from which they are removed when they time
    out.
    """

    def __init__(
        self,
        loop: EventLoop,
        address: Address,
        handlers: Mapping[int, RequestHandler],
        on_close: Callable[["Connection"], object],
        options: ChannelOptions,
        key: AccessKey | None,
    ) -> None:
        super().__init__(handlers, key=key)
        self.loop = loop
        self.address = address
        self.is_open = False
        self.kind: ServerKind | None = None
        """Known once `ask` has had a response."""
        self.heartbeat_at: dict[object, float] = {}
        """When each producer's or consumer's heartbeat was last accepted here."""
        self.closed: ChannelFuture[None] = ChannelFuture(loop)
        self._report_close = on_close
        self._held: deque[_PendingRequest] = deque()
        self._sweeper: ScheduledTask | None = None
        self._is_wanted = True
        connecting = Bootstrap(loop, handler=ChannelInitializer(self.install), options=options).connect(address)
        connecting.add_done_callback(lambda done: loop.execute(self._connected, done.exception()))

    def submit(self, request: Command, callback: ResponseCallback, timeout: float) -> None:
        """Like `call`. For a one-way request, the callback comes once the connection has taken it."""
        if self.is_open and not self._held and self.channel.is_writable:
            self._write(request, callback, timeout)
            return
        self._held.append(_PendingRequest(request, callback, self.loop.clock.seconds() + timeout))
        if self._sweeper is None:
            self._sweeper = self.loop.schedule_periodic(_SWEEP_SECONDS, self._expire_held)

    async def ask(
        self, request: Command, timeout: float = REQUEST_SECONDS, accept: Container[int] = (Response.SUCCESS,)
    ) -> Command:
        """The response, if its code is one to accept, or else a `ClientError`."""
        answered: Deferred[tuple[Command | Exception]] = Deferred()
        self.submit(request, lambda outcome: answered.callback((outcome,)), timeout)
        (outcome,) = await answered
        if isinstance(outcome, Command):
            self.kind = self.kind or ServerKind.of(outcome)
            if outcome.code in accept:
                return outcome
        raise explain(self.address, outcome)

    async def find_kind(self, timeout: float = REQUEST_SECONDS) -> ServerKind:
        if self.kind is None:
            with contextlib.suppress(BrokerError):  # A refusal tells as much.
                await self.ask(Command(Request.CHECK_CLIENT_CONFIG, body=b"{}"), timeout)
        assert self.kind is not None
        return self.kind

    def disconnect(self, politely: bool = True) -> None:
        self._is_wanted = False
        if not self.is_open:
            self._end(UnreachableError(f"gave up connecting to {self.address}"))
        elif politely:
            self.hang_up()
        else:
            self.channel.abort()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        super().channel_writability_changed(ctx)
        self._write_held()

    def channel_inactive(self, ctx: HandlerContext) -> None:
        self._end(UnreachableError(f"the connection with {self.address} closed"))
        super().channel_inactive(ctx)

    def _connected(self, error: BaseException | None) -> None:
        if error is not None:
            self._end(UnreachableError(str(error)))
        elif not self._is_wanted:
            self.channel.abort()
        elif not self.is_closed:
            self.is_open = True
            self._write_held()

    def _write(self, request: Command, callback: ResponseCallback, timeout: float) -> None:
        if request.is_oneway:
            self.send(request)
            self.loop.execute(callback, _WRITTEN)
        else:
            self.call(request, callback, timeout)

    def _write_held(self) -> None:
        now = self.loop.clock.seconds()
        while self._held and self.is_open and self.channel.is_writable:
            request, callback, deadline = self._held.popleft()
            self._write(request, callback, deadline - now)

    def _expire_held(self) -> None:
        now = self.loop.clock.seconds()
        expired = [held for held in self._held if held.deadline <= now]
        self._held = deque(held for held in self._held if held.deadline > now)
        if not self._held and self._sweeper is not None:
            self._sweeper.cancel()
            self._sweeper = None
        for held in expired:
            held.callback(TimeoutError())

    def _end(self, error: ClientError) -> None:
        if self.closed.done():
            return
        self.is_open = self._is_wanted = False
        if self._sweeper is not None:
            self._sweeper.cancel()
        self._report_close(self)
        self.closed.set_result(None)
        while self._held:
            self._held.popleft().callback(error)


class Connections:
    """At most one connection to each address."""

    def __init__(
        self,
        loop: EventLoop,
        cluster: Cluster,
        handlers: Mapping[int, RequestHandler],
        on_close: Callable[[Connection], object],
    ) -> None:
        self._tls = cluster.tls
        self._options = attrs.evolve(_OPTIONS, tls=cluster.tls.load() if cluster.tls else None)
        self._key = cluster.access_key
        self._loop = loop
        self._handlers = handlers
        self._on_close = on_close
        self._by_address: dict[Address, Connection] = {}
        self._is_closed = False

    def to(self, address: Address) -> Connection:
        """The connection to an address. Use it at once, since it is replaced when it closes."""
        connection = self._by_address.get(address)
        if connection is None:
            if self._is_closed:
                raise ClientStateError("the client has been shut down")
            self._renew_certificate()
            connection = Connection(self._loop, address, self._handlers, self._forget, self._options, self._key)
            self._by_address[address] = connection
        return connection

    def current(self) -> list[Connection]:
        return list(self._by_address.values())

    def close(self) -> ChannelFuture[None]:
        self._is_closed = True
        connections = self.current()
        for connection in connections:
            connection.disconnect()
        return ChannelFuture.all_done(connection.closed for connection in connections)

    def _renew_certificate(self) -> None:
        """Reload the client certificate, which may have been renewed. If its files can't be read, keep the last one."""
        if self._tls and self._tls.certificate:
            with contextlib.suppress(ConfigurationError):
                self._options = attrs.evolve(_OPTIONS, tls=self._tls.load())

    def _forget(self, connection: Connection) -> None:
        del self._by_address[connection.address]
        if not self._is_closed:
            self._on_close(connection)


def explain(address: Address, outcome: Command | Exception) -> ClientError:
    """The error for a refusal, or for what came in place of a response."""
    if isinstance(outcome, Command):
        remark = " ".join((outcome.remark or "no reason given")[:1000].split())
        kind = LoginRefusedError if remark.startswith(LOGIN_REFUSED) else BrokerError
        return kind(f"{address} refused with code {outcome.code}: {remark}", outcome.code)
    if isinstance(outcome, ClientError):
        return outcome
    if isinstance(outcome, TimeoutError):
        return RequestTimeoutError(f"{address} did not answer in time: check the server, or allow a longer timeout")
    return UnreachableError(str(outcome))


def read_response(read: Callable[..., T], *args: Any) -> T:
    """Call a decoder, and turn its failure into a `BrokerError`."""
    try:
        return read(*args)
    except Malformed as error:
        raise BrokerError(f"a server's response can't be read: {error}", error.code) from None


def body_of(response: Command, shape: type[T]) -> T:
    return read_response(lambda: decode_body(response.body, shape))


def integer_of(response: Command, field: str) -> int:
    return read_response(response.integer, field)
