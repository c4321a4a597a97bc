"""`unix:///PATH`: a listener that looks after its socket file."""

from __future__ import annotations

import contextlib
import errno
import socket
from pathlib import Path
from typing import Any

from qmesh.net.transports.sockets import SocketListener


class UnixListener(SocketListener):
    """Replaces a socket file that nothing answers on, never any other file, and removes its own when it closes."""

    def close(self) -> None:
        if self._watchers:
            with contextlib.suppress(OSError):
                Path(self.address.path).unlink()
        super().close()

    def _bind(self, family: socket.AddressFamily, sockaddr: Any) -> socket.socket:
        path = Path(sockaddr)
        if path.is_socket():
            with socket.socket(family) as probe:
                probe.setblocking(False)
                if probe.connect_ex(sockaddr) == errno.ECONNREFUSED:
                    path.unlink()
        return super()._bind(family, sockaddr)
