"""The life cycle of a client's connection. It is the same in every AMQP version, and only the frames differ."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from twisted.internet.defer import Deferred, execute
from twisted.logger import Logger
from twisted.python.failure import Failure

from qmesh.broker import AccessRefusedError, Broker, Session
from qmesh.broker.access import Credentials, User
from qmesh.broker.connections import ChannelStatus
from qmesh.net import (
    Channel,
    DuplexHandler,
    HandlerContext,
    LoginLimitError,
    LoginLimits,
    MemoryShortage,
    NetError,
    ScheduledTask,
    ThrottledWarning,
    TimeSlice,
)
from qmesh.protocols.amqp.flow import FlowControl
from qmesh.protocols.amqp.sasl import Sasl

Command = TypeVar("Command")

CHANNEL_NUMBER_MAX = 65535
CLOSE_SECONDS = 3
STOPPING = "the broker is stopping"

_log = Logger()
_LOGGED_CHARACTERS_MAX = 1000
_warn_before_login = ThrottledWarning("Turned away the AMQP client at {peer}: {reason!r}")


class State(Enum):
    STARTING = auto()
    CHALLENGED = auto()
    """In 1.0: we have asked for the password."""
    VERIFYING = auto()
    """The password is being hashed. What the client has sent behind it waits, within the `LoginLimits`."""
    LOGGED_IN = auto()
    OPENING = auto()
    OPEN = auto()
    CLOSE_PENDING = auto()
    """In 0-9-1: the client has asked to close, and some channel is still working on what it sent before."""
    CLOSING = auto()
    """We have sent a close, and ignore all but the answer."""
    CLOSED = auto()


class ServerConnection(DuplexHandler, ABC, Generic[Command]):
    """The handler that joins one client to the core. It runs on the core's loop."""

    sharable = False

    flow: FlowControl
    core: Session
    """The way to the core, once the connection is open. AMQP's own sessions and channels all share it."""
    _user: User
    _ctx: HandlerContext

    def __init__(self, broker: Broker, channel: Channel, version: str, heartbeat_frame: bytes) -> None:
        self.broker = broker
        self.channels_max = min(broker.settings.channels_max, CHANNEL_NUMBER_MAX)
        """The highest number that a channel or a session may have."""
        self._sasl = Sasl(channel)
        self._version = version
        self._heartbeat_frame = heartbeat_frame
        self._state = State.STARTING
        self._has_opened = False
        self._login: Deferred[Any] | None = None
        self._commands: deque[Command] = deque()
        self._steps: dict[Callable[[], object], None] = {}
        self._bad_input: Exception | None = None
        self._time_slice = TimeSlice(channel, broker.loop, broker.when_others_are_synced)
        self.is_turn_over = self._time_slice.is_over
        self._is_working = False
        self._close_timer: ScheduledTask | None = None

    # What differs between versions

    @abstractmethod
    def _answer_protocol_header(self) -> None:
        """Send the version's first frame."""

    @abstractmethod
    def _receive(self, commands: Iterable[Command]) -> None: ...

    @abstractmethod
    def _accept_login(self) -> None: ...

    @abstractmethod
    def _refuse_login(self, error: AccessRefusedError) -> None: ...

    @abstractmethod
    def _channel_numbers(self) -> Collection[int]: ...

    @abstractmethod
    def _channel_status(self, number: int) -> ChannelStatus: ...

    def _rights_changed(self) -> None:
        """The core has stopped the consumers that the user has no right to any more."""
        self.catch_up()

    @abstractmethod
    def _alarm_changed(self) -> None:
        """Let whatever waits for the disk try again."""

    def _memory_changed(self, shortage: str | None) -> None:
        """The client isn't read because of this shortage, or with None is read again."""

    @abstractmethod
    def _release_channels(self, stopping: bool) -> None:
        """End all channels or sessions. If the broker is `stopping`, their requeues don't count as deliveries."""

    @abstractmethod
    def _send_shutdown_close(self) -> None: ...

    @abstractmethod
    def _force_close(self, reason: str) -> None: ...

    @abstractmethod
    def _fail_internally(self, text: str) -> None: ...

    # The pipeline's events

    def handler_added(self, ctx: HandlerContext) -> None:
        self._ctx = ctx
        self.flow = FlowControl(ctx, self.broker, self._heartbeat_frame)
        self._answer_protocol_header()
        self.flow.flush()

    def channel_read(self, ctx: HandlerContext, commands: list[Command]) -> None:
        self._commands += commands
        self._time_slice.run(self._work)

    def user_event_triggered(self, ctx: HandlerContext, event: Any) -> None:
        if isinstance(event, MemoryShortage):
            self._memory_changed(event.reason)
        else:
            ctx.fire_user_event_triggered(event)

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        if (self._commands or self._steps) and self._has_opened and not isinstance(error, NetError | OSError):
            self._bad_input = self._bad_input or error  # the commands before it still count
        else:
            self._handle_error(error)

    def _handle_error(self, error: Exception) -> None:
        """Handle an error that is not a protocol violation. Each version handles those itself."""
        if isinstance(error, LoginLimitError):
            self._force_close(str(error))
            self._close_socket()
        elif isinstance(error, NetError | OSError):
            self.warn("Lost", error)
            self._close_socket()
        else:
            _log.failure(
                "Failed to serve the AMQP client at {peer}", Failure(error), peer=self.flow.link.remote_address
            )
            self._fail_internally("the broker's log has the cause")

    def close(self, ctx: HandlerContext) -> None:
        if self._state not in (State.CLOSING, State.CLOSED):
            self._release(stopping=True)
            self._send_shutdown_close()
        self._close_socket()

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._release()
        self._state = State.CLOSED
        self._commands.clear()
        self._steps.clear()
        if self._login is not None:  # or the queue of passwords would keep us in memory
            self._login.cancel()
        if self._close_timer is not None:
            self._close_timer.cancel()

    # Life cycle

    def continue_later(self, step: Callable[[], object]) -> None:
        """Call `step` in a later turn of the loop, and before any further command."""
        self._steps[step] = None
        if not self._is_working:
            self._time_slice.defer(self._work)

    def _work(self) -> None:
        """Carry out what waits, for one slice of the loop's time."""
        self._is_working = True
        try:
            for step in list(self._steps) if self._steps else ():
                del self._steps[step]
                step()
                if self.is_turn_over():
                    break
            self._receive(self._due_commands())
        finally:
            self._is_working = False
            if self._steps or (self._commands and self._state is not State.VERIFYING):
                self._time_slice.defer(self._work)
                if self.flow.is_publishing and self.broker.alarm.congested:
                    self._time_slice.rest()  # One read of a wide fan-out can make hundreds of megabytes of records.
        if self._bad_input is not None and not (self._commands or self._steps):
            error, self._bad_input = self._bad_input, None
            self._handle_error(error)
        self.catch_up()

    def _due_commands(self) -> Iterator[Command]:
        commands = self._commands
        while commands and not self._steps and self._state is not State.VERIFYING:
            yield commands.popleft()
            if commands and self.is_turn_over():
                return

    def catch_up(self) -> None:
        """Flush the output, and pause or resume reading. Call it after sending frames or resuming a channel."""
        if self._state is State.OPEN:
            self.flow.update_reading()
        else:
            self.flow.flush()

    def warn(self, what: str, reason: object) -> None:
        """Log a throttled warning. `what` is fixed text that precedes "the AMQP client", such as "Lost"."""
        peer, text = self.flow.link.remote_address, str(reason)[:_LOGGED_CHARACTERS_MAX]
        if self._has_opened:
            format = what + " the AMQP client {user!r} at {peer}: {reason!r}"
            self._user.warn(format, user=self._user.name, peer=peer, reason=text)
        else:
            _warn_before_login(peer=peer, reason=text)

    def note_refusal(self, reason: object) -> None:
        self.broker.traffic.refused(f"AMQP {self._version}", reason)

    def _log_in(self, read_credentials: Callable[[], Credentials]) -> None:
        """Ends in `_accept_login` or `_refuse_login`, now or later."""
        self._state = State.VERIFYING
        login = execute(read_credentials).addCallback(self.broker.users.log_in, self.flow.link.remote_address)
        self._login = login
        login.addBoth(self._finish_login).addErrback(self._note_failure)

    def _finish_login(self, outcome: User | Failure) -> None:
        self._login = None
        if self._state is not State.VERIFYING:  # it ended meanwhile
            return
        if isinstance(outcome, User):
            self._user, self._state = outcome, State.LOGGED_IN
            self._accept_login()
        elif isinstance(outcome.value, AccessRefusedError):
            self._refuse_login(outcome.value)
        else:
            outcome.raiseException()
        if not self._is_working:
            self._time_slice.run(self._work)

    def _note_failure(self, failure: Failure) -> None:
        assert isinstance(failure.value, Exception)
        self.exception_caught(self._ctx, failure.value)

    def _open_virtual_host(self, virtual_host: str, client_properties: Mapping[str, Any]) -> None:
        """Open the connection, or raise `AccessRefusedError` or `NotFoundError`."""
        self.core = Session(self.broker, self._user, virtual_host)
        self.core.register(
            f"AMQP {self._version}",
            self.flow.link,
            self._force_close,
            properties=client_properties,
            negotiated=self._negotiated(),
            channel_numbers=self._channel_numbers,
            channel_status=self._channel_status,
            rights_changed=self._rights_changed,
        )
        self._state, self._has_opened = State.OPEN, True
        LoginLimits.lift(self._ctx.channel)
        self.core.watch_alarm(self._alarm_changed)

    def _negotiated(self) -> dict[str, Any]:
        """See `Connection.negotiated`."""
        return {"channel_max": self.channels_max}

    def _qpid_host_name(self, name: str) -> str:
        """The virtual host that a client means. Qpid's clients put a slash before the name."""
        return name if name in self.broker.virtual_hosts else name.removeprefix("/") or "/"

    def _begin_closing(self, error: Exception, can_be_told: bool = True) -> bool:
        """End the connection for `error`. True if the caller must now send a close, whose answer is awaited."""
        if self._state in (State.CLOSING, State.CLOSED):
            return False
        self.warn("Closing the connection of", error)
        self.note_refusal(error)
        if can_be_told:
            self._release()
            self._state = State.CLOSING
            self._close_timer = self._ctx.loop.schedule(CLOSE_SECONDS, self._close_socket)
        else:
            self._close_socket()
        return can_be_told

    def _await_socket_close(self) -> None:
        """Wait for the client to close the socket. Its close frame may have overtaken frames that it is still writing.

        Closing the socket now would fail those writes, and the client would never read the answer.
        """
        self._release()
        self._state = State.CLOSED
        self.flow.flush()
        if self._close_timer is None:
            self._close_timer = self._ctx.loop.schedule(CLOSE_SECONDS, self._close_socket)

    def _release(self, stopping: bool = False) -> None:
        self.flow.resume_reading()
        self._release_channels(stopping)
        if self._has_opened:
            self.core.close(stopping)

    def _close_socket(self) -> None:
        self._release()
        self._state = State.CLOSED
        self.flow.flush()
        self._ctx.close()
