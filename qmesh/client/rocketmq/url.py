"""Parses a RocketMQ URL: name servers, credentials and TLS.

No error quotes a value from the URL, since any part of a mistyped one may be a secret.
"""

import os
import re
from typing import Self
from urllib.parse import parse_qsl, unquote

import attrs

from qmesh.client.errors import ConfigurationError
from qmesh.client.tls import TLS_OPTIONS, Tls
from qmesh.net import Address, AddressError
from qmesh.protocols.rocketmq.wire.errors import quoted
from qmesh.protocols.rocketmq.wire.signing import AccessKey

NAME_SERVER_PORT = 9876

_SERVER = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.%\w]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
_LOOKUP = re.compile(r"(?i:https?)://[\w.:%\[\]-]+(?:[/?][!-~]*)?")
_FORMS = "use vm://NAME, rocketmq[s]://[KEY:SECRET@]HOST:PORT[,HOST:PORT] or rocketmq[s]://?lookup=HTTP_URL"


@attrs.frozen
class Cluster:
    """A parsed URL. Clients whose clusters are equal can share connections."""

    name_servers: tuple[Address, ...] = ()
    lookup_url: str | None = attrs.field(default=None, repr=False)
    vm: Address | None = None
    access_key: AccessKey | None = None
    tls: Tls | None = None

    @classmethod
    def parse(cls, url: str | None) -> Self:
        """A URL that names neither servers nor a look-up address stands for those in `NAMESRV_ADDR`."""
        scheme, separator, rest = ("rocketmq://" if url is None else url).partition("://")
        place, mark, query = rest.partition("?")
        login, at, place = place.rpartition("@")
        access_key = _parse_login(login) if at else None
        if scheme == "vm" and (vm := _parse_vm(place + mark + query)).host:
            return cls((Address("vm", vm.host, path="/nameserver"),), vm=vm, access_key=access_key)
        if scheme not in ("rocketmq", "rocketmqs") or not separator:
            raise ConfigurationError(f"the URL can't be used: {_FORMS}")
        options = dict(parse_qsl(query, keep_blank_values=True))
        lookup_url = options.pop("lookup", None)
        tls = Tls.take(options) if scheme == "rocketmqs" else None
        if options:
            raise _unknown_option(scheme, min(options), query)
        if lookup_url is not None and not _LOOKUP.fullmatch(lookup_url):
            raise ConfigurationError("the look-up address must be http[s]://HOST/PATH, with no login and no spaces")
        cluster = cls((), lookup_url, None, access_key, tls)
        listed = place.rstrip("/") or ("" if lookup_url else os.environ.get("NAMESRV_ADDR", ""))
        if not (name_servers := cluster.parse_servers(listed)) and not lookup_url:
            raise ConfigurationError(f"no name server is given: set NAMESRV_ADDR, or {_FORMS}")
        return attrs.evolve(cluster, name_servers=name_servers)

    def parse_servers(self, text: str) -> tuple[Address, ...]:
        """Read `HOST[:PORT]` items, separated by commas or semicolons."""
        return tuple(dict.fromkeys(self._parse_server(item.strip()) for item in re.split("[,;]", text) if item.strip()))

    def broker_address(self, advertised: str) -> Address:
        """Where to dial a broker that a route names. A route can't make the client use another transport."""
        if self.vm is not None:
            return Address("vm", self.vm.host, path="/rocketmq")
        host, _, port = advertised.rpartition(":")
        try:
            return self._parse_server(f"[{host}]:{port}" if ":" in host and "[" not in host else advertised)
        except ConfigurationError as error:
            raise ConfigurationError(f"a route names the broker {quoted(advertised)}, but {error}") from None

    def _parse_server(self, text: str) -> Address:
        match = _SERVER.fullmatch(text)
        if match is None or not 0 < (port := int(match["port"] or NAME_SERVER_PORT)) < 65536:
            raise ConfigurationError("a server's address must be HOST, HOST:PORT or [IPV6]:PORT")
        return Address("tls" if self.tls else "tcp", match["ipv6"] or match["host"], port)


def _parse_vm(rest: str) -> Address:
    try:
        return Address.parse(f"vm://{rest}")
    except AddressError:
        raise ConfigurationError("vm:// takes one name, with no port. In a secret key, write ? as %3F") from None


def _parse_login(login: str) -> AccessKey:
    name, _, secret = login.partition(":")
    if not (name and secret):
        raise ConfigurationError("a URL gives an access key and its secret key, as in rocketmq://KEY:SECRET@HOST")
    return AccessKey(unquote(name), unquote(secret))


def _unknown_option(scheme: str, name: str, query: str) -> ConfigurationError:
    if "@" in query:  # What looks like an option may be the end of a secret.
        return ConfigurationError("the URL has an option that can't be used. In a secret key, write ? as %3F")
    cure = "for TLS use rocketmqs://" if name in TLS_OPTIONS else _FORMS
    return ConfigurationError(f"a {scheme}:// URL has no option {quoted(name)}: {cure}")
