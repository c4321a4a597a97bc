"""`udp://HOST:PORT`: each read is one datagram, and so is each write. What has no room is dropped, as UDP allows.

A listener shows each peer address as a connection. They share its socket, so they close with it, and beyond
`datagram_peers_max` the peer that has been silent longest is closed.
"""

from __future__ import annotations

import contextlib
import errno
import socket
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from qmesh.net.address import Address
from qmesh.net.errors import NetError
from qmesh.net.interfaces import INetworkConnection
from qmesh.net.options import ChannelOptions, Framing
from qmesh.net.transports.base import BaseConnection
from qmesh.net.transports.sockets import SocketConnector, SocketListener, Watcher, address_of

DATAGRAM_BYTES_MAX = 65536
DATAGRAMS_PER_TURN = 64
WAITING_DATAGRAMS_MAX = 256
WAITING_BYTES_MAX = 256 * 1024


class _DatagramConnection(BaseConnection):
    def __init__(self, sock: socket.socket, peer: Any) -> None:
        super().__init__(address_of("udp", sock.getsockname()), address_of("udp", peer))
        self._socket = sock
        self._peer = peer

    def send(self, chunks: Sequence[bytes]) -> None:
        for datagram in chunks:
            try:
                self.bytes_written += self._send(datagram)
            except OSError as error:
                if error.errno == errno.EMSGSIZE:
                    self._end(NetError(f"{len(datagram)} bytes do not fit in a datagram: send less, or use tcp"))

    def _send(self, datagram: bytes) -> int:
        return self._socket.sendto(datagram, self._peer)

    def _receive(self, datagram: bytes) -> None:
        self.bytes_read += len(datagram)
        self.receiver.received(datagram)


class _AcceptedConnection(_DatagramConnection):
    """Fed from the listener's loop."""

    def __init__(self, sock: socket.socket, peer: Any) -> None:
        super().__init__(sock, peer)
        self._lock = threading.Lock()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._dismissed = False

    def offer(self, datagram: bytes) -> None:
        with self._lock:
            if len(self._waiting) >= WAITING_DATAGRAMS_MAX or self._waiting_bytes >= WAITING_BYTES_MAX:
                return
            self._waiting.append(datagram)
            self._waiting_bytes += len(datagram)
            first = len(self._waiting) == 1
        if first and self.is_started:
            self.loop.run(self._deliver)

    def dismiss(self) -> None:
        with self._lock:
            self._dismissed = True
        if self.is_started:
            self.loop.run(self._deliver)

    def _reading_changed(self) -> None:
        if not self.is_closing:
            self.loop.execute(self._deliver)

    def _deliver(self) -> None:
        while self.is_reading:
            with self._lock:
                if not self._waiting:
                    break
                datagram = self._waiting.popleft()
                self._waiting_bytes -= len(datagram)
            self._receive(datagram)
        if self._dismissed:
            self._end()


class _DialedConnection(_DatagramConnection):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, sock.getpeername())
        self._watcher = Watcher(sock, self._readable)

    def _send(self, datagram: bytes) -> int:
        return self._socket.send(datagram)

    def _readable(self, _: Watcher) -> None:
        with contextlib.suppress(OSError):  # Nothing more to read, or word that an earlier datagram was refused.
            self._receive(self._socket.recv(DATAGRAM_BYTES_MAX))

    def _reading_changed(self) -> None:
        if self.is_started:
            reactor = self.loop.reactor
            (reactor.addReader if self.is_reading else reactor.removeReader)(self._watcher)

    def _release(self) -> None:
        self._reading_changed()
        self._socket.close()


class UdpListener(SocketListener):
    framing = Framing.DATAGRAM
    kind = socket.SOCK_DGRAM

    def __init__(self, address: Address, options: ChannelOptions) -> None:
        super().__init__(address, options)
        self._peers: OrderedDict[Any, _AcceptedConnection] = OrderedDict()

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].dismiss()
        super().close()

    def _readable(self, watcher: Watcher) -> None:
        for _ in range(DATAGRAMS_PER_TURN):
            try:
                datagram, peer = watcher.sock.recvfrom(DATAGRAM_BYTES_MAX)
            except OSError:
                return
            connection = self._peers.get(peer)
            if connection is None or connection.is_closed:
                connection = self._peers[peer] = _AcceptedConnection(watcher.sock, peer)
                self._accepted(connection)
            if peer in self._peers:
                self._peers.move_to_end(peer)
            connection.offer(datagram)
            if len(self._peers) > self.options.datagram_peers_max:
                self._peers.popitem(last=False)[1].dismiss()


class UdpConnector(SocketConnector):
    framing = Framing.DATAGRAM
    kind = socket.SOCK_DGRAM

    def _connection(self, sock: socket.socket) -> INetworkConnection:
        return _DialedConnection(sock)
