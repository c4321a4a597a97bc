"""What a forked child must let go of: it inherits the parent's descriptors, but none of the threads that use them."""

import os
import socket
import weakref
from typing import Protocol


class Inherited(Protocol):
    def abandon(self) -> None:
        """Close the child's copies of descriptors, touching nothing that is shared with the parent."""


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_others: weakref.WeakSet[Inherited] = weakref.WeakSet()


def close_in_child(sock: socket.socket) -> socket.socket:
    _sockets.add(sock)
    return sock


def abandon_in_child(inherited: Inherited) -> None:
    _others.add(inherited)


def _after_fork() -> None:
    for sock in list(_sockets):
        sock.close()
    for inherited in list(_others):
        inherited.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
