"""Tells the operator when a client has come to the port of another protocol, by the first bytes that it sends."""

import re
from typing import Final, NamedTuple

from qmesh.net import HandlerContext, InboundHandler, ThrottledLogger, TlsError

_ENOUGH_BYTES: Final = 12


class _Protocol(NamedTuple):
    title: str
    opening: bytes
    """A regular expression for its first bytes."""
    listeners: tuple[str, ...]
    """Those that serve it. Users are pointed to the first."""


_TLS: Final = _Protocol("TLS", rb"\x16\x03[\x00-\x04]", ("grpc",))
_PROTOCOLS: Final = (
    _TLS,
    _Protocol("gRPC", rb"PRI \* HTTP/2", ("grpc",)),
    _Protocol("HTTP", rb"(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) [/*h]", ("http", "stomp")),
    _Protocol("AMQP", rb"AMQP", ("amqp",)),
    _Protocol("STOMP", rb"(CONNECT|STOMP)\r?\n", ("stomp",)),
    # A frame's length, and then a header in JSON or in binary.
    _Protocol("RocketMQ's remoting", rb'\x00...(\x00...\{"|\x01\x00..)', ("nameserver", "rocketmq")),
)
KNOWN_LISTENERS: Final = frozenset(name for protocol in _PROTOCOLS for name in protocol.listeners)
_ANSWERING_LISTENERS: Final = ("amqp", "http", "stomp")
"""These answer a stranger in a way that shows what they are, which AMQP's specifications even demand."""


class WrongProtocolDetector(InboundHandler):
    """The first handler of a connection to one of the `KNOWN_LISTENERS`. It leaves once it has seen enough."""

    sharable = False

    def __init__(self, listener: str, warn: ThrottledLogger) -> None:
        self._listener = listener
        self._warn = warn
        self._opening = b""

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        self._opening += data[:_ENOUGH_BYTES]
        protocol = _protocol_of(self._opening)
        if protocol and self._listener not in protocol.listeners:
            self._report(ctx, protocol)
            if self._listener not in _ANSWERING_LISTENERS:
                ctx.channel.close()
                return
        ctx.fire_channel_read(data)
        if (protocol or len(self._opening) >= _ENOUGH_BYTES) and not ctx.is_removed:
            ctx.pipeline.remove(self)

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        """At a tls:// address, a client without TLS gets no further than the handshake."""
        protocol = _protocol_of(error.opening) if isinstance(error, TlsError) else None
        if protocol is None or protocol is _TLS:
            ctx.fire_exception_caught(error)
        else:
            self._report(ctx, protocol)

    def _report(self, ctx: HandlerContext, protocol: _Protocol) -> None:
        if protocol is _TLS:
            cure = f"turn it off in the client, or give --{self._listener} a tls:// address"
        elif self._listener in protocol.listeners:
            cure = "this address is tls://, so turn TLS on in the client"
        else:
            cure = f"start with --{protocol.listeners[0]}, and connect to that port"
        # Each protocol has a format of its own, so that a flood of one hides no other.
        line = "Refused {peer} on the {listener} port: this looks like " + protocol.title + ": {cure}"
        self._warn(line, peer=ctx.channel.remote_address, listener=self._listener, cure=cure)


def _protocol_of(opening: bytes) -> _Protocol | None:
    return next((each for each in _PROTOCOLS if re.match(each.opening, opening, re.DOTALL)), None)
