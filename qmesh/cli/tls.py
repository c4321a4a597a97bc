"""TLS for the command's own blocking sockets."""

import ssl
from collections.abc import Mapping

from qmesh import platforms
from qmesh.cli.exits import Exit, Failure


def tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    """A TLS context from a URL's options. The server's certificate is always checked."""
    files = {name: options[name] for name in ("ca", "cert", "key") if name in options}
    try:
        context = platforms.client_ssl_context(files.get("ca"))
        if "cert" in files:
            context.load_cert_chain(files["cert"], files.get("key"))
    except OSError as error:
        names = " or ".join(files.values())
        raise Failure(f"cannot use {names} for TLS: {error.strerror}: give readable PEM files", Exit.MISUSED) from None
    context.check_hostname = options.get("check_hostname") != "false"
    return context
