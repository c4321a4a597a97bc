"""The handler that joins one client's commands to the core. It runs on the core's loop."""

from enum import Enum, auto

from twisted.logger import Logger
from twisted.python.failure import Failure

from qmesh.broker import Allowance, Broker, BrokerError
from qmesh.net import DuplexHandler, HandlerContext, NetError, ScheduledTask
from qmesh.protocols.amqp.flow import Flow
from qmesh.protocols.amqp.heartbeats import Heartbeats
from qmesh.protocols.amqp.negotiation import LoginDeadline
from qmesh.protocols.amqp.own_messages import OwnMessages
from qmesh.protocols.amqp09.server.channel import AmqpChannel
from qmesh.protocols.amqp09.server.direct_replies import Requesters
from qmesh.protocols.amqp09.server.errors import as_amqp_error
from qmesh.protocols.amqp09.server.handshake import Handshake
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.decoder import Call, Command, Decoder, Limits
from qmesh.protocols.amqp09.wire.dialects import Dialect
from qmesh.protocols.amqp09.wire.errors import AmqpError, ReplyCode, shortened
from qmesh.protocols.amqp09.wire.frames import HEARTBEAT_FRAME

STRANGER_LIMITS = Limits(frame_bytes_max=16384, body_bytes_max=16384)
CLOSE_SECONDS = 3

_log = Logger()


class State(Enum):
    STARTING = auto()
    TUNING = auto()
    OPENING = auto()
    OPEN = auto()
    LEAVING = auto()
    """The client has asked to close, and some channel is still working on what it sent before."""
    CLOSING = auto()
    """We have sent a close, and ignore all but the answer."""
    CLOSED = auto()


