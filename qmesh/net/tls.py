"""TLS with no I/O, shared by the `tls` transport and `TlsHandler`. OpenSSL is imported when it is first needed."""

from __future__ import annotations

import codecs
import contextlib
import ipaddress
import os
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from qmesh import platforms
from qmesh.net.errors import TlsError

if TYPE_CHECKING:
    from cryptography.x509 import Certificate
    from OpenSSL import SSL

File = str | os.PathLike[str]

HANDSHAKE_SECONDS = 10.0
_READ_BYTES = 16 * 1024  # the most that a record holds
_OPENING_BYTES = 16
_OUTPUT_BYTES = 64 * 1024
_PEM_CERTIFICATE = re.compile(rb"^-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.M | re.S)
_CERTIFICATE_CURE = "give a file in ASCII in which each -----BEGIN CERTIFICATE----- starts a line"
_KEY_CURE = "give the key of the chain's first certificate, as a file in ASCII with a line that has PRIVATE KEY"


@attrs.frozen
class TlsEstablished:
    """The user event that follows `TlsHandler`'s handshake."""

    peer_certificate: Certificate | None


@attrs.define(eq=False)
class TlsContext:
    """Certificates and whom to trust, read from PEM files. Make one with `server` or `client`."""

    openssl: SSL.Context
    """Put another here to renew the certificate. Sessions that have begun keep the old one."""
    is_server: bool
    check_hostname: bool = True
    expires_at: float | None = None
    """For a server, when the first certificate of its chain or of its clients' authorities expires, as Unix time."""

    @classmethod
    def server(
        cls,
        certificate: File | None,
        key: File | None = None,
        client_ca: File | None = None,
        *,
        client_required: bool = True,
        alpn: bytes | None = None,
    ) -> TlsContext:
        """`key` defaults to the certificate's file. Without a `certificate`, give one to the result's `openssl`.

        With `client_ca`, a client's certificate must come from it. Unless `client_required`, a client may show none.
        `alpn` is a protocol to agree on with clients that offer it, such as `b"h2"`.
        """
        from OpenSSL import SSL

        context = _openssl_context(certificate, key, client_ca)
        context.set_session_id(b"qmesh")
        if alpn is not None:
            context.set_alpn_select_callback(
                lambda _, offered: alpn if alpn in offered else SSL.NO_OVERLAPPING_PROTOCOLS
            )
        if client_ca is not None:
            context.load_client_ca(os.fsencode(client_ca))  # So that a client with several shows the right one.
            context.set_verify(SSL.VERIFY_PEER | (SSL.VERIFY_FAIL_IF_NO_PEER_CERT if client_required else 0))
        return cls(context, is_server=True, expires_at=min(_expiries(certificate, client_ca), default=None))

    @classmethod
    def client(
        cls,
        ca: File | None = None,
        certificate: File | None = None,
        key: File | None = None,
        check_hostname: bool = True,
    ) -> TlsContext:
        """Trusts `ca`, or else the system's authorities."""
        from OpenSSL import SSL

        context = _openssl_context(certificate, key, ca)
        if ca is None:
            _trust_the_system(context)
        context.set_verify(SSL.VERIFY_PEER)
        return cls(context, is_server=False, check_hostname=check_hostname)


def _openssl_context(certificate: File | None, key: File | None, ca: File | None) -> SSL.Context:
    from OpenSSL import SSL

    for file in (certificate, key, ca):
        if file is not None and (os.path.isdir(file) or not os.access(file, os.R_OK)):  # OpenSSL says "system lib".
            raise TlsError(f"cannot read {file}: check its path and permissions")
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_options(SSL.OP_NO_RENEGOTIATION | SSL.OP_NO_COMPRESSION)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)  # An idle connection would hold 34 KiB of them.
    if certificate is not None:
        with _explained(f"cannot use {certificate} as a PEM certificate", _CERTIFICATE_CURE):
            context.use_certificate_chain_file(os.fspath(certificate))
        with open(key or certificate, "rb") as pem:
            if b"ENCRYPTED" in pem.read():  # OpenSSL would wait for someone to type it.
                raise TlsError(f"the key in {pem.name} has a passphrase: remove it with `openssl pkey`")
        with _explained(f"cannot use {key or certificate} as the certificate's PEM key", _KEY_CURE):
            context.use_privatekey_file(os.fspath(key or certificate))
            context.check_privatekey()
    if ca is not None:
        with _explained(f"cannot use {ca} as a PEM authority", _CERTIFICATE_CURE):
            context.load_verify_locations(os.fspath(ca))
    return context


def _trust_the_system(context: SSL.Context) -> None:
    from OpenSSL import crypto

    context.set_default_verify_paths()
    store = context.get_cert_store()
    assert store is not None
    for authority in platforms.authorities_for_pyopenssl():
        store.add_cert(crypto.load_certificate(crypto.FILETYPE_ASN1, authority))


