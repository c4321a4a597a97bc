"""The handler that joins one client's sessions to the core."""

from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakSet

from qmesh import __version__
from qmesh.broker import AccessRefusedError, Broker, IQueue, LimitError, NotFoundError
from qmesh.broker.connections import ChannelStatus
from qmesh.net import Channel, HandlerContext, HeartbeatHandler
from qmesh.protocols.amqp.connection import STOPPING, ServerConnection, State
from qmesh.protocols.amqp.own_messages import OwnMessages
from qmesh.protocols.amqp.versions import HEADERS
from qmesh.protocols.amqp010.server.codec import neutral_value
from qmesh.protocols.amqp010.server.deliveries import ConnectionCounters
from qmesh.protocols.amqp010.server.session import Session
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Call, Decoder, Incoming, Limits
from qmesh.protocols.amqp010.wire.errors import CloseCode, DetachCode, ProtocolError
from qmesh.protocols.amqp010.wire.frames import FRAME_BYTES_MAX, FRAME_BYTES_MIN, HEARTBEAT_FRAME, frame

SESSION_NAME_BYTES_MAX = 1024
HEARTBEAT_SECONDS_MAX = 65535


class Connection(ServerConnection[Incoming]):
    def __init__(self, broker: Broker, link: Channel, decoder: Decoder) -> None:
        super().__init__(broker, link, "0-10", HEARTBEAT_FRAME)
        self.sessions: dict[int, Session] = {}
        """By channel."""
        self.frame_bytes_max = FRAME_BYTES_MAX
        self.applies_selectors = False
        """Qpid's JMS client sends its selectors, but applies them itself unless the broker says that it will."""
        self.own_messages = OwnMessages()
        self.counters = ConnectionCounters()
        self.deleted_queues: WeakSet[IQueue] = WeakSet()
        """Those that this client deleted itself, and so needn't hear about."""
        self._decoder = decoder
        self._client_properties: dict[str, Any] = {}

    # The pipeline's events

    def _receive(self, commands: Iterable[Incoming]) -> None:
        sessions = self.sessions
        active: dict[Session | None, None] = {}
        try:
            for item in commands:
                session = sessions.get(item.channel)
                if type(item) is Call and isinstance(item.method, m.Control):
                    self._control(item.channel, item.method, session)
                elif session is None:
                    self._control(item.channel, None, None)
                else:
                    session.receive(item)
                active[session] = None
        except ProtocolError as error:
            self.fail(error)
        for session in active:
            if session is not None:
                session.catch_up()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if ctx.channel.is_writable:
            self.resume_deliveries()
            self._retry_sessions()

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, ProtocolError):
            self.fail(error)
        else:
            super()._handle_error(error)

    # For sessions

    def send(self, channel: int, method: m.Control | m.Command) -> None:
        self.flow.reply(frame(channel, method, limit=self.frame_bytes_max))

    def resume_deliveries(self) -> None:
        for session in list(self.sessions.values()):
            if session.is_open:
                session.deliveries.resume()

    def fail(self, error: ProtocolError) -> None:
        if not self._begin_closing(error):
            return
        self._decoder.limits = Limits(body_bytes_max=0)
        self.send(0, m.ConnectionClose(error.code, str(error).encode(errors="replace")[:255].decode(errors="ignore")))
        self.flow.flush()

    # Controls

    def _answer_protocol_header(self) -> None:
        self.flow.reply(HEADERS["0-10"][0])
        properties = {"product": "qmesh", "version": __version__}
        self.send(0, m.ConnectionStart(properties, [*self._sasl.mechanisms], ["en_US"]))

    def _control(self, channel: int, control: m.Control | None, session: Session | None) -> None:
        """None stands for a command on a channel that has no session."""
        match self._state, control:
            case State.OPEN, m.SessionAttach(name):
                self._attach(channel, name, session)
            case State.OPEN, m.SessionDetach(name):
                self.send(channel, m.SessionDetached(name, DetachCode.NORMAL if session else DetachCode.NOT_ATTACHED))
                self._detach(channel)
            case State.OPEN, m.SessionDetached():
                self._detach(channel)
            case State.OPEN, _ if control is None or control.CODE >> 8 == m.SessionAttach.CODE >> 8:
                if session is None or control is None:
                    self.send(channel, m.SessionDetached(b"", DetachCode.NOT_ATTACHED))
                else:
                    session.control(control)
            case State.CLOSING, m.ConnectionCloseOk():
                self._close_socket()
            case state, m.ConnectionClose() if state is not State.CLOSED:
                self.send(0, m.ConnectionCloseOk())
                self._await_socket_close()
            case (State.CLOSING | State.CLOSED, _) | (_, m.ConnectionHeartbeat()):
                pass
            case State.STARTING, m.ConnectionStartOk() as start_ok:
                self._start(start_ok)
            case State.LOGGED_IN, m.ConnectionTuneOk() as tune_ok:
                self._tune(tune_ok)
            case State.OPENING, m.ConnectionOpen(virtual_host):
                self._open(virtual_host)
            case _:
                what = type(control).__name__ if control else "a command"
                raise ProtocolError(f"{what} on a connection that is {self._state.name.lower().replace('_', ' ')}")

    def _start(self, start_ok: m.ConnectionStartOk) -> None:
        self._client_properties = neutral_value(start_ok.client_properties)
        self.applies_selectors = start_ok.client_properties.get("product") == "qpid"
        self._log_in(lambda: self._sasl.credentials(start_ok.mechanism, start_ok.response))

    def _accept_login(self) -> None:
        self._decoder.limits = Limits(body_bytes_max=self.broker.settings.message_bytes_max)
        self.send(0, m.ConnectionTune(self.channels_max, FRAME_BYTES_MAX, 0, HEARTBEAT_SECONDS_MAX))

    def _refuse_login(self, error: AccessRefusedError) -> None:
        self._force_close(str(error))

    def _tune(self, tune_ok: m.ConnectionTuneOk) -> None:
        if 0 < tune_ok.max_frame_size < FRAME_BYTES_MIN:
            raise ProtocolError(f"max-frame-size must be at least {FRAME_BYTES_MIN}, not {tune_ok.max_frame_size}")
        self.frame_bytes_max = tune_ok.max_frame_size or FRAME_BYTES_MAX
        self._state = State.OPENING
        if tune_ok.heartbeat:
            self._ctx.pipeline.add_before(self, HeartbeatHandler(HEARTBEAT_FRAME, tune_ok.heartbeat))

    def _open(self, name: str) -> None:
        try:
            self._open_virtual_host(self._qpid_host_name(name), self._client_properties)
        except AccessRefusedError as error:
            raise ProtocolError(str(error), CloseCode.CONNECTION_FORCED) from None
        except NotFoundError as error:
            raise ProtocolError(str(error), CloseCode.INVALID_PATH) from None
        self.send(0, m.ConnectionOpenOk())

    def _attach(self, channel: int, name: bytes, session: Session | None) -> None:
        if channel > self.channels_max or len(name) > SESSION_NAME_BYTES_MAX:
            raise ProtocolError(
                f"channels go up to {self.channels_max}, and session names to {SESSION_NAME_BYTES_MAX} bytes"
            )
        if session is not None and session.is_open:
            self.send(channel, m.SessionDetached(name, DetachCode.TRANSPORT_BUSY))
        elif any(each.name == name and each.is_open for each in self.sessions.values()):
            self.send(channel, m.SessionDetached(name, DetachCode.SESSION_BUSY))
        else:
            try:
                self.sessions[channel] = Session(self, channel, name)
            except LimitError as error:
                raise ProtocolError(str(error), CloseCode.CONNECTION_FORCED) from None
            self.send(channel, m.SessionAttached(name))
            self.send(channel, m.SessionCommandPoint(0, 0))

    def _detach(self, channel: int) -> None:
        if (session := self.sessions.pop(channel, None)) is not None:
            session.release()
            self.core.close_channel(channel)

    def _channel_numbers(self) -> Collection[int]:
        return self.sessions

    def _channel_status(self, number: int) -> ChannelStatus:
        found = self.sessions.get(number)
        return found.status() if found else ChannelStatus()

    # Waiting and ending

    def _alarm_changed(self) -> None:
        self._retry_sessions()

    def _retry_sessions(self) -> None:
        for session in list(self.sessions.values()):
            session.retry()
        self.catch_up()

    def _send_shutdown_close(self) -> None:
        self.send(0, m.ConnectionClose(CloseCode.CONNECTION_FORCED, STOPPING))

    def _force_close(self, reason: str) -> None:
        self.fail(ProtocolError(reason, CloseCode.CONNECTION_FORCED))

    def _fail_internally(self, text: str) -> None:
        self._force_close(f"internal error: {text}")

    def _release_channels(self, stopping: bool) -> None:
        while self.sessions:
            self.sessions.popitem()[1].release(stopping)
