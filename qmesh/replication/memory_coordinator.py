"""A coordinator in memory, for replica sets whose members share a process. It passes the same tests as etcd."""

import itertools
import threading
from collections.abc import Callable, Mapping

from twisted.internet.defer import Deferred, succeed
from zope.interface import implementer

from qmesh.replication.interfaces import ICoordinator, KeyValue


@implementer(ICoordinator)
class MemoryCoordinator:
    """Any thread may call it, and each Deferred has fired already. `clock` gives monotonic seconds."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.keys: dict[str, KeyValue] = {}
        self.leases: dict[int, tuple[float, int]] = {}
        """When each expires, and its time to live."""
        self._now = clock
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def range(self) -> Deferred[dict[str, KeyValue]]:
        with self._lock:
            self._expire()
            return succeed(dict(self.keys))

    def transact(self, expected: Mapping[str, int], changes: Mapping[str, KeyValue | None]) -> Deferred[bool]:
        with self._lock:
            self._expire()
            found = {key: self.keys[key].revision if key in self.keys else 0 for key in expected}
            if found != expected or any(new and new.lease and new.lease not in self.leases for new in changes.values()):
                return succeed(False)
            revision = next(self._numbers)
            for key, new in changes.items():
                if new is None:
                    self.keys.pop(key, None)
                else:
                    self.keys[key] = new._replace(revision=revision)
            return succeed(True)

    def grant(self, ttl_seconds: int) -> Deferred[int]:
        with self._lock:
            lease = next(self._numbers)
            self.leases[lease] = (self._now() + ttl_seconds, ttl_seconds)
            return succeed(lease)

    def renew(self, lease: int) -> Deferred[bool]:
        with self._lock:
            self._expire()
            if lease in self.leases:
                _, ttl_seconds = self.leases[lease]
                self.leases[lease] = (self._now() + ttl_seconds, ttl_seconds)
            return succeed(lease in self.leases)

    def revoke(self, lease: int) -> Deferred[None]:
        with self._lock:
            self._end(lease)
            return succeed(None)

    def _expire(self) -> None:
        now = self._now()
        for lease in [lease for lease, (expiry, _) in self.leases.items() if expiry <= now]:
            self._end(lease)

    def _end(self, lease: int) -> None:
        if self.leases.pop(lease, None) is not None:
            self.keys = {key: each for key, each in self.keys.items() if each.lease != lease}
