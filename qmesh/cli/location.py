"""The one way to name a broker and log in to it.

No error quotes a URL, since any part of a mistyped one may be a password.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlencode

import click
from click.core import ParameterSource

from qmesh.cli.exits import Exit, Failure
from qmesh.cli.prompts import known_secret

URL_VARIABLE = "QMESH_URL"
CA_VARIABLE = "QMESH_CA"
PASSWORD_VARIABLE = "QMESH_PASSWORD"
SOURCE_PASSWORD_VARIABLE = "QMESH_SOURCE_PASSWORD"
KEY_VARIABLE = "QMESH_SIGNING_KEY"

DEFAULT_URL = "http://localhost:15672"
GUEST = "guest"
HTTP, AMQP, ROCKETMQ = ("http", "https"), ("amqp", "amqps"), ("rocketmq", "rocketmqs")

Command = Callable[..., Any]

ca_option = click.option(
    "--ca",
    metavar="FILE",
    envvar=CA_VARIABLE,
    show_envvar=True,
    type=click.Path(exists=True, dir_okay=False),
    help="Trust this PEM authority for TLS, instead of the system's.",
)


@dataclass(frozen=True)
class Location:
    """`scheme://user:secret@hosts/path?options`. The secret is a password, or RocketMQ's secret key."""

    scheme: str
    hosts: str
    path: str
    options: dict[str, str]
    user: str
    secret: str = field(repr=False)

    @classmethod
    def given(
        cls,
        url: str,
        ca: str | None,
        schemes: Collection[str],
        parameter: str = "url",
        password_variable: str = PASSWORD_VARIABLE,
    ) -> Self:
        """Read a parameter of the current command, and get the secret of the user that it names."""
        location = cls._parse(url, schemes)
        if ca and location.uses_tls:
            location.options.setdefault("ca", ca)
        is_signed = location.scheme in ROCKETMQ
        what, variable = ("secret key", KEY_VARIABLE) if is_signed else ("password", password_variable)
        is_argument = click.get_current_context().get_parameter_source(parameter) is ParameterSource.COMMANDLINE
        if is_argument and location.secret and (location.user, location.secret) != (GUEST, GUEST):
            raise Failure(
                f"other users of this machine can see arguments: leave the {what} out of the URL, "
                f"and type it when asked or set {variable}",
                Exit.MISUSED,
            )
        if location.secret or (is_signed and not location.user):
            return location
        if location.is_guest:
            return replace(location, user=GUEST, secret=GUEST)
        return replace(location, secret=known_secret(f"{what} of {location.user}", variable))

    @classmethod
    def _parse(cls, url: str, schemes: Collection[str]) -> Self:
        scheme, _, rest = url.strip().partition("://")
        if scheme.lower() not in schemes:
            raise unusable(f"it must begin with {' or '.join(f'{each}://' for each in schemes)}")
        rest, _, query = rest.partition("?")
        authority, _, path = rest.partition("/")
        if "@" in path + query:
            raise unusable("write / as %2F and ? as %3F before the host, and @ as %40 after it")
        if not url.strip().isprintable():
            raise unusable("it holds a character that isn't printable")
        login, _, hosts = authority.rpartition("@")
        user, _, secret = map(unquote, login.partition(":"))
        path = path.partition("#")[0]  # As copied from a page of the console.
        return cls(scheme.lower(), hosts, path, dict(parse_qsl(query, keep_blank_values=True)), user, secret)

    @property
    def uses_tls(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def is_guest(self) -> bool:
        return self.user in ("", GUEST)

    @property
    def client_url(self) -> str:
        """For qmesh's own clients, with the secret in it."""
        login = f"{_escaped(self.user)}:{_escaped(self.secret)}@" if self.user else ""
        return f"{self.scheme}://{login}{self.hosts}/{self.path}?{urlencode(self.options)}".removesuffix("?")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.hosts}/{self.path}".removesuffix("/")


def with_api(command: Command) -> Command:
    """Give a command `--url` and `--ca`, and the broker's HTTP API as its first argument."""

    @functools.wraps(command)
    def run(url: str, ca: str | None, **arguments: Any) -> Any:
        from qmesh.cli.api import Api

        return command(Api(Location.given(url, ca, HTTP)), **arguments)

    return url_option(ca_option(run))


url_option = click.option(
    "--url",
    metavar="URL",
    envvar=URL_VARIABLE,
    default=DEFAULT_URL,
    help=f"The broker, as http[s]://[USER@]HOST:PORT. The password is asked for, or read from {PASSWORD_VARIABLE}.  "
    f"[env var: {URL_VARIABLE}; default: {DEFAULT_URL}, as {GUEST}]",
)


def unusable(reason: str) -> Failure:
    return Failure(f"the URL can't be used: {reason}", Exit.MISUSED)


def _escaped(text: str) -> str:
    return quote(text, safe="", errors="surrogateescape")
