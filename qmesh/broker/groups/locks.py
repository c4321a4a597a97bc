"""Queue locks: leases that let one member of an ordered group consume a queue at a time."""

from collections.abc import Callable, Collection
from typing import Final

from qmesh.broker.topics.errors import BusyError

LEASE_SECONDS: Final = 60.0
LEASES_MAX: Final = 250_000


class QueueLocks:
    """A lease outlives its holder's connection, since the holder may still be working on the queue."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._groups: dict[str, dict[tuple[str, int], tuple[str, float]]] = {}
        self._count = 0

    def acquire(self, group: str, queues: Collection[tuple[str, int]], client_id: str) -> set[tuple[str, int]]:
        """Take or renew the leases that no other client has, by topic and queue id."""
        leases, now = self._groups.setdefault(group, {}), self._now()
        new_count = sum(queue not in leases for queue in queues)
        if self._count + new_count > LEASES_MAX:
            raise BusyError(f"the broker holds at most {LEASES_MAX} queue locks: use fewer queues")
        self._count += new_count
        free = {queue for queue in queues if not (held := leases.get(queue)) or held[0] == client_id or held[1] <= now}
        leases |= dict.fromkeys(free, (client_id, now + LEASE_SECONDS))
        return free

    def release(self, group: str, topic: str, queue_id: int, client_id: str) -> None:
        leases = self._groups.get(group, {})
        if (topic, queue_id) in leases and leases[topic, queue_id][0] == client_id:
            del leases[topic, queue_id]
            self._count -= 1

    def is_ordered(self, group: str) -> bool:
        """Whether the group holds any lease."""
        now = self._now()
        return any(ends_at > now for _, ends_at in self._groups.get(group, {}).values())

    def expire(self) -> None:
        now = self._now()
        self._groups = {
            group: live
            for group, leases in self._groups.items()
            if (live := {queue: lease for queue, lease in leases.items() if lease[1] > now})
        }
        self._count = sum(map(len, self._groups.values()))
