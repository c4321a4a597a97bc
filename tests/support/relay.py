"""A network that fails on demand."""

import contextlib
import socket
import threading

from tests.support.processes import LOOPBACK


class Relay:
    """Passes connections on its own loopback `port` to `target_port`, which may be changed. A context manager."""

    def __init__(self, target_port):
        self.target_port = target_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._muted = set()
        self._threads = []
        self._is_closing = False
        self._spawn(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def mute(self):
        """The present connections stay open and carry nothing, not even a close. New ones work."""
        self._muted.update(self._sockets)

    def cut(self):
        for each in self._sockets[:]:
            _shut(each)

    def close(self):
        if self._is_closing:
            return
        self._is_closing = True
        socket.create_connection((LOOPBACK, self.port)).close()  # Only on Linux would a shutdown end the `accept`.
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for each in [self._listener, *self._sockets]:
            each.close()

    def _spawn(self, work, *args):
        self._threads.append(thread := threading.Thread(target=work, args=args, daemon=True))
        thread.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self._is_closing:
                    return near.close()
                try:
                    far = socket.create_connection((LOOPBACK, self.target_port))
                except ConnectionError:
                    near.close()
                    continue
                self._sockets += near, far
                self._spawn(self._pump, near, far)
                self._spawn(self._pump, far, near)

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source not in self._muted:
                    sink.sendall(data)
        if source not in self._muted:
            _shut(sink)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
