"""One network connection to one broker: the part that all AMQP versions share. Used on the loop."""

from __future__ import annotations

import contextlib
import itertools
import platform
from collections.abc import Sequence
from typing import Any

import attrs

from qmesh import __version__
from qmesh.client.amqp.session import ReplyWaiter, Session
from qmesh.client.amqp.url import Target
from qmesh.client.errors import (
    BrokerError,
    ClientError,
    ClientStateError,
    LoginRefusedError,
    RequestTimeoutError,
    UnreachableError,
)
from qmesh.net import Address, Channel, ChannelFuture, EventLoop, HandlerContext, HeartbeatHandler, InboundHandler

ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED = 403, 404, 405
CLIENT_PROPERTIES = {"product": "qmesh", "version": __version__, "platform": f"Python {platform.python_version()}"}

_CLOSE_SECONDS = 5.0


@attrs.frozen
class ConnectionParameters:
    target: Target
    versions: tuple[str, ...]
    """Best first."""
    timeout: float
    connect_timeout: float
    heartbeat: int


class BrokerConnection(ReplyWaiter, InboundHandler):
    sharable = False
    channel: Channel
    ctx: HandlerContext
    shares_exclusive_queues = False
    """Whether all sessions may use a 0-10 exclusive queue. Its owner then makes no request that could end it."""

    def __init__(self, loop: EventLoop, address: Address, version: str, parameters: ConnectionParameters) -> None:
        self.connection = self
        self.loop = loop
        self.address = address
        self.version = version
        self.parameters = parameters
        self.sessions: dict[int, Session] = {}
        self.ended: ChannelFuture[None] = ChannelFuture(loop)
        self.blocked_reason: str | None = None
        self.frame_bytes_max = 0
        self._sessions_max = 0
        self._last_number = 0
        self._tags = itertools.count(1)
        self._will_flush = False

    def decoder(self) -> InboundHandler:
        raise NotImplementedError

    async def log_in(self) -> None:
        """Everything from the protocol header to an open connection."""
        raise NotImplementedError

    async def open_session(self, is_reserved: bool = False) -> Session:
        if self.failure is not None:
            raise self.failure
        if len(self.sessions) >= self._sessions_max:
            raise ClientStateError(
                f"all {self._sessions_max} channels that {self.address} allows are in use: "
                "cancel consumers, settle deliveries, or open another connection"
            )
        # In rotation, so that a late frame for a session that has ended doesn't meet its successor.
        while (number := self._last_number % self._sessions_max + 1) in self.sessions:
            self._last_number = number
        self._last_number = number
        session = self.sessions[number] = self._new_session(number)
        session.is_reserved = is_reserved
        await session.open()
        return session

    async def session_for(self, queue: str | None = None, to_fetch: bool = False) -> Session:
        """Pick or open the session for a request about `queue`. Only one request may be under way at a time."""
        usable = [session for session in self.sessions.values() if session.failure is None]
        for session in usable:
            must_own = session.owned_queue == queue and not self.shares_exclusive_queues
            if queue is not None and (must_own or (to_fetch and session.fetches_from == queue)):
                return session
        session = next((session for session in usable if session.is_idle), None) or await self.open_session()
        session.fetches_from = queue if to_fetch else None
        return session

    def new_tag(self) -> str:
        return f"qmesh-{next(self._tags)}"

    def transmit(self, frames: bytes) -> None:
        """All that is sent in one turn of the loop leaves together."""
        if self.failure is None:
            self.channel.write(frames)
            if not self._will_flush:
                self._will_flush = self.loop.try_execute(self._flush)

    def refusal(self, code: int, text: str) -> BrokerError:
        return BrokerError(f"{self.address} refused with code {code}: {' '.join(text[:1000].split())}", code)

    async def close_gracefully(self) -> None:
        """Close, and wait for `close-ok`, which shows that the broker has seen every acknowledgement."""
        with contextlib.suppress(ClientError):
            self._send_close()
            await self.next_answer(_CLOSE_SECONDS)
        self.abort(ClientStateError("the connection has been shut down"))
        await self.channel.close_future

    def abort(self, error: ClientError) -> None:
        self._end(error)
        self.channel.abort()

    def time_out(self, seconds: float) -> None:
        self.abort(RequestTimeoutError(f"{self.address} gave no answer in {seconds:g} s: check it, or allow more time"))

    def handler_added(self, ctx: HandlerContext) -> None:
        self.ctx, self.channel = ctx, ctx.channel

    def channel_read(self, ctx: HandlerContext, batch: list[Any]) -> None:
        for incoming in batch:
            if self.failure is not None:
                return
            if not incoming.channel:
                self._receive(incoming.method)
            elif (session := self.sessions.get(incoming.channel)) is not None:
                session.receive(incoming)

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        failed = UnreachableError(f"the connection with {self.address} failed: {error}")
        self.abort(error if isinstance(error, ClientError) else failed)

    def channel_inactive(self, ctx: HandlerContext) -> None:
        self._end(UnreachableError(f"the connection with {self.address} closed"))

    def _new_session(self, number: int) -> Session:
        raise NotImplementedError

    def _receive(self, method: Any) -> None:
        raise NotImplementedError

    def _send_close(self) -> None:
        raise NotImplementedError

    async def _ask(self, frames: bytes, expected: type[Any]) -> Any:
        """A step of the handshake."""
        self.transmit(frames)
        answer = await self.next_answer(self.parameters.connect_timeout)
        if not isinstance(answer, expected):
            raise UnreachableError(f"{self.address} sent {type(answer).__name__} in place of {expected.__name__}")
        return answer

    async def _authenticate(self, start_ok: bytes, expected: type[Any]) -> Any:
        """The step of the handshake that carries the credentials."""
        try:
            return await self._ask(start_ok, expected)
        except BrokerError as error:
            raise LoginRefusedError(str(error), error.code) from None

    def _sasl_answer(self, offered: Sequence[str]) -> tuple[str, bytes]:
        """The mechanism and its response."""
        target = self.parameters.target
        if target.is_external:
            mechanism, response, cure = "EXTERNAL", b"", "have it trust the certificate, or add USER:PASSWORD@"
        else:
            mechanism, response, cure = "PLAIN", target.plain_response, "enable PLAIN, or use amqps://"
        if mechanism not in offered:
            text = f"{self.address} offers {' '.join(offered)!r:.200} to log in, and not {mechanism}: {cure}"
            raise LoginRefusedError(text, ACCESS_REFUSED)
        return mechanism, response

    def _start_heartbeats(self, frame: bytes, seconds: int) -> None:
        if seconds:
            self.channel.pipeline.add_first(HeartbeatHandler(frame, seconds))

    def _closed_by_broker(self, close_ok: bytes, code: int, text: str, culprit: Session | None = None) -> None:
        """Handle `connection.close`. The handshake or `culprit`'s request fails for good, and the rest is retried."""
        self.transmit(close_ok)
        refusal = self.refusal(code, text)
        self.failure = UnreachableError(f"{self.address} closed the connection with code {code}: {text!r}")
        self.channel.close()
        if culprit is not None:
            culprit.end(refusal)
        self._stop_waiting(refusal)
        self._end(self.failure)

    def _end(self, error: ClientError) -> None:
        self.failure = self.failure or error
        sessions, self.sessions = self.sessions, {}
        for session in sessions.values():
            session.end(self.failure)
        self._stop_waiting(self.failure)
        if not self.ended.done():
            self.ended.set_result(None)

    def _flush(self) -> None:
        self._will_flush = False
        self.channel.flush()
