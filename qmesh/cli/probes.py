"""Checks that a server can be reached: its DNS name, its port, its certificate and its protocol.

They use plain blocking sockets, so that each can fail apart from the others.
"""

import contextlib
import enum
import socket
import ssl
import time
from collections.abc import Callable, Iterator

import attrs

from qmesh.cli.exits import Exit
from qmesh.net import Address
from qmesh.protocols.amqp.versions import HEADERS
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import Malformed
from qmesh.protocols.rocketmq.wire.frames import Command, decode_commands, encode_command

Passed = Callable[[str, str], None]
"""Hears of a step that has passed: its name, and what was found."""

_LINE_ENDS = b"\r\n\r\n"  # Without them, an HTTP server would wait for more instead of answering.
_GREETING_BYTES = 8
_TLS_ALERT = b"\x15\x03"
_HOST_NAME_MISMATCHES = {62, 64}  # OpenSSL's codes, for a name and for an IP address.


class Protocol(enum.Enum):
    """Each with the scheme that its URLs have, and the option that sets its port."""

    AMQP = "AMQP", "amqp", "--amqp, 5672 by default"
    ROCKETMQ = "RocketMQ", "rocketmq", "--nameserver, 9876 by default"
    HTTP = "HTTP", "http", "--http, 15672 by default"

    def __init__(self, title: str, scheme: str, listener: str) -> None:
        self.title, self.scheme, self.listener = title, scheme, listener


_OPENINGS = {
    Protocol.AMQP: HEADERS["0-9-1"][0] + _LINE_ENDS,
    Protocol.ROCKETMQ: encode_command(Command(Request.GET_BROKER_CLUSTER_INFO, body=_LINE_ENDS)),
    Protocol.HTTP: b"HEAD / HTTP/1.0" + _LINE_ENDS,
}


class Fault(Exception):
    def __init__(self, step: str, cause: str, cure: str | None, status: Exit = Exit.UNREACHABLE) -> None:
        super().__init__(cause)
        self.step, self.cause, self.cure, self.status = step, cause, cure, status


