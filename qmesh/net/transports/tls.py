"""`tls://HOST:PORT`: TCP under TLS. The context is `ChannelOptions.tls`, or comes from `?cert=&key=&ca=`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from zope.interface import implementer

from qmesh.net.address import Address
from qmesh.net.errors import AddressError, ConnectError, TlsError
from qmesh.net.future import ChannelFuture
from qmesh.net.interfaces import INetworkConnection, IReceiver
from qmesh.net.loops.base import EventLoop, ScheduledTask
from qmesh.net.options import ChannelOptions
from qmesh.net.tls import HANDSHAKE_SECONDS, TlsContext, TlsSession, handshake_timed_out
from qmesh.net.transports.base import BaseConnection
from qmesh.net.transports.sockets import SocketConnector, SocketListener

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


@implementer(IReceiver)
class TlsConnection(BaseConnection):
    """Wraps another connection, whose receiver it is. Its byte counts are of plain text."""

    def __init__(self, inner: INetworkConnection, session: TlsSession) -> None:
        super().__init__(inner.local_address, inner.remote_address)
        self._inner = inner
        self._session = session
        self._handshake: ChannelFuture[None] | None = None
        self._timer: ScheduledTask | None = None
        self._unread = b""
        self._plain_bytes = 0
        self._dropped_bytes = 0
        self._inner_closed = False
        self._error: Exception | None = None

    @property
    def peer_certificate(self) -> Certificate | None:
        """Known by the time the first data arrives."""
        return self._session.peer_certificate if self._session.is_established else None

    def shake_hands(self, loop: EventLoop) -> ChannelFuture[None]:
        if self._handshake is None:
            self.loop = loop
            self._handshake = ChannelFuture(loop)
            self._timer = loop.schedule(HANDSHAKE_SECONDS, self._time_out)
            self._inner.start(loop, self)
            self._send_output()
        return self._handshake

    def start(self, loop: EventLoop, receiver: IReceiver) -> None:
        self.shake_hands(loop)
        super().start(loop, receiver)

    def send(self, chunks: Sequence[bytes]) -> None:
        data = b"".join(chunks)
        self._plain_bytes += len(data)
        if self.is_closing:
            self._dropped_bytes += len(data)
        else:
            self._session.encrypt(data)
        self._send_output()

    def close(self) -> None:
        self.pause_reading()
        self.is_closing = True
        if not self._session.held_bytes:
            self._session.shut_down()
            self._send_output()
            self._inner.close()

    def abort(self) -> None:
        self.is_closing = True
        self.pause_reading()
        self._inner.abort()
        if self._inner_closed:
            self._end(self._error)

    def received(self, data: bytes) -> None:
        session = self._session
        was_established = session.is_established
        try:
            self._unread += session.decrypt(data)
        except TlsError as error:
            self._fail(error)
            return
        self._send_output()
        if session.is_established and not was_established:
            self._established()
        self._deliver()

    def sent(self) -> None:
        self._count()
        if self.is_started:
            self.receiver.sent()

    def exception(self, error: Exception) -> None:
        self._error = self._error or error

    def closed(self) -> None:
        self._inner_closed = True
        assert self._handshake is not None and self._timer is not None
        self._timer.cancel()
        if not self._handshake.done():
            self._handshake.set_exception(self._error or TlsError("the peer hung up during the TLS handshake"))
        if self.is_started:
            self._end(self._error)

    def _time_out(self) -> None:
        """After one more poll, since the peer's answer may have waited through a long turn."""
        self._timer = self.loop.schedule(0, self._fail, handshake_timed_out())

    def _established(self) -> None:
        assert self._handshake is not None and self._timer is not None
        self._timer.cancel()
        self._reading_changed()
        self._handshake.set_result(None)
        if self.is_closing:
            self.close()
        if self.is_started:
            self.receiver.sent()

    def _deliver(self) -> None:
        if not (self.is_started and self.is_reading):
            return
        if data := self._unread:
            self._unread = b""
            self.bytes_read += len(data)
            self.receiver.received(data)
            if not self.is_reading and not self.is_closing:  # The end waits behind what the receiver has yet to handle.
                return
        if self._inner_closed:
            self._end(self._error)
        elif self._session.peer_has_closed:
            self.close()

    def _reading_changed(self) -> None:
        if not self._session.is_established:
            return
        if self.is_started and self.is_reading:
            self._inner.resume_reading()
            self.loop.execute(self._deliver)
        else:
            self._inner.pause_reading()

    def _send_output(self) -> None:
        if output := self._session.take_output():
            self._inner.sender.send([output])
        self._count()

    def _count(self) -> None:
        self.pending_bytes = self._session.held_bytes + self._inner.sender.pending_bytes + self._dropped_bytes
        self.bytes_written = max(self.bytes_written, self._plain_bytes - self.pending_bytes)

    def _fail(self, error: TlsError) -> None:
        self._error = self._error or error
        self.is_closing = True
        self._send_output()
        if self._inner.sender.pending_bytes:
            self._inner.abort()
        else:
            self._inner.close()


def _context(address: Address, options: ChannelOptions, is_server: bool) -> TlsContext:
    if unknown := set(address.options) - {"cert", "key", "ca"}:
        raise AddressError(f"{address} has the unknown option {min(unknown)!r}: use cert, key and ca")
    certificate, key, ca = (address.options.get(name) for name in ("cert", "key", "ca"))
    if options.tls is not None and not address.options:
        if options.tls.is_server != is_server:
            raise TlsError(f"{address} needs a TlsContext.{'server' if is_server else 'client'}()")
        return options.tls
    if not is_server:
        return TlsContext.client(ca, certificate, key)
    if certificate is None:
        raise AddressError(f"{address} needs a certificate: add ?cert=FILE&key=FILE, or set ChannelOptions.tls")
    return TlsContext.server(certificate, key, ca)


class TlsListener(SocketListener):
    def accept(self, loop: EventLoop, accepted: Callable[[INetworkConnection], None]) -> None:
        context = _context(self.address, self.options, is_server=True)
        super().accept(loop, lambda inner: accepted(TlsConnection(inner, TlsSession(context))))


class TlsConnector(SocketConnector):
    """Connecting includes the handshake, so a server that can't be trusted fails the connect."""

    _secured: TlsConnection | None = None
    _has_begun = False  # It never does if its files can't be used.

    def connect(self, loop: EventLoop) -> ChannelFuture[INetworkConnection]:
        self._session = TlsSession(_context(self.address, self.options, False), self.address.host or "localhost")
        self._has_begun = True
        return super().connect(loop)

    def close(self) -> None:
        if self._secured is not None:
            self._secured.abort()
        if self._has_begun:
            super().close()

    def _succeed(self, connection: INetworkConnection) -> None:
        self._secured = TlsConnection(connection, self._session)
        self._secured.shake_hands(self._loop).add_done_callback(lambda done: self._shaken(done.exception()))

    def _shaken(self, error: BaseException | None) -> None:
        secured, self._secured = self._secured, None
        if secured is None or self._future.done():
            return
        if error is None:
            self._future.set_result(secured)
        else:
            failure = ConnectError(f"cannot connect to {self.address}: {error}")
            failure.__cause__ = error
            self._future.set_exception(failure)
