"""An in-process pipe: two connections, each on any loop, with a window between them as TCP has."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence

from qmesh.net.address import Address
from qmesh.net.transports.base import BaseConnection

WINDOW_BYTES = 256 * 1024
"""How much can wait for an end that isn't reading."""


class PipeEnd(BaseConnection):
    """The two ends share one lock, which guards `_incoming`, `_room`, `_poked` and `_peer_gone`."""

    peer: PipeEnd

    def __init__(self, local_address: Address, remote_address: Address) -> None:
        super().__init__(local_address, remote_address)
        self._lock = threading.Lock()
        self._backlog: deque[bytes | memoryview] = deque()
        self._incoming: list[bytes | memoryview] = []
        self._room = WINDOW_BYTES
        self._poked = False
        self._peer_gone = False

    def join(self, peer: PipeEnd) -> None:
        self.peer, peer.peer = peer, self
        peer._lock = self._lock

    def send(self, chunks: Sequence[bytes]) -> None:
        if data := b"".join(chunks):
            self.pending_bytes += len(data)
            if not self.is_closing:
                self._backlog.append(data)
                if len(self._backlog) == 1:  # An older backlog moves in `_pump` only, which tells the receiver.
                    self._push()

    def _reading_changed(self) -> None:
        if self.is_reading:
            self._poke()

    def _release(self) -> None:
        self._backlog.clear()
        with self._lock:
            self._incoming = []
            self.peer._peer_gone = True
        self.peer._poke()

    def _poke(self) -> None:
        """Have this end look at its state. Any thread may ask."""
        with self._lock:
            if self._poked or not self.is_started:
                return
            self._poked = True
        self.loop.try_execute(self._pump)

    def _push(self) -> int:
        """Move as much of the backlog to the peer as it has room for."""
        peer, backlog, moved = self.peer, self._backlog, 0
        with self._lock:
            gone = self._peer_gone
            while backlog and peer._room and not gone:
                data = backlog.popleft()
                if len(data) > peer._room:
                    view = memoryview(data)
                    data = view[: peer._room]
                    backlog.appendleft(view[peer._room :])
                peer._incoming.append(data)
                peer._room -= len(data)
                moved += len(data)
        self.pending_bytes -= moved
        self.bytes_written += moved
        if gone:
            self._poke()
        elif moved:
            peer._poke()
        return moved

    def _pump(self) -> None:
        with self._lock:
            self._poked = False
            gone = self._peer_gone
            was_full = not self._room
            chunks = []
            if self.is_reading:
                chunks, self._incoming, self._room = self._incoming, [], WINDOW_BYTES
            drained = not self._incoming
        if chunks:
            if was_full:
                self.peer._poke()
            data = b"".join(chunks)
            self.bytes_read += len(data)
            self.receiver.received(data)
        if gone:
            # As with a socket, an end that isn't reading learns of the loss only if it writes.
            if drained or self.pending_bytes:
                self._end()
        elif self._backlog and self._push():
            if self.is_closing and not self._backlog:
                self._end()
            self.receiver.sent()