@attrs.frozen
class Probe:
    address: Address
    tls: ssl.SSLContext | None
    timeout: float

    def reach(self, protocol: Protocol, passed: Passed) -> None:
        """Return if the server speaks `protocol`, or else raise the `Fault` of the first step that fails."""
        passed("DNS", ", ".join(self._resolve()))
        with self._dial() as connection:
            passed("TCP", f"connected to {Address('tcp', *connection.getpeername()[:2]).authority}")
            if self.tls:
                with self._secure(connection, protocol) as secured:
                    expiry = (secured.getpeercert() or {}).get("notAfter")
                    passed("TLS", f"{secured.version()}, with a certificate that is valid until {expiry}")
        greeting = self._greeting(protocol)
        if _protocol_of(greeting) is not protocol:
            raise self._wrong_protocol(protocol, greeting)
        passed("protocol", protocol.title)

    def ask(self, step: str, request: Command) -> Command:
        """One RocketMQ request, on a connection of its own."""
        answers: list[Command] = []
        try:
            with self._connected(Protocol.ROCKETMQ) as connection:
                connection.sendall(encode_command(request))
                head = self._read(connection, _GREETING_BYTES)
                _, wanted = decode_commands(head, answers)
                decode_commands(head + self._read(connection, wanted - len(head)), answers)
        except (OSError, Malformed) as error:
            raise Fault(step, f"the request failed: {error}", "see the server's log") from None
        if not answers:
            raise Fault(step, "the server hung up without an answer", "see its log")
        return answers[0]

    def _resolve(self) -> list[str]:
        host = self.address.host
        try:
            found = socket.getaddrinfo(host, self.address.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            cure = "check its spelling, and that this machine's resolver knows it"
            raise Fault("DNS", f"{host} has no address: {error}", cure) from None
        return list(dict.fromkeys(str(place[0]) for *_, place in found))

    def _dial(self) -> socket.socket:
        place = self.address.authority
        try:
            return socket.create_connection((self.address.host, self.address.port), self.timeout)
        except ConnectionRefusedError:
            cure = "start the server, or check the port"
            if not self.address.is_loopback:
                cure += ". A listener that is given as a bare port takes only its own machine's clients"
            raise Fault("TCP", f"nothing listens on {place}", cure) from None
        except OSError as error:
            cure = "check the address, and the routes and firewalls between here and there"
            raise Fault("TCP", f"{place} can't be reached: {error.strerror or error}", cure) from None

    def _secure(self, connection: socket.socket, protocol: Protocol) -> ssl.SSLSocket:
        assert self.tls is not None
        try:
            return self.tls.wrap_socket(connection, server_hostname=self.address.host)
        except ssl.SSLCertVerificationError as error:
            cure = "name the authority that signed it with --ca FILE, or renew it if it has expired"
            if error.verify_code in _HOST_NAME_MISMATCHES:
                cure = "connect by a name that it lists, or give the server a certificate for this one"
            raise Fault("TLS", f"the certificate is refused: {error.verify_message.rstrip('.')}", cure) from None
        except OSError as error:
            if speaker := attrs.evolve(self, tls=None)._identify():
                cure = f"use {speaker.scheme}://, or the port of a tls:// listener"
                raise Fault("TLS", f"this port speaks {speaker.title} without TLS", cure) from None
            raise _broken_tls(error, protocol) from None

    @contextlib.contextmanager
    def _connected(self, protocol: Protocol) -> Iterator[socket.socket]:
        with self._dial() as plain, self._secure(plain, protocol) if self.tls else plain as connection:
            yield connection

    def _greeting(self, protocol: Protocol) -> bytes:
        """The first bytes of the answer to a client of `protocol`. None come from a server that is silent."""
        with self._connected(protocol) as connection:
            try:
                connection.sendall(_OPENINGS[protocol])
                return self._read(connection, _GREETING_BYTES)
            except ssl.SSLError as error:  # In TLS 1.3, a client is turned down after its handshake has ended.
                if "ALERT" in (error.reason or ""):
                    raise _broken_tls(error, protocol) from None
            except OSError:
                pass
        return b""

    def _read(self, connection: socket.socket, count: int) -> bytes:
        data, deadline = bytearray(), time.monotonic() + self.timeout
        while len(data) < count and (more := connection.recv(count - len(data))):
            data += more
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
        return bytes(data)

    def _identify(self) -> Protocol | None:
        """The protocol of a server that has turned RocketMQ's first request down, judged by its answer."""
        return _protocol_of(self._greeting(Protocol.ROCKETMQ))

    def _offers_tls(self) -> bool:
        try:
            with (
                self._dial() as plain,
                ssl.create_default_context().wrap_socket(plain, server_hostname=self.address.host),
            ):
                return True
        except OSError as error:
            return isinstance(error, ssl.SSLCertVerificationError)

    def _wrong_protocol(self, wanted: Protocol, greeting: bytes) -> Fault:
        right_port = f"the port for {wanted.title} ({wanted.listener})"
        if speaker := _protocol_of(greeting) or (wanted is not Protocol.ROCKETMQ and self._identify()):
            cure = f"use {right_port}, or else {speaker.scheme}{'s' if self.tls else ''}://"
            return Fault("protocol", f"this port speaks {speaker.title}, not {wanted.title}", cure)
        if not self.tls and (greeting.startswith(_TLS_ALERT) or self._offers_tls()):
            return Fault("protocol", "this port speaks TLS", f"use {wanted.scheme}s://")
        if greeting:
            return Fault("protocol", f"the server says {greeting!r}, which is not {wanted.title}", f"use {right_port}")
        cure = f"use {right_port}. If this is it, the server may be full or want a client certificate: see its log"
        return Fault("protocol", f"the server hung up, or was silent for {self.timeout:g} s", cure)


def _protocol_of(greeting: bytes) -> Protocol | None:
    if greeting.startswith((b"AMQP", b"\x01\x00\x00")):  # Another version's header, or a method on channel 0.
        return Protocol.AMQP
    if greeting.startswith(b"HTTP/"):
        return Protocol.HTTP
    with contextlib.suppress(Malformed):
        if decode_commands(greeting, [])[1] > len(greeting) == _GREETING_BYTES:
            return Protocol.ROCKETMQ
    return None


def _broken_tls(error: OSError, protocol: Protocol) -> Fault:
    cure = (
        f"check the port. If the server wants a client certificate, add ?cert=FILE&key=FILE to {protocol.scheme}s://…"
    )
    return Fault("TLS", f"the handshake failed: {getattr(error, 'reason', None) or error}", cure)
