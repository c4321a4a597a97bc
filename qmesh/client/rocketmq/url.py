"""Where a client finds its name servers."""

import os
import re
from typing import Self
from urllib.parse import parse_qsl, urlsplit

import attrs

from qmesh.client.errors import ConfigurationError
from qmesh.net import Address
from qmesh.protocols.rocketmq.wire.errors import quoted

NAME_SERVER_PORT = 9876

_SERVER = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.%\w]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
_FORMS = "use vm://NAME, rocketmq://HOST:PORT[,HOST:PORT] or rocketmq://?lookup=HTTP_URL"


@attrs.frozen
class Cluster:
    """A parsed URL. Clients whose clusters are equal can share connections."""

    name_servers: tuple[Address, ...] = ()
    lookup_url: str | None = None
    vm: Address | None = None

    @classmethod
    def parse(cls, url: str | None) -> Self:
        """A URL that names neither servers nor a look-up address stands for those in `NAMESRV_ADDR`."""
        scheme, separator, rest = ("rocketmq://" if url is None else url).partition("://")
        if scheme == "vm" and (vm := Address.parse(f"vm://{rest}")).host:
            return cls((Address("vm", vm.host, path="/nameserver"),), vm=vm)
        if scheme != "rocketmq" or not separator or "@" in rest.partition("?")[0]:
            shown = re.sub(r"[^/]*@|\?.*", "", str(url))
            raise ConfigurationError(f"the URL for {quoted(shown)} can't be used: {_FORMS}")
        servers, _, query = rest.partition("?")
        options = dict(parse_qsl(query, keep_blank_values=True))
        lookup_url = options.pop("lookup", None)
        if options:
            raise ConfigurationError(f"a rocketmq:// URL has no option {quoted(min(options))}: {_FORMS}")
        if lookup_url is not None and urlsplit(lookup_url).scheme not in ("http", "https"):
            raise ConfigurationError(f"the look-up address {quoted(lookup_url)} must begin with http:// or https://")
        name_servers = parse_servers(servers.rstrip("/") or ("" if lookup_url else os.environ.get("NAMESRV_ADDR", "")))
        if not name_servers and not lookup_url:
            raise ConfigurationError(f"no name server is given: set NAMESRV_ADDR, or {_FORMS}")
        return cls(name_servers, lookup_url)

    def broker_address(self, advertised: str) -> Address:
        """Where to dial a broker that a route names. A route can't make the client use another transport."""
        if self.vm is not None:
            return Address("vm", self.vm.host, path="/rocketmq")
        host, _, port = advertised.rpartition(":")
        return _parse_server(f"[{host}]:{port}" if ":" in host and "[" not in host else advertised)


def parse_servers(text: str) -> tuple[Address, ...]:
    """Read `HOST[:PORT]` items, separated by commas or semicolons."""
    return tuple(dict.fromkeys(_parse_server(item.strip()) for item in re.split("[,;]", text) if item.strip()))


def _parse_server(text: str) -> Address:
    match = _SERVER.fullmatch(text)
    if match is None or not 0 < (port := int(match["port"] or NAME_SERVER_PORT)) < 65536:
        raise ConfigurationError(f"{quoted(text)} is not a server's address: use HOST:PORT or [IPV6]:PORT")
    return Address("tcp", match["ipv6"] or match["host"], port)
