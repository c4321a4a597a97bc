"""The base of a protocol's last handler, which joins one client to the core."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Any

from twisted.internet.defer import CancelledError, Deferred

from qmesh.broker.access import Credentials
from qmesh.broker.broker import Broker
from qmesh.broker.errors import AccessRefusedError, BrokerError
from qmesh.broker.session.pending import OBJECT_BYTES, PendingMessages
from qmesh.broker.session.session import Session
from qmesh.net import (
    Address,
    DecoderError,
    DuplexHandler,
    HandlerContext,
    LoginLimitError,
    LoginLimits,
    MemoryCharge,
    MemoryUse,
    ScheduledTask,
    ThrottledWarning,
    TimeSlice,
)

LOGIN_SECONDS = 10
LOGIN_BYTES_MAX = 64 * 1024
HELD_BYTES_MAX = 2**20
"""A client isn't read while this much of its input waits for a full disk, or of its replies for a sync."""
UNREAD_REPLY_BYTES_MAX = 4 * 2**20
"""A client's messages wait once they have caused this much output that it hasn't read."""
PROBE_SECONDS = 5
CLOSE_SECONDS = 30
"""How long a connection that is ending waits for the sync that its last replies need."""

_LOGGED_CHARACTERS_MAX = 1000
_warn_before_login = ThrottledWarning("Turned away the {protocol} client at {peer}: {reason!r}")


