"""How a client's connection begins and ends, which is the same in every version but for the frames that say so."""

from abc import ABC, abstractmethod
from enum import Enum, auto

from twisted.logger import Logger
from twisted.python.failure import Failure

from qmesh.broker import Broker
from qmesh.net import DuplexHandler, HandlerContext, NetError, ScheduledTask
from qmesh.protocols.amqp.flow import Flow
from qmesh.protocols.amqp.negotiation import LoginDeadline

CLOSE_SECONDS = 3
STOPPING = "the broker is stopping"

_log = Logger()


class State(Enum):
    STARTING = auto()
    CHALLENGED = auto()
    """In 1.0: we have asked for the password."""
    LOGGED_IN = auto()
    OPENING = auto()
    OPEN = auto()
    LEAVING = auto()
    """In 0-9-1: the client has asked to close, and some channel is still working on what it sent before."""
    CLOSING = auto()
    """We have sent a close, and ignore all but the answer."""
    CLOSED = auto()


class ServerConnection(DuplexHandler, ABC):
    """The handler that joins one client to the core. It runs on the core's loop."""

    sharable = False

    flow: Flow
    _ctx: HandlerContext

    def __init__(self, broker: Broker, heartbeat_frame: bytes) -> None:
        self.broker = broker
        self._heartbeat_frame = heartbeat_frame
        self._state = State.STARTING
        self._close_timer: ScheduledTask | None = None

    # What differs between versions

    @abstractmethod
    def _greet(self) -> None:
        """Answer the protocol header."""

    @abstractmethod
    def _gate_changed(self) -> None:
        """Let whatever waits for the disk try again."""

    @abstractmethod
    def _give_back(self, stopping: bool) -> None:
        """Free all that the client holds. If the broker is `stopping`, that is none of the client's doing."""

    @abstractmethod
    def _say_stopping(self) -> None: ...

    @abstractmethod
    def _fail_internally(self, text: str) -> None: ...

    # The pipeline's events

    def handler_added(self, ctx: HandlerContext) -> None:
        self._ctx = ctx
        self.flow = Flow(ctx, self.broker, self._heartbeat_frame)
        self._greet()
        self.flow.flush()

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        """For those that aren't a breach of the protocol."""
        peer = ctx.channel.remote_address
        if isinstance(error, NetError | OSError):
            _log.warn("Lost the AMQP client at {peer}: {error}", peer=peer, error=error)
            self._hang_up()
        else:
            _log.failure("Failed to serve the AMQP client at {peer}", Failure(error), peer=peer)
            self._fail_internally("the broker's log has the cause")

    def close(self, ctx: HandlerContext) -> None:
        if self._state not in (State.CLOSING, State.CLOSED):
            self._release(stopping=True)
            self._say_stopping()
        self._hang_up()

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._release()
        self._state = State.CLOSED
        if self._close_timer is not None:
            self._close_timer.cancel()

    # The steps of its life

    def catch_up(self) -> None:
        """The last step of whatever may have sent frames, or let a channel or a session go on."""
        if self._state is State.OPEN:
            self.flow.review()
        else:
            self.flow.flush()

    def _note_open(self) -> None:
        self._state = State.OPEN
        LoginDeadline.lift(self._ctx.pipeline)
        self.broker.gate.watch(self._gate_changed)

    def _begin_closing(self, error: Exception, can_be_told: bool = True) -> bool:
        """End the connection for `error`. True if the caller must now send a close, whose answer is awaited."""
        if self._state in (State.CLOSING, State.CLOSED):
            return False
        peer = self.flow.link.remote_address
        _log.warn("Closing the AMQP connection from {peer}: {reason!r}", peer=peer, reason=str(error))
        if can_be_told:
            self._release()
            self._state = State.CLOSING
            self._close_timer = self._ctx.loop.schedule(CLOSE_SECONDS, self._hang_up)
        else:
            self._hang_up()
        return can_be_told

    def _release(self, stopping: bool = False) -> None:
        self.broker.gate.unwatch(self._gate_changed)
        self.flow.read_on()
        self._give_back(stopping)

    def _hang_up(self) -> None:
        self._release()
        self._state = State.CLOSED
        self.flow.flush()
        self._ctx.close()
