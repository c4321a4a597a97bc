"""The limits of each user and virtual host, and what counts toward them.

Stored bytes are metered only while they have a limit. A virtual host's are those of its queues and topics. A user's are
those of the queues that it declared, and of the queues and topics that it has published to.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Final, Literal
from weakref import WeakValueDictionary

from qmesh.broker.errors import AccessRefusedError, BrokerError, PreconditionFailedError, QuotaError
from qmesh.broker.runtime.scheduler import Scheduler
from qmesh.broker.store import Store, Table
from qmesh.broker.store.meter import Meter, Metered
from qmesh.net import ThrottledLogger

Kind = Literal["user", "vhost"]

CONNECTIONS: Final = "max-connections"
CHANNELS: Final = "max-channels"
QUEUES: Final = "max-queues"
STORED_BYTES: Final = "max-stored-bytes"
LIMITS: Final = {
    "user": (CONNECTIONS, CHANNELS, QUEUES, STORED_BYTES),
    "vhost": (CONNECTIONS, QUEUES, STORED_BYTES),
}
_REFUSALS: Final[dict[str, tuple[type[BrokerError], str, str]]] = {
    CONNECTIONS: (AccessRefusedError, "connection", "close some"),
    CHANNELS: (QuotaError, "channel", "close some"),
    QUEUES: (QuotaError, "queue", "delete some"),
    STORED_BYTES: (QuotaError, "stored bytes", "consume or delete messages"),
}

PUBLISHED_TO = Table("streams of users' quotas", tuple[str, int], type(None))  # by user and stream id
DELAYED_BYTES = Table("delayed bytes of quotas", tuple[str, str, int], int)  # by kind, name and due time


def check_limits(kind: Kind, limits: Mapping[str, Any]) -> None:
    for name, value in limits.items():
        if name not in LIMITS[kind]:
            raise PreconditionFailedError(f"a {kind} has no limit {name[:40]!r}: use one of {', '.join(LIMITS[kind])}")
        if type(value) is not int or not -(2**63) <= value < 2**63:
            raise PreconditionFailedError(f"invalid {name}: expected a whole number, or -1 for no limit")


class Quota(Meter):
    """One user's or one virtual host's. What is over a lowered limit stays."""

    def __init__(self, kind: Kind, name: str, store: Store, scheduler: Scheduler, limited: dict["Quota", None]) -> None:
        super().__init__()
        self.kind = kind
        self.name = name
        self.limits: Mapping[str, int] = {}
        """Those in force, so none is negative."""
        self.is_metered = False
        """Whether it limits stored bytes. If not, publishing need not ask it."""
        self.refusal_counts = Counter[str]()
        self.connections: dict[object, Callable[[], int]] = {}
        """Each with a function that counts its channels."""
        self.queues: dict[object, Sequence[Metered]] = {}
        """Each with its streams."""
        self.waiting_bytes = 0
        """Of the delayed and half messages, which are in streams that all tenants share."""
        self._store = store
        self._scheduler = scheduler
        self._limited = limited  # those of the broker that have limits
        self._removed_ids: set[int] = set()  # of the streams whose row in `PUBLISHED_TO` is still to delete
        self._warn = ThrottledLogger()

    def set_limits(self, limits: Mapping[str, int]) -> None:
        self.limits = {name: value for name, value in limits.items() if value >= 0}
        if self.limits:
            self._limited[self] = None
        else:
            self._limited.pop(self, None)
        was_metered, self.is_metered = self.is_metered, STORED_BYTES in self.limits
        if self.is_metered and not was_metered:
            for streams in self.queues.values():
                self.meter(streams)
        elif not self.is_metered:
            for stream in list(self.streams):
                self.remove(stream)

    def used(self, limit: str) -> int:
        if limit == STORED_BYTES:
            return self.live_bytes + self.waiting_bytes
        if limit == CHANNELS:
            return sum([count() for count in self.connections.values()])
        return len(self.connections if limit == CONNECTIONS else self.queues)

    def check(self, limit: str, wanted: int = 1) -> None:
        """Raise unless there is room for that many more. The refusal is logged and counted."""
        if (most := self.limits.get(limit)) is not None and self.used(limit) + wanted > most:
            error, what, cure = _REFUSALS[limit]
            owner = f"{'of user' if self.kind == 'user' else 'in vhost'} {self.name!r}"
            reason = f"{what} limit {owner} ({most}) is reached: {cure}, or raise {limit}"
            self.refusal_counts[limit] += 1
            self._warn(f"Refused a request for {limit}: {{reason}}", reason=reason)
            raise error(reason)

    def add_queue(self, queue: object, streams: Sequence[Metered]) -> None:
        self.queues[queue] = streams
        self.meter(streams)

    def meter(self, streams: Iterable[Metered]) -> None:
        """Count streams that belong to it, if it limits stored bytes."""
        if self.is_metered:
            for stream in streams:
                self.add(stream)

    def note_publish(self, streams: Iterable[Metered]) -> None:
        """Count the streams that a client has published to. Nothing else would tell of a user's after a restart."""
        for stream in streams:
            if stream not in self.streams:
                self.add(stream)
                if self.kind == "user" and stream.durable:
                    self._removed_ids.discard(stream.id)
                    if self._removed_ids:  # one row goes for each that comes, so they don't pile up
                        self._store.delete(PUBLISHED_TO, (self.name, self._removed_ids.pop()))
                    self._store.put(PUBLISHED_TO, (self.name, stream.id), None)

    def note_delayed(self, size_bytes: int, due_ms: int) -> None:
        """Count a delayed message until it is due, or up to a sixteenth of its delay longer, so that few rows do."""
        step_ms = 1 << max((due_ms - self._scheduler.now_ms()).bit_length() - 5, 7)
        key = self.kind, self.name, -(-due_ms // step_ms) * step_ms
        before = self._store.table(DELAYED_BYTES).get(key)
        self._store.put(DELAYED_BYTES, key, (before or 0) + size_bytes)
        self.waiting_bytes += size_bytes
        if before is None:
            self._release_at(key)

    def restore_delayed(self, due_ms: int, size_bytes: int) -> None:
        self.waiting_bytes += size_bytes
        self._release_at((self.kind, self.name, due_ms))

    def remove(self, stream: Metered) -> None:
        super().remove(stream)
        if self.kind == "user" and (self.name, stream.id) in self._store.table(PUBLISHED_TO):
            self._removed_ids.add(stream.id)

    def _release_at(self, key: tuple[str, str, int]) -> None:
        self._scheduler.call_by(None, key[2], partial(self._release, key))

    def _release(self, key: tuple[str, str, int]) -> None:
        self.waiting_bytes -= self._store.table(DELAYED_BYTES)[key]
        self._store.delete(DELAYED_BYTES, key)


class Quotas:
    """All of one broker. They go by name, as a queue remembers the user who declared it.

    One with no limit lasts only while something counts toward it, so users and virtual hosts that go leave nothing.
    """

    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store = store
        self._scheduler = scheduler
        self._all: WeakValueDictionary[tuple[str, str], Quota] = WeakValueDictionary()
        self._limited: dict[Quota, None] = {}

    def of(self, kind: Kind, name: str) -> Quota:
        if (quota := self._all.get((kind, name))) is None:
            quota = self._all[kind, name] = Quota(kind, name, self._store, self._scheduler, self._limited)
        return quota

    def limited(self) -> list[Quota]:
        return list(self._limited)

    def start(self) -> None:
        """Take up what was counted before a restart. Call it once the limits are set."""
        store = self._store
        for name, stream_id in list(store.table(PUBLISHED_TO)):
            if (quota := self.of("user", name)).is_metered and stream_id in store.streams:
                quota.add(store.streams[stream_id])
            else:
                store.delete(PUBLISHED_TO, (name, stream_id))
        for (kind, name, due_ms), size_bytes in store.table(DELAYED_BYTES).items():
            self.of("user" if kind == "user" else "vhost", name).restore_delayed(due_ms, size_bytes)


def check_stored_bytes(quotas: Iterable[Quota], size_bytes: int = 1) -> None:
    for quota in quotas:
        quota.check(STORED_BYTES, size_bytes)


def check_room_for_retry(quotas: Iterable[Quota]) -> None:
    """Consumers may give messages back up to twice the limit, since only they can free what a tenant holds."""
    for quota in quotas:
        quota.check(STORED_BYTES, -quota.limits[STORED_BYTES])
