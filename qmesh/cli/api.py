"""A client for the broker's HTTP API. It uses no proxy, and follows only a replica's redirect to its leader, so only
the broker sees a password.

RabbitMQ has the same default port, the same default login and the same routes, and would do as it is told. So a server
must show that it is qmesh before it gets a password, and again on each connection that carries a change.
"""

import base64
import contextlib
import http.client
import itertools
import json
import ssl
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from qmesh.admin.replication import LEADER_HEADER
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.location import Location, unusable
from qmesh.cli.output import Item
from qmesh.cli.tls import tls_context

PAGE_SIZE = 500
ANSWER_BYTES_MAX = 2**29
SILENCE_SECONDS_MAX = 120.0
FAILOVER_SECONDS_MAX = 6.0

_REFUSAL_BYTES_MAX = 2**20
_RETRY_SECONDS = 0.1
_MEMBER_CONNECT_SECONDS = 2.0


def path(*names: object) -> str:
    """The path under /api, for names that may hold any character."""
    if "" in names:
        raise Failure("a name can't be empty", Exit.MISUSED)
    return "/api/" + "/".join(quote(str(name), safe="", errors="surrogateescape") for name in names)


class Unauthorized(Failure):
    """A wrong login, or a missing permission."""

    def __init__(self, reason: str, location: Location) -> None:
        hint = f", as in --url {location.scheme}://USER@{location.hosts}" if location.is_guest else ""
        super().__init__(reason + hint, Exit.DENIED)
        self.reason = reason


class _NotLeader(Failure):
    """A member of a replica set has named its leader, or said that there is none."""

    def __init__(self, reason: str, leader_url: str) -> None:
        super().__init__(reason)
        self.leader_url = leader_url


class _Answer(dict[str, Any]):
    """An object from a server that may be RabbitMQ, another version of qmesh, or no broker at all."""

    def __missing__(self, key: str) -> Any:
        raise _foreign(f"without {key!r}")


