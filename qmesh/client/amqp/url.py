"""Where the brokers are, and who logs in. No error quotes the URL: any part of a mistyped one may be a password."""

import contextlib
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from qmesh.client.amqp.definitions import check_names
from qmesh.client.errors import ConfigurationError
from qmesh.client.tls import Tls
from qmesh.net import Address

_TRANSPORTS = {"amqp": ("tcp", 5672), "amqps": ("tls", 5671)}


@attrs.frozen
class Target:
    addresses: tuple[Address, ...]
    virtual_host: str
    user: str
    password: str = attrs.field(repr=False)
    vm: Address | None = None
    """The broker to start, with its settings."""
    tls: Tls | None = None
    is_external: bool = False
    """Whether the client's certificate says who it is, since the URL names one and no user."""

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme, _, rest = url.partition("://")
        if scheme != "vm" and scheme not in _TRANSPORTS:
            raise _unusable("it must begin with amqp://, amqps:// or vm://")
        rest, _, query = rest.partition("?")
        authority, _, path = rest.partition("/")
        if "@" in path + query:
            raise _unusable("write / as %2F and ? as %3F in a password, and @ as %40 after the hosts")
        login, _, hosts = authority.rpartition("@")
        user, _, password = map(unquote, (login or "guest:guest").partition(":"))
        options = dict(parse_qsl(query, keep_blank_values=True))
        if scheme == "vm":
            if not hosts or ":" in hosts or "," in hosts:
                raise _unusable("vm:// takes one name, with no port")
            listener = Address("vm", hosts, path="/amqp")
            virtual_host = _virtual_host("" if path == "amqp" else path)  # A broker gives its listener as its URL.
            return cls((listener,), virtual_host, user, password, Address("vm", hosts, options=options))
        tls = Tls.take(options) if scheme == "amqps" else None
        if options:
            raise _unusable("its only options are ca, cert, key and check_hostname, for amqps://")
        addresses = tuple(dict.fromkeys(_address(scheme, host.strip()) for host in hosts.split(",")))
        is_external = tls is not None and tls.certificate is not None and not login
        return cls(addresses, _virtual_host(path), user, password, tls=tls, is_external=is_external)

    @property
    def plain_response(self) -> bytes:
        """For SASL PLAIN."""
        return f"\0{self.user}\0{self.password}".encode()


def _address(scheme: str, host: str) -> Address:
    transport, default_port = _TRANSPORTS[scheme]
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{host}")
        if parts.hostname and parts.port != 0 and "#" not in host:
            return Address(transport, parts.hostname, parts.port or default_port)
    raise _unusable("each host must be HOST, HOST:PORT or [IPV6]:PORT")


def _virtual_host(path: str) -> str:
    check_names(virtual_host=(name := unquote(path) or "/"))
    return name


def _unusable(reason: str) -> ConfigurationError:
    return ConfigurationError(f"the URL can't be used: {reason}. The form is amqp://USER:PASSWORD@HOST,HOST2/VHOST")
