"""A client of etcd's JSON gateway, for the few calls that replication makes. They are alike from etcd 3.4 to 3.6.

Keys and values are in base64, 64-bit numbers are text, and whatever is zero or false is left out of an answer.
"""

import http.client
import json
import ssl
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import attrs
from twisted.internet.defer import Deferred
from zope.interface import implementer

from qmesh.broker.deferreds import result_of
from qmesh.broker.store.workers import Executor, Workers
from qmesh.replication.interfaces import CoordinatorError, ICoordinator, KeyValue

T = TypeVar("T")
TIMEOUT_SECONDS = 1.0
"""For one endpoint, so that a dead one leaves time to renew the lease through the next."""
_PORT = 2379
_LEASE_NOT_FOUND = "requested lease not found"
_NEEDS_LOGIN = (
    "invalid auth token",
    "user name is empty",
    "revision of auth store is old",
    "revision in header is old",
)
_CURES = {
    "user name is empty": "set etcd_user and etcd_password",
    "authentication failed": "check etcd_user and etcd_password",
    "authentication is not enabled": "leave out etcd_user and etcd_password",
    "permission denied": "grant that user's role read and write on {prefix}",
    "database space exceeded": "compact and defragment etcd, and disarm its alarm",
}


@attrs.frozen(kw_only=True)
class EtcdSettings:
    urls: Sequence[str]
    prefix: str
    tls: ssl.SSLContext | None = None
    """For `https` URLs. Without one, the system's authorities are trusted."""
    user: str | None = None
    password: str | None = attrs.field(default=None, repr=False)


class _RefusedError(CoordinatorError):
    """etcd has answered with an error that its other members would give too."""


@implementer(ICoordinator)
class EtcdCoordinator:
    """Makes its requests on `thread`, one at a time, and answers on the core's loop."""

    def __init__(self, settings: EtcdSettings, workers: Workers, thread: Executor) -> None:
        self._client = EtcdClient(settings)
        self._workers = workers
        self._thread = thread

    def range(self) -> Deferred[dict[str, KeyValue]]:
        return self._run(self._client.range)

    def transact(self, expected: Mapping[str, int], changes: Mapping[str, KeyValue | None]) -> Deferred[bool]:
        return self._run(lambda: self._client.transact(expected, changes))

    def grant(self, ttl_seconds: int) -> Deferred[int]:
        return self._run(lambda: self._client.grant(ttl_seconds))

    def renew(self, lease: int) -> Deferred[bool]:
        return self._run(lambda: self._client.renew(lease))

    def revoke(self, lease: int) -> Deferred[None]:
        return self._run(lambda: self._client.revoke(lease))

    def close(self) -> None:
        self._thread.execute(self._client.disconnect)

    def _run(self, job: Callable[[], T]) -> Deferred[T]:
        return result_of(self._workers.run, self._thread, job)


class EtcdClient:
    """The calls of `ICoordinator`, blocking, to whichever endpoint answers. It stays with one until that fails."""

    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings
        self._urls = deque(settings.urls)
        self._connection: http.client.HTTPConnection | None = None
        self._token: str | None = None

    def range(self) -> dict[str, KeyValue]:
        prefix = self._settings.prefix.encode()
        request = {"key": _encode(prefix), "range_end": _encode(prefix[:-1] + bytes([prefix[-1] + 1]))}
        return {
            b64decode(each["key"]).removeprefix(prefix).decode(errors="replace"): KeyValue(
                b64decode(each.get("value", "")), int(each["mod_revision"]), int(each.get("lease", 0))
            )
            for each in self._call("kv/range", request).get("kvs", ())
        }

    def transact(self, expected: Mapping[str, int], changes: Mapping[str, KeyValue | None]) -> bool:
        compare = [
            {"key": self._key(key), "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}
            for key, revision in expected.items()
        ]
        success = [
            {"request_delete_range": {"key": self._key(key)}}
            if new is None
            else {"request_put": {"key": self._key(key), "value": _encode(new.value), "lease": str(new.lease)}}
            for key, new in changes.items()
        ]
        return bool(self._call("kv/txn", {"compare": compare, "success": success}).get("succeeded"))

    def grant(self, ttl_seconds: int) -> int:
        return int(self._call("lease/grant", {"TTL": str(ttl_seconds)})["ID"])

    def renew(self, lease: int) -> bool:
        return int(self._call("lease/keepalive", {"ID": str(lease)}).get("result", {}).get("TTL", 0)) > 0

    def revoke(self, lease: int) -> None:
        self._call("lease/revoke", {"ID": str(lease)})

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _key(self, key: str) -> str:
        return _encode((self._settings.prefix + key).encode())

    def _call(self, method: str, request: Mapping[str, Any]) -> dict[str, Any]:
        """The answer, which is empty if the request names a lease that has expired."""
        causes = {}
        for _ in range(len(self._urls) + (self._connection is not None)):  # a kept connection may just have gone stale
            try:
                return self._call_logged_in(method, request)
            except (OSError, http.client.HTTPException, ValueError) as error:
                causes[self._urls[0]] = _cause(error)
                self.disconnect()
                self._urls.rotate(-1)
        tried = "; ".join(f"{url}: {cause}" for url, cause in sorted(causes.items()))
        raise CoordinatorError(f"etcd can't be reached ({tried}): start it, or check --etcd and its TLS settings")

    def _call_logged_in(self, method: str, request: Mapping[str, Any]) -> dict[str, Any]:
        user, password = self._settings.user, self._settings.password
        try:
            return self._post(method, request)
        except _RefusedError as error:
            if user is None or not any(words in str(error) for words in _NEEDS_LOGIN):
                raise
        self._token = None
        self._token = self._post("auth/authenticate", {"name": user, "password": password})["token"]
        return self._post(method, request)

    def _post(self, method: str, request: Mapping[str, Any]) -> dict[str, Any]:
        connection = self._connection = self._connection or self._connect()
        # A member that is cut off from the others then says so at once, instead of waiting for them.
        headers = {"Grpc-Metadata-hasleader": "true"} | ({"Authorization": self._token} if self._token else {})
        connection.request("POST", f"/v3/{method}", json.dumps(request).encode(), headers)
        response = connection.getresponse()
        body = response.read()
        if not body.startswith(b"{"):
            raise ValueError(f"it answered {response.status} {body[:200].decode(errors='replace').strip()!r}")
        answer: dict[str, Any] = json.loads(body)
        in_stream = answer["error"] if isinstance(answer.get("error"), dict) else None
        if response.status == 200 and in_stream is None:
            return answer
        message = str((in_stream or answer).get("message")).removeprefix("etcdserver: ")
        if _LEASE_NOT_FOUND in message:
            return {}
        cure = next((cure for words, cure in _CURES.items() if words in message), None)
        if cure is None and not any(words in message for words in _NEEDS_LOGIN):
            raise ValueError(message)  # such as "no leader", which may hold for this member alone
        cure = (cure or "check etcd_user and etcd_password").format(prefix=self._settings.prefix)
        raise _RefusedError(f"etcd refuses this node ({message}): {cure}")

    def _connect(self) -> http.client.HTTPConnection:
        url = urlsplit(self._urls[0])
        host, port = url.hostname or "", url.port or _PORT
        if url.scheme == "https":
            return http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=self._settings.tls)
        return http.client.HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted, {error.verify_message}"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _encode(data: bytes) -> str:
    return b64encode(data).decode()
