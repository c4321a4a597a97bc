"""The client side: every connection sends a window of frames, checks their echo, and sends it again."""

import contextlib
import os
import selectors
import socket
import time

CONNECTIONS = 32
FRAME_BYTES = 128


def measure(server, in_flight, seconds):
    """Load a `ServerProcess` for `seconds`, and return its rates."""
    window = b"".join(FRAME_BYTES.to_bytes(2) + os.urandom(FRAME_BYTES) for _ in range(in_flight))
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(CONNECTIONS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.ports[0])))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            selector.register(connection, selectors.EVENT_READ, bytearray())
        cpu_before, started = server.cpu_seconds(), time.monotonic()
        frames = in_flight * _exchange(selector, window, started + seconds)
        elapsed, cpu = time.monotonic() - started, server.cpu_seconds() - cpu_before
    return {"frames/s": frames / elapsed, "frames/CPU-s": frames / cpu}


def _exchange(selector, window, deadline):
    for key in selector.get_map().values():
        key.fileobj.sendall(window)
    windows, outstanding = 0, CONNECTIONS
    while outstanding:
        if not (ready := selector.select(30)):
            raise TimeoutError("the server stopped echoing")
        go_on = time.monotonic() < deadline
        for (connection, _, _, echo), _ in ready:
            if not (data := connection.recv(len(window))):
                raise ConnectionError("the server hung up")
            echo += data
            if len(echo) < len(window):
                continue
            if echo != window:
                raise AssertionError("the echo differs from what was sent")
            echo.clear()
            windows += 1
            if go_on:
                connection.sendall(window)
            else:
                outstanding -= 1
    return windows