@contextlib.contextmanager
def _explained(what: str, cure: str = "") -> Iterator[None]:
    from OpenSSL import SSL

    try:
        yield
    except SSL.Error as error:
        stack = error.args[0] if error.args and isinstance(error.args[0], list) else []
        cause = next((reason for _, _, reason in stack if reason), None) or "the file or data is missing or damaged"
        raise TlsError(f"{what}: {cause}: {cure}" if cure else f"{what}: {cause}") from error


class TlsSession:
    """One end of a TLS connection. After each call, send the peer whatever `take_output` gives."""

    def __init__(self, context: TlsContext, server_name: str | None = None) -> None:
        from OpenSSL import SSL

        self._want_read, self._zero_return = SSL.WantReadError, SSL.ZeroReturnError
        self._ssl = SSL.Connection(context.openssl)
        self._name_to_check = server_name if context.check_hostname and not context.is_server else None
        self._opening = b""
        self._held: list[bytes] = []
        self.held_bytes = 0
        self.is_established = False
        self.peer_has_closed = False
        if context.is_server:
            self._ssl.set_accept_state()
            return
        if context.check_hostname and not server_name:
            raise ValueError("a TLS client needs the server's name, to check its certificate")
        if server_name and not _is_ip(server_name):
            self._ssl.set_tlsext_host_name(server_name.encode("idna"))
        self._ssl.set_connect_state()
        self._shake_hands()

    @property
    def peer_certificate(self) -> Certificate | None:
        return self._ssl.get_peer_certificate(as_cryptography=True)

    def decrypt(self, data: bytes) -> bytes:
        """Take bytes from the peer, and return the plain text that they complete. Raises `TlsError`."""
        self._ssl.bio_write(data)
        if not self.is_established:
            self._opening = (self._opening + data)[:_OPENING_BYTES]
            try:
                self._shake_hands()
            except TlsError as error:
                error.opening = self._opening
                raise
        plain = []
        with _explained("a TLS record was refused"), contextlib.suppress(self._want_read):
            try:
                while self.is_established:
                    plain.append(self._ssl.recv(_READ_BYTES))
            except self._zero_return:
                self.peer_has_closed = True
        return b"".join(plain)

    def encrypt(self, data: bytes) -> None:
        """Until the peer is known to be the right one, the data is held back."""
        if not self.is_established:
            self._held.append(data)
            self.held_bytes += len(data)
        elif data:
            with _explained("TLS could not send"):
                self._ssl.sendall(data)

    def shut_down(self) -> None:
        if self.is_established:
            with contextlib.suppress(TlsError), _explained("TLS could not close"):
                self._ssl.shutdown()

    def take_output(self) -> bytes:
        output: list[bytes] = []
        with contextlib.suppress(self._want_read):
            while not output or len(output[-1]) == _OUTPUT_BYTES:  # a short read has emptied the buffer
                output.append(self._ssl.bio_read(_OUTPUT_BYTES))
        return b"".join(output)

    def _shake_hands(self) -> None:
        with _explained("the TLS handshake failed"):
            try:
                self._ssl.do_handshake()
            except self._want_read:
                return
        if self._name_to_check is not None:
            self._check_name(self._name_to_check)
        self.is_established = True
        held, self._held, self.held_bytes = self._held, [], 0
        self.encrypt(b"".join(held))

    def _check_name(self, name: str) -> None:
        from service_identity import CertificateError, VerificationError
        from service_identity.cryptography import verify_certificate_hostname, verify_certificate_ip_address

        certificate = self.peer_certificate
        assert certificate is not None
        try:
            (verify_certificate_ip_address if _is_ip(name) else verify_certificate_hostname)(certificate, name)
        except (CertificateError, VerificationError) as error:
            self.take_output()  # It holds our own certificate, which is not for a stranger.
            raise TlsError(f"the server's certificate is not for {name}: connect by a name that it lists") from error


def _expiries(*files: File | None) -> Iterator[float]:
    from OpenSSL import crypto

    for file in [each for each in files if each is not None]:
        for block in _PEM_CERTIFICATE.findall(Path(file).read_bytes().removeprefix(codecs.BOM_UTF8)):
            with _explained(f"cannot read a certificate in {file}", _CERTIFICATE_CURE):
                end = crypto.load_certificate(crypto.FILETYPE_PEM, block).get_notAfter()
            assert end is not None
            yield datetime.strptime(end.decode(), "%Y%m%d%H%M%S%z").timestamp()


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def handshake_timed_out() -> TlsError:
    return TlsError(f"the TLS handshake took over {HANDSHAKE_SECONDS:g} s: does the peer speak TLS?")
