"""The core's limits and defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from qmesh.broker.access import Account

MIB = 1 << 20
HOUR_MS = 3_600_000


@attrs.frozen(kw_only=True)
class BrokerSettings:
    virtual_hosts: tuple[str, ...] = ()
    """Made at start-up, beside `/`."""
    users: tuple[Account, ...] = ()
    """Made at start-up if the store has none."""
    allow_anonymous: bool = False
    """Lets `guest` in from anywhere, not just from loopback."""
    message_bytes_max: int = 128 * MIB
    memory_budget_bytes: int = 128 * MIB
    """For what all connections hold: unfinished messages, open transactions, waiting commands and unread output."""
    segment_bytes: int = 32 * MIB
    """At most a 32nd of the disk."""
    disk_reserve_bytes: int = 512 * MIB
    """Publishers stop when less than this is free, or a quarter of the disk if that is smaller."""
    cache_bytes: int = 32 * MIB
    """About how much of all waiting and unsettled messages is also kept in memory."""
    retention_ms: int = 72 * HOUR_MS
    """How long a topic keeps messages that everyone has read."""
    unsettled_max: int = 250_000
    """A queue delivers no more while its consumers hold this many messages of one priority.

    It also bounds, each by themselves, the declined messages and the unwanted dead letters that it keeps track of.
    """
    queues_max: int = 100_000
    """In each virtual host, as are the next two."""
    exchanges_max: int = 100_000
    bindings_max: int = 1_000_000
    topics_max: int = 100_000
    partitions_max: int = 1024
    """In each topic."""
    half_messages_max: int = 100_000
    channels_max: int = 2047
    """Channels or sessions of one AMQP connection."""
    consumers_max: int = 20_000
    """Consumers or links of one AMQP connection."""