class Api:
    """Makes a connection for each request, so that none goes stale while a person thinks. Raises `Failure`.

    The URL may name several members of a replica set, with commas between them. `location` becomes the leader's.
    """

    def __init__(self, location: Location, timeout: float = SILENCE_SECONDS_MAX) -> None:
        self._members = [replace(location, hosts=each) for each in location.hosts.split(",")]
        self._timeout = timeout
        self._is_recognised = False
        for member in reversed(self._members):
            self._aim_at(member)
        if location.options.keys() - ({"ca", "cert", "key"} if location.uses_tls else set()):
            raise unusable("its only options are ca, cert and key, for https://")
        self._tls = tls_context(location.options) if location.uses_tls else None
        self._prefix = quote(f"/{location.path}".rstrip("/").removesuffix("/api"), safe="/%")
        login = f"{location.user}:{location.secret}".encode(errors="surrogateescape")
        self._headers = {
            "Authorization": f"Basic {base64.b64encode(login).decode()}",
            "Content-Type": "application/json",
        }

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", path, **query)

    def call(self, method: str, path: str, body: object = None, /, **query: object) -> Any:
        """The answer's JSON, which is an empty object if it has no body."""
        with self.open(method, path, body, **query) as response:
            content = self.read(response, ANSWER_BYTES_MAX)
        if response.length:
            raise self._lost("the answer was cut off")
        try:
            return json.loads(content or "{}", object_hook=_Answer)
        except ValueError:
            raise Failure(f"{self.location} did not answer with JSON: name a broker's --http port") from None

    def numbered_pages(self, path: str, **query: object) -> Iterator[Item]:
        """The items of a list that is paged as RabbitMQ's are."""
        for number in itertools.count(1):
            page = self.get(path, page=number, page_size=PAGE_SIZE, **query)
            if not isinstance(page, dict):
                raise _foreign("with a list that has no pages")
            yield from page["items"]
            if number >= page["page_count"]:
                return

    def pages(self, path: str, **query: object) -> Iterator[Item]:
        """The pages of a list that has a cursor."""
        cursor = None
        while True:
            yield (page := self.get(path, cursor=cursor, **query))
            if (cursor := page["cursor"]) is None:
                return

    def items(self, path: str, **query: object) -> Iterator[Item]:
        return (item for page in self.pages(path, limit=PAGE_SIZE, **query) for item in page["items"])

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, body: object = None, /, **query: object
    ) -> Iterator[http.client.HTTPResponse]:
        """A successful response, for `read`."""
        given = urlencode({name: value for name, value in query.items() if value is not None}, errors="surrogateescape")
        content = None if body is None else json.dumps(body).encode()
        is_known = method == "GET" and self._is_recognised
        with contextlib.closing(self._connect() if is_known else self._find_leader()) as connection:
            connection.timeout = self._timeout  # until now it was short, to pass over a member that is paused
            if connection.sock is not None:
                connection.sock.settimeout(self._timeout)
            try:
                # A broker that refuses a long body hangs up on it, and its reason can still be read.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, f"{self._prefix}{path}?{given}".rstrip("?"), content, self._headers)
                response = connection.getresponse()
            except (OSError, http.client.HTTPException) as error:
                raise self._lost(error) from None
            with response:
                if response.status >= 300:
                    raise self._refusal(response)
                yield response

    def read(self, response: http.client.HTTPResponse, count: int) -> bytes:
        try:
            return response.read(count)
        except (OSError, http.client.HTTPException) as error:
            raise self._lost(error) from None

    def _aim_at(self, location: Location) -> None:
        self.location = location
        self.host, self.port = _host_and_port(location)

    def _find_leader(self) -> http.client.HTTPConnection:
        """A connection to a broker that serves. If a member says that another should, wait out a failover."""
        deadline, is_replica_set = time.monotonic() + FAILOVER_SECONDS_MAX, False
        while True:
            failures: list[Failure] = []
            candidates = [self.location, *(each for each in self._members if each != self.location)]
            for location in candidates:
                self._aim_at(location)
                try:
                    with contextlib.ExitStack() as on_failure:
                        connection = on_failure.enter_context(contextlib.closing(self._connect()))
                        self._recognise(connection)
                        on_failure.pop_all()
                    return connection
                except _NotLeader as refusal:
                    is_replica_set = True
                    failures.append(refusal)
                    scheme, _, hosts = refusal.leader_url.partition("://")
                    if scheme == location.scheme and (leader := replace(location, hosts=hosts)) not in candidates:
                        candidates.append(leader)
                except Failure as failure:
                    failures.append(failure)
            self._aim_at(candidates[0])
            if not is_replica_set or time.monotonic() > deadline:
                raise next((each for each in failures if isinstance(each, _NotLeader)), failures[0])
            time.sleep(_RETRY_SECONDS)

    def _connect(self) -> http.client.HTTPConnection:
        has_others = self._members != [self.location]
        timeout = min(self._timeout, _MEMBER_CONNECT_SECONDS) if has_others else self._timeout
        if self._tls is None:
            connection = http.client.HTTPConnection(self.host, self.port, timeout)
        else:
            connection = http.client.HTTPSConnection(self.host, self.port, timeout=timeout, context=self._tls)
        try:
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            connection.close()
            raise Failure(
                f"the certificate of {self.location} is refused: {error.verify_message.rstrip('.')}: "
                "name the authority that signed it with --ca FILE, and use a host name that it lists",
                Exit.UNREACHABLE,
            ) from None
        except (OSError, UnicodeError) as error:
            connection.close()
            raise Failure(
                f"cannot reach {self.location}: {getattr(error, 'strerror', None) or error}: start the broker, or name "
                "another with --url. `qmesh doctor` checks each step of the way",
                Exit.UNREACHABLE,
            ) from None
        return connection

    def _recognise(self, connection: http.client.HTTPConnection) -> None:
        """Tell what kind of server this is, by the realm in its answer to an anonymous client."""
        try:
            connection.request("GET", self._prefix + path("whoami"))
            response = connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            raise Failure(
                f"no whole answer came from {self.location} ({str(error)[:100]}): name a broker's --http port, "
                "with https:// if that has TLS. `qmesh doctor` checks each step of the way",
                Exit.UNREACHABLE,
            ) from None
        with response:
            challenge = response.getheader("WWW-Authenticate", "")
            if response.status >= 300 and response.status != 401:
                raise self._refusal(response)
            if response.status != 401 or 'realm="qmesh"' not in challenge:
                what = "RabbitMQ, not qmesh" if "RabbitMQ" in challenge else "not a qmesh broker"
                raise Failure(
                    f"the server at {self.location} is {what}, so it was left alone: "
                    "name qmesh's --http port with --url",
                    Exit.UNREACHABLE,
                )
            self.read(response, _REFUSAL_BYTES_MAX)
        self._is_recognised = True

    def _lost(self, cause: object) -> Failure:
        return Failure(
            f"no whole answer came from {self.location} ({str(cause)[:100]}), so a change may or may not have been "
            "made. `qmesh doctor` checks each step of the way",
            Exit.UNREACHABLE,
        )

    def _refusal(self, response: http.client.HTTPResponse) -> Failure:
        leader_url = response.getheader(LEADER_HEADER)
        if response.status < 400 and leader_url is None:
            elsewhere = response.getheader("Location", "elsewhere")
            return Failure(f"{self.location} redirects to {elsewhere}, where no password was sent: use that as --url")
        try:
            reason = str(json.loads(self.read(response, _REFUSAL_BYTES_MAX))["reason"])
        except (ValueError, LookupError, TypeError):
            reason = f"{self.location} answered {response.status} {response.reason}: is that a broker's --http port?"
        if leader_url is not None:
            return _NotLeader(reason, leader_url)
        if response.status == 401:
            return Unauthorized(reason, self.location)
        return Failure(reason, Exit.DENIED if response.status == 403 else Exit.FAILED)


def _foreign(how: str) -> Failure:
    return Failure(f"the server answered {how}, so not as a qmesh broker of this version: check --url")


def _host_and_port(location: Location) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{location.hosts}")
        if parts.hostname and parts.port != 0 and not set(location.hosts) & set(" ,#"):
            return parts.hostname, parts.port or (443 if location.uses_tls else 80)
    raise unusable("name a HOST, HOST:PORT or [IPV6]:PORT")
