"""The base of a protocol's last handler, which joins one client to the core."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Any

from twisted.internet.defer import CancelledError, Deferred

from qmesh.broker.access import Credentials
from qmesh.broker.broker import Broker
from qmesh.broker.errors import AccessRefusedError, BrokerError
from qmesh.broker.session.session import Session
from qmesh.net import DuplexHandler, HandlerContext, LoginLimitError, LoginLimits, TimeSlice

LOGIN_SECONDS = 10
LOGIN_BYTES_MAX = 64 * 1024
UNREAD_BYTES_MAX = 4 * 2**20
"""A client's requests wait while it has this much output to read."""


class SessionHandler(DuplexHandler, ABC):
    """Handles a client's messages one at a time, and opens and closes its `Session`.

    Add it to the pipeline with `loop=broker.loop`. End the connection with `hang_up`, because closing the channel
    itself means that the broker is stopping.
    """

    sharable = False

    protocol: str
    """The name to show in the list of connections."""
    ctx: HandlerContext

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self._session: Session | None = None
        self._waiting: deque[Any] = deque()
        self._work: Deferred[None] | None = None
        self._writable: Deferred[None] | None = None
        self._is_working = self._is_closed = False

    @abstractmethod
    async def message_received(self, message: Any) -> None:
        """Handle what the decoder before this handler produced. The client's later messages wait until it returns."""

    @abstractmethod
    def send_error(self, reason: str) -> None:
        """Write to the client why its connection is about to be closed."""

    def refused(self, error: BrokerError) -> None:
        """`message_received` raised this. Override it to answer the client and go on."""
        self.evict(str(error))

    @property
    def is_logged_in(self) -> bool:
        return self._session is not None

    @property
    def session(self) -> Session:
        if self._session is None or self._is_closed:
            raise AccessRefusedError("this needs a login: log in first")
        return self._session

    async def log_in(
        self, credentials: Credentials, virtual_host: str = "/", properties: Mapping[str, Any] | None = None
    ) -> None:
        """Open `session`. `properties` are what the client says of itself."""
        if self._session is not None:
            raise AccessRefusedError("this connection has logged in already: open another")
        user = await self.broker.users.log_in(credentials, self.ctx.channel.remote_address)
        if self._is_closed:
            raise CancelledError
        self._session = Session(self.broker, user, virtual_host)
        self._session.register(self.protocol, self.ctx.channel, self.evict, properties=properties)
        LoginLimits.lift(self.ctx.channel)

    def evict(self, reason: str) -> None:
        if not self._is_closed:
            self.send_error(reason)
            self.hang_up()

    def hang_up(self) -> None:
        """Close the session and then the connection, once what was written has been sent."""
        self._release()
        self.ctx.close()

    # The pipeline's events

    def handler_added(self, ctx: HandlerContext) -> None:
        self.ctx = ctx
        self._time_slice = TimeSlice(ctx.channel, ctx.loop)
        ctx.pipeline.add_first(LoginLimits(LOGIN_SECONDS, LOGIN_BYTES_MAX))

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        if self._is_closed:
            return
        self._waiting.append(message)
        if self._is_working:
            ctx.channel.auto_read = False
        else:
            self._is_working = True
            self._work = Deferred.fromCoroutine(self._handle_waiting())

    def channel_read_complete(self, ctx: HandlerContext) -> None:
        ctx.flush()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if ctx.channel.is_writable:
            if self._session is not None:
                self._session.resume_consumers()
            if self._writable is not None:
                writable, self._writable = self._writable, None
                writable.callback(None)

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        """Override it to answer the decoder's errors with `evict`. Any other is logged, and ends the connection."""
        if isinstance(error, LoginLimitError):
            self.evict(str(error))
        else:
            self._release()
            ctx.fire_exception_caught(error)

    def close(self, ctx: HandlerContext) -> None:
        if not self._is_closed:
            self.send_error("the broker is stopping")
            self._release(broker_is_stopping=True)
        ctx.close()

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._release()
        if self._work is not None:
            ctx.loop.try_execute(self._work.cancel)

    async def _handle_waiting(self) -> None:
        channel = self.ctx.channel
        while self._waiting:
            try:
                if channel.buffered_bytes > UNREAD_BYTES_MAX and not channel.is_writable:
                    self._writable = Deferred()
                    await self._writable
                else:
                    if self._time_slice.is_over():
                        await self._next_turn()
                    if self._waiting:
                        await self.message_received(self._waiting.popleft())
            except CancelledError:
                return
            except BrokerError as error:
                self.refused(error)
            except Exception as error:
                self.exception_caught(self.ctx, error)
            if self._work is not None and not self._work.called:  # we have waited, so no end of a read will flush
                self.ctx.flush()
        self._is_working = False
        if not channel.auto_read:
            channel.auto_read = True

    def _next_turn(self) -> Deferred[None]:
        turn: Deferred[None] = Deferred()
        self._time_slice.defer(lambda: turn.callback(None))
        return turn

    def _release(self, broker_is_stopping: bool = False) -> None:
        self._is_closed = True
        self._waiting.clear()
        if self._session is not None:
            self._session.close(broker_is_stopping)
