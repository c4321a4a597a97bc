"""STOMP over WebSocket, on the same port as plain STOMP. wsproto does the handshake and the framing."""

import re
from collections.abc import Container, Iterator
from typing import Any

from wsproto import WSConnection, events
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import RemoteProtocolError

from qmesh.net import Address, ByteToMessageDecoder, ChunkedOutput, DuplexHandler, HandlerContext, client_address
from qmesh.protocols.stomp.server.login import Peer
from qmesh.protocols.stomp.wire.frames import Frame

SUBPROTOCOLS = ("v12.stomp", "v11.stomp", "v10.stomp")

_HTTP_START = b"GET "
_WEB_ORIGIN = re.compile(r"https?://(?P<authority>(\[(?P<v6>[^]]+)\]|(?P<name>[^:]+))(:[0-9]+)?)")


class WebSocketDetector(ByteToMessageDecoder):
    """Tells from a client's first bytes whether it needs a `WebSocketHandler`, and then leaves the pipeline."""

    def __init__(self, peer: Peer, trusted_origins: Container[str]) -> None:
        super().__init__()
        self._peer = peer
        self._trusted_origins = trusted_origins

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        if data.startswith(_HTTP_START, start):
            ctx.pipeline.add_after(self, WebSocketHandler(self._peer, self._trusted_origins))
        elif _HTTP_START.startswith(data[start:]):
            return start
        ctx.pipeline.remove(self)
        return start


class WebSocketHandler(DuplexHandler):
    """Passes on the bytes of all incoming messages as one stream, and sends each write as one message.

    A write goes as text if it is UTF-8, which is what old clients expect. A large one is always binary.
    """

    sharable = False

    def __init__(self, peer: Peer, trusted_origins: Container[str]) -> None:
        self._peer = peer
        self._trusted_origins = trusted_origins
        self._websocket = WSConnection(ConnectionType.SERVER)
        self._close_reply = events.CloseConnection(CloseReason.NORMAL_CLOSURE)
        self._has_ended = False

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        if self._has_ended:
            return
        try:
            self._websocket.receive_data(data)
        except (RemoteProtocolError, UnicodeError) as error:
            self._reject(ctx, error)
            return
        parts = []
        for event in self._websocket.events():
            match event:
                case events.TextMessage():
                    parts.append(event.data.encode())
                case events.BytesMessage():
                    parts.append(bytes(event.data))
                case events.Request():
                    self._accept(ctx, event)
                case events.Ping() if ctx.channel.is_writable:  # or else pongs would pile up
                    ctx.write_and_flush(self._websocket.send(event.response()))
                case events.CloseConnection():  # also wsproto's report of a malformed frame
                    self._close_reply, self._has_ended = event.response(), True
                    break
        if payload := b"".join(parts):
            ctx.fire_channel_read(payload)
        if self._has_ended:
            ctx.fire_channel_read([Frame("DISCONNECT")])  # so the frames before it are still handled

    def write(self, ctx: HandlerContext, frame: bytes | ChunkedOutput) -> None:
        is_open = self._websocket.state is ConnectionState.OPEN
        if isinstance(frame, ChunkedOutput):
            frame.chunks = _fragments(frame.chunks) if is_open else iter(())
            ctx.write(frame)
        elif is_open:
            ctx.write(self._websocket.send(_text_or_binary(frame)))

    def close(self, ctx: HandlerContext) -> None:
        if self._websocket.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING):
            ctx.write(self._websocket.send(self._close_reply))
        ctx.close()

    def _accept(self, ctx: HandlerContext, request: events.Request) -> None:
        self._peer.uses_websocket = True
        headers = [*request.extra_headers, (b"host", request.host.encode())]
        self._peer.address = client_address(ctx.channel.remote_address, headers)
        for name, value in request.extra_headers:
            if name == b"origin" and not self._is_trusted(origin := value.decode("latin-1").lower(), request, ctx):
                self._peer.untrusted_origin = origin
        subprotocol = next((each for each in SUBPROTOCOLS if each in request.subprotocols), None)
        ctx.write_and_flush(self._websocket.send(events.AcceptConnection(subprotocol)))

    def _is_trusted(self, origin: str, request: events.Request, ctx: HandlerContext) -> bool:
        """Clients that aren't browsers give this port as their origin, and no page is served from here.

        That doesn't hold for a DNS name, which its owner can point first at a page and then at this machine.
        """
        if (match := _WEB_ORIGIN.fullmatch(origin)) and match["authority"] == request.host.lower():
            local, claimed = ctx.channel.local_address, Address("tcp", match["v6"] or match["name"])
            if claimed.is_loopback or claimed.host == local.host.removeprefix("::ffff:"):
                return True
        return origin in self._trusted_origins

    def _reject(self, ctx: HandlerContext, error: Exception) -> None:
        self._has_ended = True
        hint = getattr(error, "event_hint", None) or events.RejectConnection()
        text = f"This port speaks STOMP, alone or over WebSocket. The request is no WebSocket handshake: {error}\n"
        body = text.encode(errors="replace")
        headers = [*hint.headers, (b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % len(body))]
        ctx.write(self._websocket.send(events.RejectConnection(hint.status_code, headers, has_body=True)))
        ctx.write(self._websocket.send(events.RejectData(body)))
        ctx.close()


def _text_or_binary(frame: bytes) -> events.Event:
    try:
        return events.TextMessage(frame.decode())
    except UnicodeDecodeError:
        return events.BytesMessage(frame)


def _fragments(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """One binary message. It needs an encoder of its own, since later writes are encoded before it is."""
    encoder = Connection(ConnectionType.SERVER)
    for chunk in chunks:
        yield encoder.send(events.BytesMessage(chunk, message_finished=False))
    yield encoder.send(events.BytesMessage(b""))
