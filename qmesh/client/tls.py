"""What a client's URL says about TLS."""

from typing import Self

import attrs

from qmesh.client.errors import ConfigurationError
from qmesh.net import NetError, TlsContext

TLS_OPTIONS = ("ca", "cert", "key", "check_hostname")


@attrs.frozen
class Tls:
    ca: str | None
    certificate: str | None
    key: str | None
    check_hostname: bool

    @classmethod
    def take(cls, options: dict[str, str]) -> Self:
        """Read the TLS options of a URL's query, and remove them from `options`."""
        ca, certificate, key, check_hostname = (options.pop(name, None) for name in TLS_OPTIONS)
        if check_hostname not in (None, "true", "false"):
            raise ConfigurationError("check_hostname is true or false")
        if key is not None and certificate is None:
            raise ConfigurationError("the URL names a client's key but no certificate: add cert=FILE")
        return cls(ca, certificate, key, check_hostname != "false")

    def load(self) -> TlsContext:
        try:
            return TlsContext.client(self.ca, self.certificate, self.key, self.check_hostname)
        except NetError as error:
            raise ConfigurationError(str(error)) from error