class Connection(DuplexHandler):
    NAME = "amqp"
    sharable = False

    flow: Flow
    _ctx: HandlerContext

    def __init__(self, broker: Broker, dialect: Dialect, decoder: Decoder, requesters: Requesters) -> None:
        self.broker = broker
        self.dialect = dialect
        self.requesters = requesters
        self.terms = Handshake(broker, dialect)
        self.channels: dict[int, AmqpChannel] = {}
        self.own_messages = OwnMessages()
        self.consumer_count = 0
        self.allowance = Allowance()
        self._decoder = decoder
        self._state = State.STARTING
        self._told_blocked = False
        self._close_timer: ScheduledTask | None = None

    # The pipeline's events

    def handler_added(self, ctx: HandlerContext) -> None:
        self._ctx = ctx
        self.flow = Flow(ctx, self.broker, HEARTBEAT_FRAME)
        self.send(0, self.terms.start())
        self.flow.flush()

    def channel_read(self, ctx: HandlerContext, commands: list[Command]) -> None:
        for command in commands:
            channel = self.channels.get(command.channel)
            if channel is not None and self._state is State.OPEN:
                channel.receive(command)
                continue
            method = command.method if isinstance(command, Call) else None
            try:
                self._handle(command.channel, method)
            except (AmqpError, BrokerError) as error:
                self.fail(as_amqp_error(error), type(method) if method else m.BasicPublish)
        self.catch_up()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if ctx.channel.is_writable:
            for channel in self.channels.values():
                channel.deliveries.resume()
            self._retry_channels()

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        if isinstance(error, AmqpError):
            self.fail(error)
        elif isinstance(error, NetError | OSError):
            _log.warn("Lost the AMQP client at {peer}: {error}", peer=ctx.channel.remote_address, error=error)
            self._hang_up()
        else:
            _log.failure("Failed to serve the AMQP client at {peer}", Failure(error), peer=ctx.channel.remote_address)
            self.fail(AmqpError(ReplyCode.INTERNAL_ERROR, "the broker's log has the cause"))

    def close(self, ctx: HandlerContext) -> None:
        if self._state not in (State.CLOSING, State.CLOSED):
            error = AmqpError(ReplyCode.CONNECTION_FORCED, "the broker is stopping")
            self._release(stopping=True)
            self.send(0, m.ConnectionClose(error.code, error.reply_text))
        self._hang_up()

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._release()
        self._state = State.CLOSED
        if self._close_timer is not None:
            self._close_timer.cancel()

    # For channels

    def send(self, channel: int, method: m.Method) -> None:
        self.flow.reply(self.dialect.frame(channel, method))

    def catch_up(self) -> None:
        """The last step of whatever may have sent frames or let a channel go on."""
        if self._state is State.OPEN:
            self.flow.review()
        elif self._state is State.LEAVING and (
            self.broker.gate.refusal is not None or not any(each.is_waiting for each in self.channels.values())
        ):
            self._release()
            self.send(0, m.ConnectionCloseOk())
            self._hang_up()
        else:
            self.flow.flush()

    def tell_blocked(self, reason: str) -> None:
        understood = self.terms.understands("connection.blocked") and m.ConnectionBlocked in self.dialect.ids
        if understood and not self._told_blocked:
            self._told_blocked = True
            self.send(0, m.ConnectionBlocked(shortened(reason)))

    def fail(self, error: AmqpError, cause: type[m.Method] | None = None) -> None:
        if self._state in (State.CLOSING, State.CLOSED):
            return
        peer = self.flow.link.remote_address
        _log.warn("Closing the AMQP connection from {peer}: {reason!r}", peer=peer, reason=str(error))
        refused_login = error.code is ReplyCode.ACCESS_REFUSED
        if refused_login and not (self.terms.understands("authentication_failure_close") or self.terms.follows_qpid):
            self._hang_up()
            return
        self._release()
        self._state = State.CLOSING
        self._decoder.limits = Limits(self._decoder.limits.frame_bytes_max, body_bytes_max=0)
        self._close_timer = self._ctx.loop.schedule(CLOSE_SECONDS, self._hang_up)
        self.send(0, m.ConnectionClose(error.code, error.reply_text, *(self.dialect.ids[cause] if cause else (0, 0))))
        self.flow.flush()

    # Commands that are for no open channel

    def _handle(self, number: int, method: m.Method | None) -> None:
        match self._state, number, method:
            case State.CLOSING, 0, m.ConnectionCloseOk():
                self._hang_up()
            case State.CLOSING, 0, m.ConnectionClose():
                self.send(0, m.ConnectionCloseOk())
                self._hang_up()
            case State.LEAVING | State.CLOSING | State.CLOSED, _, _:
                pass
            case _, 0, m.ConnectionClose():
                self._state = State.LEAVING
            case State.STARTING, 0, m.ConnectionStartOk() as start_ok:
                self._log_in(start_ok)
            case State.TUNING, 0, m.ConnectionTuneOk() as tune_ok:
                self._tune(tune_ok)
            case State.OPENING, 0, m.ConnectionOpen() as request:
                self._open(request)
            case State.OPEN, _, m.ChannelOpen() if number:
                self._open_channel(number)
            case State.OPEN, _, m.ChannelCloseOk() if number:
                pass  # both ends closed it at once
            case State.OPEN, _, _ if number:
                raise AmqpError(ReplyCode.CHANNEL_ERROR, f"channel {number} is not open: expected 'channel.open'")
            case _:
                name = type(method).__name__ if method else "a message or an ack"
                state = self._state.name.lower()
                raise AmqpError(
                    ReplyCode.COMMAND_INVALID, f"{name} on channel {number} of a connection that is {state}"
                )

    def _log_in(self, method: m.ConnectionStartOk) -> None:
        tune = self.terms.log_in(method, self.flow.link.remote_address.is_loopback)
        self._apply_limits()
        self._state = State.TUNING
        self.send(0, tune)

    def _tune(self, method: m.ConnectionTuneOk) -> None:
        self.terms.tune(method)
        self._apply_limits()
        self._state = State.OPENING
        if method.heartbeat:
            self._ctx.pipeline.add_before(self, Heartbeats(HEARTBEAT_FRAME, method.heartbeat))

    def _apply_limits(self) -> None:
        self._decoder.limits = Limits(self.terms.frame_bytes_max, self.broker.settings.message_bytes_max)

    def _open(self, method: m.ConnectionOpen) -> None:
        self.send(0, self.terms.open(method))
        self._state = State.OPEN
        LoginDeadline.lift(self._ctx.pipeline)
        self.broker.gate.watch(self._gate_changed)

    def _open_channel(self, number: int) -> None:
        if number > self.terms.channels_max:
            raise AmqpError(ReplyCode.NOT_ALLOWED, f"channel {number} is above channel_max, {self.terms.channels_max}")
        self.channels[number] = AmqpChannel(self, number)
        self.send(number, m.ChannelOpenOk())

    # Waiting and ending

    def _gate_changed(self) -> None:
        if self._told_blocked and self.broker.gate.refusal is None:
            self._told_blocked = False
            self.send(0, m.ConnectionUnblocked())
        self._retry_channels()

    def _retry_channels(self) -> None:
        for channel in list(self.channels.values()):
            channel.retry()
        self.catch_up()

    def _release(self, stopping: bool = False) -> None:
        """Give back all that the client holds. If the broker is `stopping`, that is none of the client's doing."""
        self.broker.gate.unwatch(self._gate_changed)
        self.flow.read_on()
        channels, self.channels = self.channels, {}
        for channel in channels.values():
            channel.release(stopping)
        if self.terms.is_complete:
            self.terms.host.release(self)

    def _hang_up(self) -> None:
        self._release()
        self._state = State.CLOSED
        self.flow.flush()
        self._ctx.close()
