"""Links between members: MessagePack frames under TLS, on which each end proves that it knows the set's secret.

Every member derives the same key and certificate from the secret, and trusts only that certificate. So there is no
authority to set up, and the handshake is plain TLS 1.3.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime

import attrs
import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from OpenSSL import SSL, crypto
from zope.interface import implementer

from qmesh.net import (
    Address,
    Bootstrap,
    Channel,
    ChannelFuture,
    ChannelInitializer,
    ChannelOptions,
    ConnectionLimit,
    EventLoop,
    HandlerContext,
    InboundHandler,
    LengthFieldBasedFrameDecoder,
    ServerBootstrap,
    ServerChannel,
    TlsContext,
    TlsError,
)
from qmesh.replication import messages
from qmesh.replication.interfaces import IConnector, ILink, ILinkHandler

_LENGTH_BYTES = 4
_FRAME_BYTES_MAX = 2**32 - 1  # only a member that has proved the secret gets as far as a frame
_LINKS_MAX = 256
_CONNECT_SECONDS = 2.0


@implementer(IConnector)
class Links:
    """Makes and accepts one node's links, on its loop. `set_name` salts the secret."""

    def __init__(self, loop: EventLoop, secret: str, set_name: str) -> None:
        self._loop = loop
        self._openssl = _tls_from_secret(secret, set_name)

    def listen(self, address: str, accept: Callable[[ILink], ILinkHandler | None]) -> ServerChannel:
        """Bind `HOST:PORT`, or raise `NetError`. Not from the loop."""
        bootstrap = ServerBootstrap(
            self._loop,
            self._loop,
            handler=ConnectionLimit(_LINKS_MAX, "let only the set's members reach the replication port"),
            child_handler=ChannelInitializer(lambda channel: _Link(accept=accept).initialize(channel)),
            child_options=ChannelOptions(tls=TlsContext(self._openssl, is_server=True)),
        )
        return bootstrap.bind(_with_tls(address))

    def connect(self, address: str, handler: ILinkHandler) -> ILink:
        link, tls = _Link(handler), TlsContext(self._openssl, is_server=False, check_hostname=False)
        options = ChannelOptions(tls=tls, connect_timeout=_CONNECT_SECONDS)

        def connected(future: ChannelFuture[Channel]) -> None:
            if (error := future.exception()) is not None:
                self._loop.try_execute(link.end, _explain(error))

        bootstrap = Bootstrap(self._loop, handler=ChannelInitializer(link.initialize), options=options)
        bootstrap.connect(_with_tls(address)).add_done_callback(connected)  # type: ignore[arg-type]
        return link


@implementer(ILink)
class _Link(InboundHandler):
    """One end of a link. One that was accepted is shown to the node only with its first message."""

    sharable = False

    def __init__(
        self, handler: ILinkHandler | None = None, accept: Callable[[ILink], ILinkHandler | None] | None = None
    ) -> None:
        self._handler = handler
        self._accept = accept
        self._ctx: HandlerContext | None = None
        self._waiting: list[messages.Message] = []
        self._is_open = True
        self._reason = "the peer closed it"

    def initialize(self, channel: Channel) -> None:
        channel.pipeline.add_last(LengthFieldBasedFrameDecoder(_FRAME_BYTES_MAX, strip=_LENGTH_BYTES))
        channel.pipeline.add_last(self)
        if self._accept is not None:
            ConnectionLimit.set_idle(channel, True)

    def send(self, message: messages.Message) -> None:
        if not self._is_open:
            return
        if self._ctx is None:
            return self._waiting.append(message)
        frame = messages.encode(message)
        self._ctx.write(len(frame).to_bytes(_LENGTH_BYTES))
        self._ctx.write(frame)
        self._ctx.flush()

    def close(self) -> None:
        self._is_open = False
        if self._ctx is not None:
            self._ctx.close()

    def end(self, reason: str) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open and self._handler is not None:
            self._handler.link_closed(reason)

    def channel_active(self, ctx: HandlerContext) -> None:
        self._ctx, waiting, self._waiting = ctx, self._waiting, []
        for message in waiting:
            self.send(message)
        if not self._is_open:
            ctx.close()

    def channel_read(self, ctx: HandlerContext, frame: bytes) -> None:
        if self._accept is not None:
            ConnectionLimit.set_idle(ctx.channel, False)
            self._handler, self._accept = self._accept(self), None
        if self._is_open and self._handler is not None:
            self._handler.message_received(messages.decode(frame))

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        self._reason = _explain(error)
        if not isinstance(error, OSError | TlsError | msgspec.DecodeError):
            ctx.fire_exception_caught(error)
        ctx.channel.abort()

    def channel_inactive(self, ctx: HandlerContext) -> None:
        ctx.channel.loop.try_execute(self.end, self._reason)


def _explain(error: BaseException) -> str:
    if "certificate verify failed" in str(error):
        return "it has another replication_secret: give every member the same"
    if isinstance(error, msgspec.DecodeError):
        return f"it sent what this release can't read ({error}): upgrade this node"
    if "no answer in" in str(error):
        return "it doesn't answer: check that it runs, and that no firewall is in the way"
    return str(error)


def _with_tls(address: str) -> Address:
    return attrs.evolve(Address.parse(address), scheme="tls")


def _tls_from_secret(secret: str, set_name: str) -> SSL.Context:
    # Anyone who connects sees the public key, so each guess at the secret must be costly.
    seed = hashlib.scrypt(secret.encode(), salt=f"qmesh replication {set_name}".encode(), n=2**14, r=8, p=1, dklen=32)
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "qmesh replica set")])
    valid = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid).sign(key, None)
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.use_certificate(certificate)
    context.use_privatekey(key)
    store = context.get_cert_store()
    assert store is not None
    store.add_cert(crypto.X509.from_cryptography(certificate))
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
    return context
