"""The handler that joins one client's frames to the core.

A protocol violation closes the connection. A refusal ends only the link or the message that it concerns.
"""

from collections.abc import Collection, Iterable
from functools import partial

from qmesh.broker import AccessRefusedError, Broker, BrokerError
from qmesh.broker.access import Anonymous
from qmesh.broker.connections import ChannelStatus
from qmesh.net import Channel, HandlerContext, HeartbeatHandler, MemoryCharge, MemoryUse
from qmesh.protocols.amqp.connection import STOPPING, ServerConnection, State
from qmesh.protocols.amqp10.server import handshake
from qmesh.protocols.amqp10.server.errors import Refusal, as_error
from qmesh.protocols.amqp10.server.session import Session
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.composites import Composite
from qmesh.protocols.amqp10.wire.decoder import Command, Frame, ProtocolHeader
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition
from qmesh.protocols.amqp10.wire.frames import (
    AMQP_HEADER,
    FRAME_BYTES_MAX,
    FRAME_BYTES_MIN,
    HEARTBEAT_FRAME,
    SASL_HEADER,
    encode_frame,
)


class Connection(ServerConnection[Command]):
    def __init__(self, broker: Broker, link: Channel, header: bytes) -> None:
        super().__init__(broker, link, "1.0", HEARTBEAT_FRAME)
        self.frame_bytes_max = FRAME_BYTES_MIN
        """For the frames that we send."""
        self.is_rabbitmq_client = False
        self.link_count = 0
        self.assembling_bytes = 0
        """The size of the messages that have partly arrived, and of the management responses that wait."""
        self.withheld_bytes = 0
        """The size of the messages that are partly sent, and wait for a session's window."""
        self._assembling_charge = MemoryCharge(link.memory, MemoryUse.UNFINISHED)
        self._uses_sasl = header == SASL_HEADER
        self._sessions: dict[int, Session] = {}

    # The pipeline's events

    def _receive(self, commands: Iterable[Command]) -> None:
        for command in commands:
            try:
                if isinstance(command, ProtocolHeader):
                    self._take_header(command.header)
                elif isinstance(command, Frame) and isinstance(command.performative, p.Begin | p.End | p.Close):
                    self._handle(command.channel, command.performative)
                elif (session := self._sessions.get(command.channel)) is not None:
                    session.receive(command)
                else:
                    self._handle(command.channel, command.performative if isinstance(command, Frame) else None)
            except (AmqpError, BrokerError) as error:
                self._fail(error)

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        if ctx.channel.is_writable:
            self.resume()

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, AmqpError):
            self._fail(error)
        elif isinstance(error, TimeoutError):
            self._fail(AmqpError(Condition.RESOURCE_LIMIT_EXCEEDED, str(error)))
        else:
            super()._handle_error(error)

    # For sessions

    def send(self, channel: int, performative: Composite) -> None:
        frame = encode_frame(channel, performative)
        if len(frame) > self.frame_bytes_max:
            raise AmqpError(
                Condition.FRAME_SIZE_TOO_SMALL, f"an answer needs {len(frame)} bytes: raise max-frame-size to that"
            )
        self.flow.reply(frame)

    def count_assembling(self, size: int) -> None:
        self.assembling_bytes += size
        self._assembling_charge.set(self.assembling_bytes)

    def resume(self) -> None:
        """Let every link go on that may have been waiting for the disk or for the peer to read."""
        for session in list(self._sessions.values()):
            session.resume()
        self.catch_up()

    # Frames that are for no session

    def _answer_protocol_header(self) -> None:
        if self._uses_sasl:
            self.flow.reply(SASL_HEADER)
            self.send(0, p.SaslMechanisms(self._sasl.mechanisms))
        else:
            self._log_in(Anonymous)

    def _take_header(self, header: bytes) -> None:
        if self._state is not State.LOGGED_IN:
            raise AmqpError(Condition.FRAMING_ERROR, "a protocol header came in the place of a frame")
        self._await_open()
        if header != AMQP_HEADER:
            self._close_socket()

    def _handle(self, channel: int, performative: Composite | None) -> None:
        match self._state, performative:
            case State.CLOSING, p.Close():
                self._close_socket()
            case State.CLOSING | State.CLOSED, _:
                pass
            case State.STARTING, p.SaslInit("PLAIN", None):
                self._state = State.CHALLENGED
                self.send(0, p.SaslChallenge(b""))
            case State.STARTING, p.SaslInit(mechanism, response):
                self._log_in(partial(self._sasl.credentials, mechanism, response or b""))
            case State.CHALLENGED, p.SaslResponse(response):
                self._log_in(partial(self._sasl.credentials, "PLAIN", response))
            case State.OPENING, p.Open() as request:
                self._open(request)
            case State.OPEN, p.Begin() as begin if channel not in self._sessions:
                if channel > self.channels_max:
                    raise AmqpError(
                        Condition.FRAMING_ERROR,
                        f"channel {channel} is above channel-max, {self.channels_max}: open another connection",
                    )
                self._sessions[channel] = Session(self, channel, begin)
            case State.OPEN, p.End() if channel in self._sessions:
                self._sessions.pop(channel).release()
                self.core.close_channel(channel)
                self.send(channel, p.End())
            case State.OPEN, p.Close():
                self._release()
                self.send(0, p.Close())
                self._await_socket_close()
            case _:
                name = type(performative).__name__ if performative else "a transfer or a disposition"
                where = "which has a session" if channel in self._sessions else "which has no session"
                raise AmqpError(Condition.ILLEGAL_STATE, f"{name} is out of place on channel {channel}, {where}")

    def _accept_login(self) -> None:
        if self._uses_sasl:
            self.send(0, p.SaslOutcome(p.SASL_OK))
        else:
            self._await_open()

    def _refuse_login(self, error: AccessRefusedError) -> None:
        if self._uses_sasl:
            self.send(0, p.SaslOutcome(p.SASL_REFUSED))
        else:
            self.flow.reply(SASL_HEADER)
        self._fail(error)

    def _await_open(self) -> None:
        self._state = State.OPENING
        self.flow.reply(AMQP_HEADER)

    def _open(self, request: p.Open) -> None:
        handshake.check_open(request)
        properties = handshake.client_properties_of(request)
        self._open_virtual_host(handshake.virtual_host_of(request), properties)
        self.is_rabbitmq_client = "rabbitmq" in properties.get("product", "").lower()
        self.frame_bytes_max = min(request.max_frame_size, FRAME_BYTES_MAX)
        self.send(0, handshake.our_open(self.channels_max))
        self.channels_max = min(request.channel_max, self.channels_max)
        heartbeats = HeartbeatHandler(HEARTBEAT_FRAME, request.idle_time_out / 1000, 2 * handshake.IDLE_SECONDS)
        self._ctx.pipeline.add_before(self, heartbeats)

    def _channel_numbers(self) -> Collection[int]:
        return self._sessions

    def _channel_status(self, number: int) -> ChannelStatus:
        found = self._sessions.get(number)
        return found.status() if found else ChannelStatus()

    # Waiting and ending

    def _rights_changed(self) -> None:
        for session in list(self._sessions.values()):
            session.review_senders()
        self.catch_up()

    def _alarm_changed(self) -> None:
        self.resume()

    def _fail(self, refusal: Refusal) -> None:
        state = self._state
        if self._begin_closing(refusal, can_be_told=state in (State.OPENING, State.OPEN)):  # SASL has no error frame
            if state is State.OPENING:  # a close may only follow an open
                self.send(0, p.Open(handshake.CONTAINER_ID))
            self.send(0, p.Close(as_error(refusal)))
            self.flow.flush()

    def _send_shutdown_close(self) -> None:
        if self._state is State.OPEN:
            self.send(0, p.Close(p.Error(Condition.CONNECTION_FORCED, STOPPING)))

    def _force_close(self, reason: str) -> None:
        self._fail(AmqpError(Condition.CONNECTION_FORCED, reason))

    def _fail_internally(self, text: str) -> None:
        self._fail(AmqpError(Condition.INTERNAL_ERROR, text))

    def _release_channels(self, stopping: bool) -> None:
        sessions, self._sessions = self._sessions, {}
        for session in sessions.values():
            session.release(stopping)
