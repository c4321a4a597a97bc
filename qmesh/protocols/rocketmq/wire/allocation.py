"""Rebalancing's queue allocation. Each member of a group works it out alone, so all must follow the Java client."""

from collections.abc import Iterable

from qmesh.protocols.rocketmq.wire.bodies import MessageQueue


def allocate(queues: Iterable[MessageQueue], client_ids: Iterable[str], client_id: str) -> list[MessageQueue]:
    """Java's AllocateMessageQueueAveragely: sorted members get consecutive queues, and the first ones the remainder."""
    members = sorted(client_ids, key=_java_order)
    if client_id not in members:
        return []
    ordered = sorted(queues, key=lambda queue: (_java_order(queue.broker_name), queue.queue_id))
    index = members.index(client_id)
    share, extra = divmod(len(ordered), len(members))
    start = index * share + min(index, extra)
    return ordered[start : start + share + (index < extra)]


def _java_order(text: str) -> bytes:
    return text.encode("utf-16-be", "surrogatepass")
