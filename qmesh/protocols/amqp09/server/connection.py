"""The handler that joins one client's commands to the core."""

from collections.abc import Collection, Iterable

from qmesh.broker import AccessRefusedError, Broker, BrokerError, LimitError, NotFoundError
from qmesh.broker.connections import ChannelStatus
from qmesh.net import Channel, HandlerContext, HeartbeatHandler
from qmesh.protocols.amqp.connection import STOPPING, ServerConnection, State
from qmesh.protocols.amqp.own_messages import OwnMessages
from qmesh.protocols.amqp09.server.channel import AmqpChannel
from qmesh.protocols.amqp09.server.errors import as_amqp_error
from qmesh.protocols.amqp09.server.handshake import HEARTBEAT_SECONDS, RABBITMQ_FRAME_BYTES_MIN, Handshake
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.decoder import Call, Command, Decoder, Limits
from qmesh.protocols.amqp09.wire.dialects import Dialect
from qmesh.protocols.amqp09.wire.errors import AmqpError, ReplyCode, shortened
from qmesh.protocols.amqp09.wire.frames import FRAME_BYTES_MAX, HEARTBEAT_FRAME


class Connection(ServerConnection[Command]):
    def __init__(self, broker: Broker, link: Channel, dialect: Dialect, decoder: Decoder) -> None:
        super().__init__(broker, link, dialect.name, HEARTBEAT_FRAME)
        self.dialect = dialect
        self.handshake = Handshake(dialect, self._sasl, broker.settings.strict)
        self.channels: dict[int, AmqpChannel] = {}
        self.own_messages = OwnMessages()
        self._decoder = decoder
        if broker.settings.strict:
            decoder.limits = Limits(RABBITMQ_FRAME_BYTES_MIN, broker.settings.message_bytes_max)
        self._told_blocked = self._waits_for_memory = False

    # The pipeline's events

    def _receive(self, commands: Iterable[Command]) -> None:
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

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if ctx.channel.is_writable:
            for channel in self.channels.values():
                if channel.is_open:
                    channel.deliveries.resume()
            self._retry_channels()

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, AmqpError):
            self.fail(error)
        else:
            super()._handle_error(error)

    # For channels

    def send(self, channel: int, method: m.Method) -> None:
        self.flow.reply(self.dialect.frame(channel, method))

    def catch_up(self) -> None:
        if self._state is State.CLOSE_PENDING and (
            self.broker.alarm.blocked_reason is not None or not any(each.is_waiting for each in self.channels.values())
        ):
            self._release()
            self.send(0, m.ConnectionCloseOk())
            self._await_socket_close()
        else:
            super().catch_up()

    def send_blocked(self, reason: str) -> None:
        understood = self.handshake.understands("connection.blocked") and m.ConnectionBlocked in self.dialect.ids
        if understood and not self._told_blocked:
            self._told_blocked = True
            self.send(0, m.ConnectionBlocked(shortened(reason)))

    def fail(self, error: AmqpError, cause: type[m.Method] | None = None) -> None:
        can_be_told = (
            error.code is not ReplyCode.ACCESS_REFUSED
            or self.handshake.understands("authentication_failure_close")
            or self.handshake.follows_qpid
        )
        if not self._begin_closing(error, can_be_told):
            return
        self._decoder.limits = Limits(self._decoder.limits.frame_bytes_max, body_bytes_max=0)
        self.send(0, m.ConnectionClose(error.code, error.reply_text, *(self.dialect.ids[cause] if cause else (0, 0))))
        self.flow.flush()

    # Commands that are for no open channel

    def _answer_protocol_header(self) -> None:
        self.send(0, self.handshake.start())

    def _handle(self, number: int, method: m.Method | None) -> None:
        match self._state, number, method:
            case State.CLOSING, 0, m.ConnectionCloseOk():
                self._close_socket()
            case State.CLOSING, 0, m.ConnectionClose():
                self.send(0, m.ConnectionCloseOk())
                self._await_socket_close()
            case State.CLOSE_PENDING | State.CLOSING | State.CLOSED, _, _:
                pass
            case _, 0, m.ConnectionClose():
                self._state = State.CLOSE_PENDING
            case State.STARTING, 0, m.ConnectionStartOk() as start_ok:
                self._log_in(lambda: self.handshake.credentials(start_ok))
            case State.LOGGED_IN, 0, m.ConnectionTuneOk() as tune_ok:
                self._tune(tune_ok)
            case State.OPENING, 0, m.ConnectionOpen() as request:
                self._open(request)
            case State.OPEN, 0, m.ConnectionUpdateSecret():
                self.send(0, m.ConnectionUpdateSecretOk())  # no login expires, so as in RabbitMQ the secret is unused
            case State.OPEN, _, m.ChannelOpen() if number:
                self._open_channel(number)
            case State.OPEN, _, m.ChannelCloseOk() if number:
                pass  # both ends closed it at once
            case State.OPEN, _, _ if number:
                raise AmqpError(ReplyCode.CHANNEL_ERROR, f"channel {number} is not open: expected 'channel.open'")
            case _:
                name = type(method).__name__ if method else "a message or an ack"
                state = self._state.name.lower().replace("_", " ")
                code = ReplyCode.CHANNEL_ERROR if method and not number else ReplyCode.COMMAND_INVALID  # as in RabbitMQ
                raise AmqpError(code, f"{name} on channel {number} of a connection that is {state}")

    def _accept_login(self) -> None:
        self._apply_limits()
        self.send(0, m.ConnectionTune(self.channels_max, FRAME_BYTES_MAX, HEARTBEAT_SECONDS))

    def _refuse_login(self, error: AccessRefusedError) -> None:
        # Applications look for RabbitMQ's words.
        cause = str(error).removeprefix("login was refused: ")
        text = f"Login was refused using authentication mechanism {self.handshake.mechanism}: {cause}"
        self.fail(AmqpError(ReplyCode.ACCESS_REFUSED, text), m.ConnectionStartOk)

    def _tune(self, method: m.ConnectionTuneOk) -> None:
        self.handshake.tune(method)
        self.channels_max = min(method.channel_max or self.channels_max, self.channels_max)
        self._apply_limits()
        self._state = State.OPENING
        if method.heartbeat:
            self._ctx.pipeline.add_before(self, HeartbeatHandler(HEARTBEAT_FRAME, method.heartbeat))

    def _apply_limits(self) -> None:
        self._decoder.limits = Limits(self.handshake.frame_bytes_max, self.broker.settings.message_bytes_max)

    def _open(self, method: m.ConnectionOpen) -> None:
        name = self._qpid_host_name(method.virtual_host) if self.handshake.follows_qpid else method.virtual_host
        try:
            self._open_virtual_host(name, self.handshake.client_properties)
        except (AccessRefusedError, NotFoundError) as error:
            raise AmqpError(ReplyCode.NOT_ALLOWED, str(error)) from None
        self.send(0, m.ConnectionOpenOk())

    def _open_channel(self, number: int) -> None:
        if number > self.channels_max:
            raise AmqpError(
                ReplyCode.NOT_ALLOWED,
                f"channel {number} is above channel_max, {self.channels_max}: open another connection",
            )
        try:
            self.channels[number] = AmqpChannel(self, number)
        except LimitError as error:
            raise AmqpError(ReplyCode.NOT_ALLOWED, str(error)) from None
        self.send(number, m.ChannelOpenOk())

    def _negotiated(self) -> dict[str, object]:
        handshake = self.handshake
        tuned = {"frame_max": handshake.frame_bytes_max, "timeout": handshake.heartbeat_seconds}
        return super()._negotiated() | tuned | {"auth_mechanism": handshake.mechanism}

    def _channel_numbers(self) -> Collection[int]:
        return self.channels

    def _channel_status(self, number: int) -> ChannelStatus:
        found = self.channels.get(number)
        return found.status() if found else ChannelStatus()

    # Waiting and ending

    def _memory_changed(self, shortage: str | None) -> None:
        if self._state is not State.OPEN:
            return
        self._waits_for_memory = shortage is not None
        if shortage is not None:
            self.send_blocked(shortage)
        self._alarm_changed()

    def _alarm_changed(self) -> None:
        if self._told_blocked and self.broker.alarm.blocked_reason is None and not self._waits_for_memory:
            self._told_blocked = False
            self.send(0, m.ConnectionUnblocked())
        self._retry_channels()

    def _retry_channels(self) -> None:
        for channel in list(self.channels.values()):
            channel.retry()
        self.catch_up()

    def _send_shutdown_close(self) -> None:
        error = AmqpError(ReplyCode.CONNECTION_FORCED, STOPPING)
        self.send(0, m.ConnectionClose(error.code, error.reply_text))

    def _force_close(self, reason: str) -> None:
        self.fail(AmqpError(ReplyCode.CONNECTION_FORCED, reason))

    def _fail_internally(self, text: str) -> None:
        self.fail(AmqpError(ReplyCode.INTERNAL_ERROR, text))

    def _release_channels(self, stopping: bool) -> None:
        channels, self.channels = self.channels, {}
        for channel in channels.values():
            channel.release(stopping)
