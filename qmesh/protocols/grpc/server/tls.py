"""TLS and plain text on one port. Java's and Go's SDKs use TLS unless told not to, and the others don't."""

from datetime import UTC, datetime
from typing import Final

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from qmesh.net import HandlerContext, InboundHandler, TlsContext, TlsHandler

ALPN: Final = b"h2"

_HANDSHAKE_RECORD: Final = b"\x16"


class TlsDetector(InboundHandler):
    """Gives its place to a `TlsHandler` if the client begins with a handshake."""

    def __init__(self, context: TlsContext) -> None:
        self._context = context

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        if data.startswith(_HANDSHAKE_RECORD):
            ctx.pipeline.replace(self, TlsHandler(self._context))
        else:
            ctx.pipeline.remove(self)
        ctx.fire_channel_read(data)


def self_signed_context() -> TlsContext:
    """For a server with no certificate. It proves nothing, and serves the SDKs that check nothing."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "qmesh")])
    first_day, last_day = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), first_day, last_day)
    context = TlsContext.server(None, alpn=ALPN)
    context.openssl.use_certificate(builder.sign(key, hashes.SHA256()))
    context.openssl.use_privatekey(key)
    return context
