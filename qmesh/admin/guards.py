"""Checks on a request's headers: its Host against DNS rebinding, its Origin against CSRF, and its login."""

import base64
import re
from collections.abc import Callable, Iterable

from twisted.web.http_headers import Headers

from qmesh.admin.errors import HttpError
from qmesh.broker import UsernamePassword
from qmesh.net import Address, client_address

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]{1,5})?")


def header(headers: Headers, name: str) -> str | None:
    values = headers.getRawHeaders(name.encode())
    return None if values is None else b", ".join(values).decode("latin-1")


def client_of(headers: Headers, version: bytes, peer: Address) -> Address:
    """Who sent a request. One that a proxy has forwarded never counts as loopback."""
    return client_address(peer, ((name, b", ".join(values)) for name, values in headers.getAllRawHeaders()), version)


def host_name(authority: str) -> str:
    """`HOST[:PORT]` without its port or brackets, in lower case. Empty if it is malformed."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match["v6"] or match["name"]).removesuffix(".") if match else ""


def check_host(headers: Headers, reached: Address, hosts: Callable[[], Iterable[str]]) -> None:
    """Guard against DNS rebinding: refuse a Host that isn't ours. A request without one is not a browser's."""
    if (authority := header(headers, "Host")) is None:
        return
    name = host_name(authority)
    is_own = name == reached.host.removeprefix("::ffff:") or Address("tcp", name).is_loopback
    if not (name and (is_own or any(name == (host_name(each) or each.lower()) for each in hosts()))):
        raise HttpError(403, f"this broker doesn't answer to {authority[:100]!r}: add that name to http_hosts")


def check_origin(headers: Headers) -> None:
    """Guard against CSRF: refuse a request that another site caused, since a browser adds its login to those too."""
    origin, host = header(headers, "Origin"), header(headers, "Host") or ""
    is_foreign = origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}")
    if is_foreign or header(headers, "Sec-Fetch-Site") in ("cross-site", "same-site"):
        raise HttpError(
            403, "another site caused this request: use the broker's own address, and have a proxy pass Host unchanged"
        )


def credentials_in(headers: Headers) -> UsernamePassword | None:
    if (authorization := header(headers, "Authorization")) is None:
        return None
    scheme, _, token = authorization.partition(" ")
    try:
        name, colon, password = base64.b64decode(token.strip(), validate=True).partition(b":")
        if scheme.lower() == "basic" and colon:
            return UsernamePassword(name, password)
    except ValueError:
        pass
    raise login_refusal(headers, "the Authorization header can't be read: use HTTP Basic, in UTF-8")


def login_refusal(headers: Headers, reason: str) -> HttpError:
    """A script that sends `X-Requested-With` asks for the password itself, and wants no dialog from the browser."""
    challenge = {"WWW-Authenticate": 'Basic realm="qmesh", charset="UTF-8"'}
    return HttpError(401, reason, headers={} if headers.hasHeader(b"X-Requested-With") else challenge)
