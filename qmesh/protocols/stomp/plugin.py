"""Declares the STOMP listener, whose server is imported only when it is on."""

import re
from collections.abc import Iterable

from qmesh.plugin import Listener, Setting, values

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def _parse_origins(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Origins as browsers spell them: in lower case, with no default port and no path."""
    origins = [item.lower().removesuffix("/") for item in values.items(value)]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise ValueError(f"{origin!r} is not an origin: write it like http://localhost:3000")
    return tuple(_DEFAULT_PORT.sub(r"\1\2", origin) for origin in origins)


STOMP = Listener(
    "stomp",
    "qmesh.protocols.stomp.server.listener:make_service",
    "Where STOMP clients connect, with or without WebSocket.",
    [
        Setting(
            "stomp_origins",
            (),
            _parse_origins,
            "Web pages whose STOMP clients may log in as guest or with the browser's certificate.",
            kind="ORIGIN",
            is_reloadable=True,
        )
    ],
)
