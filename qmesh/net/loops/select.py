"""Loops of the kind `select`, the only kind with sockets that Windows has.

Python's `select.select` raises for more than it was built for, and a loop would then fail on every turn.
"""

import selectors
import sys
from collections.abc import Collection
from typing import Any

from qmesh.net.errors import NetError

if sys.platform == "win32":
    import ctypes

    _winsock = ctypes.WinDLL("ws2_32", use_last_error=True)
    _WAIT_SECONDS_MAX = 86_400

    def _socket_set(sockets: Collection[int]) -> ctypes.Array[ctypes.c_size_t]:
        """Winsock's `fd_set`: a count, and then that many sockets."""
        return (ctypes.c_size_t * (1 + len(sockets)))(len(sockets), *sockets)

    class SelectSelector(selectors.SelectSelector):
        """Calls Winsock itself, which takes any number of sockets where Python takes 512."""

        def _select(
            self, readers: Collection[int], writers: Collection[int], _: object, timeout: float | None
        ) -> tuple[list[int], list[int], list[int]]:
            sets = _socket_set(readers), _socket_set(writers), _socket_set(writers)
            seconds = _WAIT_SECONDS_MAX if timeout is None else min(timeout, _WAIT_SECONDS_MAX)
            timeval = (ctypes.c_long * 2)(*divmod(round(seconds * 1e6), 1_000_000))
            if _winsock.select(0, *sets, timeval) < 0:
                raise ctypes.WinError(ctypes.get_last_error())
            readable, writable, failed = (each[1 : 1 + each[0]] for each in sets)
            return readable, writable + failed, []  # A failed connect is reported only in the third set.

else:
    _FD_SETSIZE = 1024

    class SelectSelector(selectors.SelectSelector):
        """Refuses the one socket that `select` can't watch, so that the others go on."""

        def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
            if fileobj >= _FD_SETSIZE:
                raise NetError(f"a loop of kind 'select' takes only the first {_FD_SETSIZE} descriptors: use another")
            return super().register(fileobj, events, data)
