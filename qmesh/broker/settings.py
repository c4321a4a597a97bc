"""The core's limits and defaults."""

import attrs
import msgspec

from qmesh.broker.access import Account
from qmesh.topic_names import DEFAULT_CLUSTER

MIB = 1 << 20
HOUR_MS = 3_600_000
_DELAY_LEVELS = (1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200)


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
    """A consumer that holds this many of a queue's messages waits. All of them together hold about twice as many.

    It also bounds, each by themselves, the declined messages and the unwanted dead letters that it keeps track of.
    """
    queues_max: int = 100_000
    """In each virtual host, as are the next two."""
    exchanges_max: int = 100_000
    bindings_max: int = 1_000_000
    topics_max: int = 100_000
    auto_created_topics_max: int = 10_000
    """A send makes no topic once the broker has this many."""
    partitions_max: int = 1024
    """In each topic."""
    half_messages_max: int = 100_000
    groups_max: int = 10_000
    cluster: str = DEFAULT_CLUSTER
    """It names the topic for replies. From here to `transaction_checks_max`, the defaults are Apache RocketMQ's."""
    auto_create_topics: bool = True
    delay_levels: tuple[float, ...] = attrs.field(default=_DELAY_LEVELS, validator=attrs.validators.min_len(1))
    """In seconds, as are the next two."""
    transaction_check_after: float = 6.0
    transaction_check_interval: float = 30.0
    transaction_checks_max: int = 15
    channels_max: int = 2047
    """Channels or sessions of one AMQP connection."""
    consumers_max: int = 20_000
    """Consumers or links of one AMQP connection."""
    strict: bool = False
    """Refuse and drop what RabbitMQ 4 would. Only the test kit sets it."""


class ReloadReport(msgspec.Struct):
    """What one server made of its new settings."""

    node: str
    changed: list[str] = []
    needs_restart: list[str] = []
    """The settings that differ from those in effect, and that a reload can't change."""
    error: str | None = None
    """Why nothing was changed."""
    ignored: list[str] = []
    """The settings of users that differ, and that not even a restart takes up, since the data folder has users."""
    not_imported: int = 0
    """How many rows of a changed definitions file were left out."""
