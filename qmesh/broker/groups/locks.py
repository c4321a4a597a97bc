"""Queue locks: leases that let one member of an ordered group consume a queue at a time."""

from collections.abc import Callable, Collection
from typing import Final, NamedTuple

from qmesh.broker.store import Store, Table
from qmesh.broker.topics.errors import BusyError

LEASE_SECONDS: Final = 60.0
LEASES_MAX: Final = 250_000

HOLDERS: Final = Table("queue_locks", tuple[str, str, int], str)
"""A client id by group, topic and queue id."""


class _Lease(NamedTuple):
    client_id: str
    ends_at: float
    stored_by: int = 0
    """The log position from which its holder is on disk."""


class QueueLocks:
    """The leases of all groups. One outlives its holder's connection, since the holder may still be at work.

    Only a change of holder is stored, so after a restart or a failover each lease counts as just renewed.
    """

    def __init__(self, store: Store, now: Callable[[], float]) -> None:
        self._store = store
        self._now = now
        self._groups: dict[str, dict[tuple[str, int], _Lease]] = {}
        for (group, topic, queue_id), client_id in store.table(HOLDERS).items():
            self._groups.setdefault(group, {})[topic, queue_id] = _Lease(client_id, now() + LEASE_SECONDS)

    def acquire(self, group: str, queues: Collection[tuple[str, int]], client_id: str) -> set[tuple[str, int]]:
        """Take or renew the leases that no other client has, by topic and queue id. Then see `are_synced`."""
        leases, now, granted = self._groups.setdefault(group, {}), self._now(), set()
        if len(self._store.table(HOLDERS)) + sum(queue not in leases for queue in queues) > LEASES_MAX:
            raise BusyError(f"the broker holds at most {LEASES_MAX} queue locks: use fewer queues")
        for queue in queues:
            if (held := leases.get(queue)) and held.client_id == client_id:
                stored_by = held.stored_by
            elif held and held.ends_at > now:
                continue
            else:
                self._store.put(HOLDERS, (group, *queue), client_id)
                stored_by = self._store.position
            leases[queue] = _Lease(client_id, now + LEASE_SECONDS, stored_by)
            granted.add(queue)
        return granted

    def are_synced(self, group: str, queues: Collection[tuple[str, int]]) -> bool:
        """Whether these leases, just acquired, would outlive a crash. Their holder must not be told before that."""
        return all(self._groups[group][queue].stored_by <= self._store.synced_position for queue in queues)

    def release(self, group: str, topic: str, queue_id: int, client_id: str) -> None:
        leases = self._groups.get(group, {})
        if (topic, queue_id) in leases and leases[topic, queue_id].client_id == client_id:
            del leases[topic, queue_id]
            self._store.delete(HOLDERS, (group, topic, queue_id))

    def is_ordered(self, group: str) -> bool:
        """Whether the group holds any lease."""
        now = self._now()
        return any(lease.ends_at > now for lease in self._groups.get(group, {}).values())

    def expire(self) -> None:
        now = self._now()
        for group, leases in self._groups.items():
            for queue, lease in [(queue, lease) for queue, lease in leases.items() if lease.ends_at <= now]:
                self.release(group, *queue, lease.client_id)
        self._groups = {group: leases for group, leases in self._groups.items() if leases}