class SessionHandler(DuplexHandler, ABC):
    """Handles a client's messages one at a time, and opens and closes its `Session`.

    It applies the limits before the login, the resource alarm and the memory budget, and shares the loop's time with
    other clients. Add it to the pipeline with `loop=broker.loop`, behind a decoder that passes on messages or lists of
    them. End the connection with `hang_up`, because closing the channel itself means that the broker is stopping.
    """

    sharable = False

    protocol: str
    """The name to show in the list of connections."""
    input_errors: tuple[type[Exception], ...] = (DecoderError,)
    """What the decoder or `message_received` raises for a client's mistake. The earlier messages are still handled."""
    heartbeat: bytes | None = None
    """Bytes that clients ignore. They are sent to a client that isn't being read, to find out whether it has gone."""
    ctx: HandlerContext

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self._session: Session | None = None
        self._pending = PendingMessages(broker.alarm, self)
        self._input_error: Exception | None = None
        self._suspended: Deferred[None] | None = None  # a `message_received` that is waiting for something
        self._replies: deque[bytes] = deque()  # those that wait for a sync
        self._reply_bytes = 0
        self._unread_bytes_max: int | None = None
        self._eviction_reason: str | None = None
        self._probe: ScheduledTask | None = None
        self._close_timer: ScheduledTask | None = None
        self._is_handling = self._is_paused = self._is_flush_due = self._is_closed = False

    # What a protocol writes

    @abstractmethod
    async def message_received(self, message: Any) -> None:
        """Handle what the decoder before this handler produced. The client's later messages wait until it returns."""

    @abstractmethod
    def send_error(self, reason: str) -> None:
        """Write to the client why its connection is about to be closed."""

    def refused(self, error: Exception) -> None:
        """Takes each `BrokerError`, and each of the `input_errors`. Override it to answer the client and go on."""
        self.evict(str(error))

    def stores_messages(self, message: Any) -> bool:
        """Whether handling this publishes. It then waits while the disk is full or behind, as do later messages."""
        return False

    def may_overtake(self, message: Any) -> bool:
        """Whether this may pass messages that wait for a full disk. Acknowledgements should, since they free it."""
        return False

    def size_of(self, message: Any) -> int:
        """Its bytes, which count against the memory budget while it waits."""
        return len(message) if isinstance(message, bytes) else 0

    # What a protocol calls

    @property
    def is_logged_in(self) -> bool:
        return self._session is not None

    @property
    def session(self) -> Session:
        if self._session is None or self._is_closed:
            raise AccessRefusedError("this needs a login: log in first")
        return self._session

    async def log_in(
        self,
        credentials: Credentials,
        virtual_host: str = "/",
        properties: Mapping[str, Any] | None = None,
        *,
        peer: Address | None = None,
    ) -> None:
        """Open `session`. `properties` are what the client says of itself. Over HTTP, `client_address` gives `peer`."""
        if self._session is not None:
            raise AccessRefusedError("this connection has logged in already: open another")
        peer = peer or self.ctx.channel.remote_address
        user = await self.broker.users.log_in(credentials, peer)
        if self._is_closed:
            raise CancelledError
        session = Session(self.broker, user, virtual_host)
        session.register(self.protocol, self.ctx.channel, self.evict, properties=properties)
        self._session = session
        self._session.watch_alarm(self._retry)
        LoginLimits.lift(self.ctx.channel)

    def reply_when_synced(self, reply: bytes) -> None:
        """Write `reply` once everything done so far is on disk. Later messages don't wait, and replies keep order."""
        self._replies.append(reply)
        self._reply_bytes += OBJECT_BYTES + len(reply)
        self.broker.when_synced(self._send_reply, self._sync_failed)

    def evict(self, reason: str) -> None:
        """`hang_up`, and give the client and the log the reason."""
        if self._is_closed:
            return
        self.broker.traffic.refused(self.protocol, reason)
        facts = {"protocol": self.protocol, "peer": self.ctx.channel.remote_address}
        if self._session is None:
            _warn_before_login(reason=reason[:_LOGGED_CHARACTERS_MAX], **facts)
        else:
            user, format = self._session.user, "Closing the {protocol} connection of {user!r} at {peer}: {reason!r}"
            user.warn(format, user=user.name, reason=reason[:_LOGGED_CHARACTERS_MAX], **facts)
        self._eviction_reason = reason
        self.hang_up()

    def hang_up(self) -> None:
        """Close the session now, and the connection once the client has been sent the replies that it is owed."""
        if self._is_closed:
            return
        self._release()
        if self._replies:
            self._close_timer = self.ctx.loop.schedule(CLOSE_SECONDS, self._close_connection)
        else:
            self._close_connection()

    # The pipeline's events

    def handler_added(self, ctx: HandlerContext) -> None:
        self.ctx = ctx
        self._time_slice = TimeSlice(ctx.channel, ctx.loop, self.broker.when_others_are_synced)
        self._memory = MemoryCharge(ctx.channel.memory, MemoryUse.HELD)
        ctx.pipeline.add_first(LoginLimits(LOGIN_SECONDS, LOGIN_BYTES_MAX))

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        if not self._is_closed:
            self._pending.unseen.extend(message if type(message) is list else (message,))
            self._time_slice.run(self._work)

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if ctx.channel.is_writable:
            if self._session is not None:
                self._session.resume_consumers()
            self._unread_bytes_max = None
            self._retry()

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        """An error that isn't the client's mistake is logged, and ends the connection."""
        if isinstance(error, self.input_errors):
            self._input_error = self._input_error or error
            self._time_slice.run(self._work)
        elif isinstance(error, LoginLimitError | TimeoutError):
            self.evict(str(error))
        else:
            if not (self._is_closed or isinstance(error, OSError)):
                self.send_error("the broker failed: its log has the cause")
            self._release()
            ctx.fire_exception_caught(error)

    def close(self, ctx: HandlerContext) -> None:
        if not self._is_closed:
            self._eviction_reason = "the broker is stopping"
            self._release(broker_is_stopping=True)
        self._close_connection()

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._release()
        self._replies.clear()
        if self._close_timer is not None:
            self._close_timer.cancel()
        if self._suspended is not None:
            ctx.loop.try_execute(self._suspended.cancel)

    # Handling messages

    def _retry(self) -> None:
        """What the next message waits for may have changed."""
        if self._pending or self._is_handling:
            self._time_slice.defer(self._work)

    def _work(self) -> None:
        if not self._is_handling:
            self._is_handling = True
            handling = Deferred.fromCoroutine(self._handle_pending())
            self._suspended = handling if self._is_handling else None
        if self._input_error is not None and not (self._pending or self._is_handling or self._is_closed):
            error, self._input_error = self._input_error, None
            self.refused(error)
        self.ctx.flush()
        self._review_reading()

    async def _handle_pending(self) -> None:
        """Handles messages until the turn is over, or one of them has had to wait."""
        while self._reply_bytes <= HELD_BYTES_MAX and not self._has_unread_replies():
            if (message := self._pending.take()) is None:
                break
            try:
                await self.message_received(message)
            except CancelledError:
                return
            except Exception as error:
                if isinstance(error, (BrokerError, *self.input_errors)):
                    self.refused(error)
                else:
                    self.exception_caught(self.ctx, error)
            if self._suspended is not None or (self._pending and self._time_slice.is_over()):
                self._time_slice.defer(self._work)
                break
        self._is_handling, self._suspended = False, None

    def _has_unread_replies(self) -> bool:
        """Deliveries stop when the channel isn't writable, so only what is written after that counts."""
        channel = self.ctx.channel
        if channel.is_writable:
            return False
        self._unread_bytes_max = self._unread_bytes_max or channel.buffered_bytes + UNREAD_REPLY_BYTES_MAX
        return channel.buffered_bytes > self._unread_bytes_max

    def _review_reading(self) -> None:
        """Stop reading while messages wait. On a full disk read on for a while, since acknowledgements may follow."""
        channel, pending = self.ctx.channel, self._pending
        self._memory.set(pending.total_bytes)
        must_stop = not self._is_closed and (self._is_handling or pending.unseen or pending.held_bytes > HELD_BYTES_MAX)
        may_last = bool(must_stop) and (self.broker.alarm.blocked_reason is not None or self._has_unread_replies())
        # A paused channel stays open if its peer hangs up, so that what the peer has sent is still handled.
        if (is_paused := bool(must_stop) and not may_last) != self._is_paused:
            self._is_paused = is_paused
            (channel.inbox.pause if is_paused else channel.inbox.resume)(self)
        if channel.auto_read == may_last:
            channel.auto_read = not may_last
        if may_last and self._probe is None and self.heartbeat is not None:
            self._probe = self.ctx.loop.schedule_periodic(PROBE_SECONDS, self.ctx.write_and_flush, self.heartbeat)
        elif not may_last and self._probe is not None:
            self._probe.cancel()
            self._probe = None

    # Replies, and the end

    def _send_reply(self) -> None:
        if not self._replies:  # the connection has closed
            return
        was_full, reply = self._reply_bytes > HELD_BYTES_MAX, self._replies.popleft()
        self._reply_bytes -= OBJECT_BYTES + len(reply)
        self.ctx.write(reply)
        if was_full:
            self._retry()
        if not self._replies and self._is_closed:
            self._close_connection()
        elif not self._replies:
            self.ctx.flush()
        elif not self._is_flush_due:  # the same sync may have more for us
            self._is_flush_due = self.ctx.loop.try_execute(self._flush_replies)

    def _flush_replies(self) -> None:
        self._is_flush_due = False
        self.ctx.flush()

    def _sync_failed(self, error: Exception) -> None:
        if self._replies:
            self._replies.clear()
            self._eviction_reason = str(error)
            self._release()
            self._close_connection()

    def _close_connection(self) -> None:
        self._replies.clear()
        if self._eviction_reason is not None:
            reason, self._eviction_reason = self._eviction_reason, None
            self.send_error(reason)
        self.ctx.close()

    def _release(self, broker_is_stopping: bool = False) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._pending.clear()
        self._review_reading()
        if self._session is not None:
            self._session.close(broker_is_stopping)
