"""Leases that let one member of an ordered group consume a queue at a time."""

from collections.abc import Callable
from typing import Final

LEASE_SECONDS: Final = 60.0


class QueueLeases:
    """A lease outlives its holder's connection, since the holder may still be working on the queue."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._groups: dict[str, dict[tuple[str, int], tuple[str, float]]] = {}

    def acquire(self, group: str, topic: str, queue_id: int, client_id: str) -> bool:
        """Take or renew a lease, unless another client has it."""
        leases, now = self._groups.setdefault(group, {}), self._now()
        holder, ends_at = leases.get((topic, queue_id), (client_id, now))
        if holder != client_id and ends_at > now:
            return False
        leases[topic, queue_id] = client_id, now + LEASE_SECONDS
        return True

    def release(self, group: str, topic: str, queue_id: int, client_id: str) -> None:
        leases = self._groups.get(group, {})
        if (topic, queue_id) in leases and leases[topic, queue_id][0] == client_id:
            del leases[topic, queue_id]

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
