"""One connection to one broker, and its sessions, as far as all versions agree. Used on the client's loop only.

A session is what 0-8 to 0-9-1 call a channel. A refusal ends it, along with its consumers and deliveries, so each
request goes to a session that has nothing to lose, and the publisher and each consumer have their own.
"""

from __future__ import annotations

import contextlib
import itertools
import platform
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import attrs
from twisted.internet.defer import Deferred

from qmesh import __version__
from qmesh.client.amqp.definitions import Binding, Definition
from qmesh.client.amqp.message import Conclude, Delivery, Publication, Settlement
from qmesh.client.amqp.url import Target
from qmesh.client.errors import (
    BrokerError,
    ClientError,
    ClientStateError,
    ConfigurationError,
    InvalidMessageError,
    LoginRefusedError,
    RequestTimeoutError,
    UnreachableError,
)
from qmesh.net import Address, Channel, ChannelFuture, EventLoop, HandlerContext, InboundHandler
from qmesh.protocols.amqp.heartbeats import Heartbeats
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp09.wire.errors import AmqpError

ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED = 403, 404, 405
CLIENT_PROPERTIES = {"product": "qmesh", "version": __version__, "platform": f"Python {platform.python_version()}"}

_CLOSE_SECONDS = 5.0
_ENCODING_ERRORS = (ValueError, TypeError, AttributeError, OverflowError, RecursionError, AmqpError, ProtocolError)


@attrs.frozen
class Terms:
    target: Target
    versions: tuple[str, ...]
    """Best first."""
    timeout: float
    connect_timeout: float
    heartbeat: int


class Receiver(Protocol):
    def deliver(self, delivery: Delivery) -> None: ...

    def cut_off(self, error: ClientError) -> None:
        """The broker will send no more, though the connection may go on."""


class Conversation:
    """Waits for one answer at a time. Whoever waits resumes at once, so it is ready for the next."""

    link: Link
    failure: ClientError | None = None
    """Why it ended."""
    _waiting: Deferred[Any] | None = None

    async def next_answer(self, timeout: float | None) -> Any:
        """A broker that lets `timeout` pass is taken for dead."""
        if self.failure is not None:
            raise self.failure
        waiting = self._waiting = Deferred()
        timer = None if timeout is None else self.link.loop.schedule(timeout, self.link.time_out, timeout)
        try:
            return await waiting
        finally:
            if timer is not None:
                timer.cancel()

    def answer(self, value: object = None) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting.callback(value)

    def _stop_waiting(self, error: ClientError) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting.errback(error)


class Session(Conversation):
    """A request returns once the broker has carried it out, or raises a `BrokerError`."""

    def __init__(self, link: Link, number: int) -> None:
        self.link = link
        self.number = number
        self.receivers: dict[str, Receiver] = {}
        self.unsettled: dict[int, str] = {}
        """For each delivery's tag, that of its consumer."""
        self.is_reserved = False
        self.fetches_from: str | None = None
        self.owned_queue: str | None = None
        """In 0-10 an exclusive queue belongs to a session, and no other may use it."""

    @property
    def is_idle(self) -> bool:
        return not (self.failure or self.is_reserved or self.owned_queue or self.receivers or self.unsettled)

    def end(self, error: ClientError) -> None:
        if self.failure is not None:
            return
        self.failure = error
        if self.owned_queue is not None and self.link.failure is None:
            # The queue is gone, and a new connection brings it back with its bindings and consumers.
            self.link.abort(UnreachableError(f"the exclusive queue {self.owned_queue!r} was lost: {error}"))
        if self.link.failure is None and self._waiting is None:
            for receiver in list(self.receivers.values()):
                receiver.cut_off(error)
        self._stop_waiting(error)

    def settle_soon(self, tag: int, settlement: Settlement) -> None:
        """From any thread."""
        self.link.loop.try_execute(self._settle_if_open, tag, settlement)

    def refuse_oversized(self, body_bytes: int) -> None:
        self._leave()
        self.end(InvalidMessageError(f"a message of {body_bytes} bytes is too large to receive, and stays queued"))

    async def open(self) -> None:
        raise NotImplementedError

    async def declare(self, definition: Definition) -> None:
        raise NotImplementedError

    async def unbind(self, binding: Binding) -> None:
        raise NotImplementedError

    async def delete_exchange(self, name: str) -> None:
        raise NotImplementedError

    async def delete_queue(self, name: str) -> None:
        raise NotImplementedError

    async def purge(self, queue: str) -> None:
        raise NotImplementedError

    async def count(self, queue: str) -> int:
        raise NotImplementedError

    async def get(self, queue: str) -> Delivery | None:
        raise NotImplementedError

    async def subscribe(self, queue: str, tag: str, prefetch: int) -> None:
        """Deliveries go to `receivers[tag]`."""
        raise NotImplementedError

    async def unsubscribe(self, tag: str) -> None:
        raise NotImplementedError

    async def publish(self, batch: Sequence[Publication], conclude: Conclude) -> None:
        """Return once each is concluded, however long that takes."""
        raise NotImplementedError

    def receive(self, incoming: Any) -> None:
        """Take what the decoder made of this session's frames."""
        raise NotImplementedError

    def _settle(self, tag: int, consumer_tag: str, settlement: Settlement) -> None:
        raise NotImplementedError

    def _leave(self) -> None:
        """Ask the broker to end the session."""
        raise NotImplementedError

    def _settle_if_open(self, tag: int, settlement: Settlement) -> None:
        if self.failure is None and tag in self.unsettled:
            self._settle(tag, self.unsettled.pop(tag), settlement)


