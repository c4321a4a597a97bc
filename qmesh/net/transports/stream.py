"""A connection over a stream socket."""

from __future__ import annotations

import contextlib
import socket
from collections import deque
from collections.abc import Sequence
from time import monotonic

from qmesh.net.address import Address
from qmesh.net.loops.base import ScheduledTask
from qmesh.net.pace import READ_SECONDS
from qmesh.net.transports.base import BaseConnection

# `recv` allocates what it is asked for, and above 128 KiB that means mapping memory: too dear for a small message.
SMALL_READ_BYTES = 64 * 1024
LARGE_READ_BYTES = 256 * 1024
READS_MAX = 8
JOINED_BYTES_MAX = 256 * 1024
LINGER_SECONDS = 1.0
HALF_CLOSED_STALL_SECONDS = 5.0


class SocketConnection(BaseConnection):
    """Writes straight to the socket, and asks the reactor for writability only when that falls short."""

    def __init__(self, sock: socket.socket, local_address: Address, remote_address: Address) -> None:
        super().__init__(local_address, remote_address)
        self._socket = sock
        self._read_bytes = SMALL_READ_BYTES
        self._is_watched = False
        self._backlog: deque[bytes | memoryview] = deque()
        self._linger: ScheduledTask | None = None

    def send(self, chunks: Sequence[bytes]) -> None:
        data = b"".join(chunks)
        if self.pending_bytes or self.is_closing:
            self.pending_bytes += len(data)
            if self._backlog:
                self._backlog.append(data)
            return
        sent = self._send(data)
        if sent < len(data):
            self.pending_bytes = len(data) - sent
            if not self.is_closed:
                self._backlog.append(memoryview(data)[sent:])
                self.loop.reactor.addWriter(self)

    def close(self) -> None:
        if self.is_closing:
            return
        self.pause_reading()
        self._watch(False)
        self.is_closing = True
        if not self.pending_bytes:
            self._hang_up()

    def fileno(self) -> int:
        return self._socket.fileno()

    def logPrefix(self) -> str:
        return "qmesh.net"

    def doRead(self) -> None:
        """Reads on while more is surely waiting, so that what follows each turn, such as a sync, serves more."""
        if not (self.is_reading or self.is_closing):
            self._watch(False)
        elif self._read() == LARGE_READ_BYTES:
            deadline = monotonic() + READ_SECONDS / 2
            for _ in range(READS_MAX - 1):
                if not self.is_reading or self._read() < LARGE_READ_BYTES or monotonic() > deadline:
                    break

    def doWrite(self) -> None:
        backlog = self._backlog
        parts = [backlog.popleft()]
        size = len(parts[0])
        while backlog and size + len(backlog[0]) <= JOINED_BYTES_MAX:
            size += len(backlog[0])
            parts.append(backlog.popleft())
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        sent = self._send(data)
        if self.is_closed:
            return
        self.pending_bytes -= sent
        if sent < size:
            backlog.appendleft(memoryview(data)[sent:])
        elif not backlog:
            self.loop.reactor.removeWriter(self)
            if self.is_closing:
                self._hang_up()
        if sent:
            self.receiver.sent()

    def connectionLost(self, reason: object) -> None:
        self._end()

    def _read(self) -> int:
        try:
            data = self._socket.recv(self._read_bytes)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._fail(error)
            return 0
        size = len(data)
        if self.is_closing:
            if not size:
                self._end()
        elif size:
            self._read_bytes = SMALL_READ_BYTES if size < SMALL_READ_BYTES else LARGE_READ_BYTES
            self.bytes_read += size
            self.receiver.received(data)
        else:
            self._peer_finished()
        return size

    def _send(self, data: bytes | memoryview) -> int:
        try:
            sent = self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._fail(error)
            return 0
        self.bytes_written += sent
        return sent

    def _fail(self, error: OSError) -> None:
        self._end(None if isinstance(error, ConnectionError) else error)

    def _peer_finished(self) -> None:
        """The peer may have shut only its own half, so what it is owed still goes out, while it keeps taking it."""
        self.close()
        if self._backlog:
            self._linger = self.loop.schedule(HALF_CLOSED_STALL_SECONDS, self._give_up_unless_moved, self.bytes_written)

    def _give_up_unless_moved(self, bytes_written: int) -> None:
        if self.bytes_written == bytes_written:
            self._end()
        else:
            self._peer_finished()

    def _hang_up(self) -> None:
        """Discard unread input and close. Closing over it would reset the connection, and could lose our last reply."""
        with contextlib.suppress(OSError):
            if self._socket.recv(SMALL_READ_BYTES):
                self._socket.shutdown(socket.SHUT_WR)
                self._watch(True)
                self._stop_lingering()
                self._linger = self.loop.schedule(LINGER_SECONDS, self._end)
                return
        self._end()

    def _stop_lingering(self) -> None:
        if self._linger is not None:
            self._linger.cancel()

    def _reading_changed(self) -> None:
        """Most pauses end before more input comes, so the reactor is told of one only then. That saves system calls."""
        if self.is_reading:
            self._watch(True)

    def _watch(self, is_watched: bool) -> None:
        if is_watched != self._is_watched:
            self._is_watched = is_watched
            (self.loop.reactor.addReader if is_watched else self.loop.reactor.removeReader)(self)

    def _release(self) -> None:
        if self.is_started:
            self._watch(False)
            self.loop.reactor.removeWriter(self)
        self._stop_lingering()
        self._backlog.clear()
        self._socket.close()