class Link(Conversation, InboundHandler):
    sharable = False
    channel: Channel

    def __init__(self, loop: EventLoop, address: Address, version: str, terms: Terms) -> None:
        self.link = self
        self.loop = loop
        self.address = address
        self.version = version
        self.terms = terms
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
        """The session for a request about `queue`. Callers take turns."""
        usable = [session for session in self.sessions.values() if session.failure is None]
        for session in usable:
            if queue is not None and (session.owned_queue == queue or (to_fetch and session.fetches_from == queue)):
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

    async def hang_up(self) -> None:
        """The broker's answer shows that it has seen every settlement."""
        with contextlib.suppress(ClientError):
            self._say_goodbye()
            await self.next_answer(_CLOSE_SECONDS)
        self.abort(ClientStateError("the connection has been shut down"))
        await self.channel.close_future

    def abort(self, error: ClientError) -> None:
        self._end(error)
        self.channel.abort()

    def time_out(self, seconds: float) -> None:
        self.abort(RequestTimeoutError(f"{self.address} gave no answer in {seconds:g} s: check it, or allow more time"))

    def handler_added(self, ctx: HandlerContext) -> None:
        self.channel = ctx.channel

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

    def _say_goodbye(self) -> None:
        raise NotImplementedError

    async def _ask(self, frames: bytes, expected: type[Any]) -> Any:
        """A step of the handshake."""
        self.transmit(frames)
        answer = await self.next_answer(self.terms.connect_timeout)
        if not isinstance(answer, expected):
            raise UnreachableError(f"{self.address} sent {type(answer).__name__} in place of {expected.__name__}")
        return answer

    async def _present(self, start_ok: bytes, expected: type[Any]) -> Any:
        """The step of the handshake that carries the credentials."""
        try:
            return await self._ask(start_ok, expected)
        except BrokerError as error:
            raise LoginRefusedError(str(error), error.code) from None

    def _sasl_answer(self, offered: Sequence[str]) -> tuple[str, bytes]:
        """The mechanism and its response."""
        target = self.terms.target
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
            self.channel.pipeline.add_first(Heartbeats(frame, seconds))

    def _closed_by_broker(self, close_ok: bytes, code: int, text: str, culprit: Session | None = None) -> None:
        """Only what provoked it fails for good: the handshake, or the request of `culprit`. The rest is tried again."""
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


def fitted(data: bytes, bytes_max: int) -> bytes:
    """A broker would answer a larger header or method by closing the whole connection."""
    if len(data) > bytes_max:
        raise ValueError(f"the fields take {len(data)} bytes, and must fit in {bytes_max}")
    return data


@contextlib.contextmanager
def encoding(version: str) -> Iterator[None]:
    """Blames the caller for a request that the wire can't carry."""
    try:
        yield
    except _ENCODING_ERRORS as error:
        raise ConfigurationError(f"the request can't be sent in AMQP {version}: {error}") from None


@contextlib.contextmanager
def encoding_message(version: str, publication: Publication, conclude: Conclude) -> Iterator[None]:
    """Fails a message that the wire can't carry, and lets the rest of its batch go on."""
    try:
        yield
    except _ENCODING_ERRORS as error:
        conclude(publication, InvalidMessageError(f"a property or header can't be sent in AMQP {version}: {error}"))
