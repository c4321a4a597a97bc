"""The broker front's settings."""

import attrs

from qmesh.protocols.rocketmq.wire.codes import DELAY_LEVELS
from qmesh.protocols.rocketmq.wire.names import DEFAULT_CLUSTER


@attrs.frozen(kw_only=True)
class RocketMQSettings:
    """Times are in seconds. Where Apache RocketMQ has the same setting, the default is its own."""

    broker_name: str = "broker-a"
    cluster: str = DEFAULT_CLUSTER
    advertised: str | None = None
    """The `HOST:PORT` that clients are told. If the host is an IP address, message ids carry it."""
    auto_create_topics: bool = True
    auto_created_topics_max: int = 10_000
    """A send makes no topic once the broker has this many."""
    groups_max: int = 10_000
    delay_levels: tuple[float, ...] = attrs.field(default=DELAY_LEVELS, validator=attrs.validators.min_len(1))
    transaction_check_after: float = 6.0
    transaction_check_interval: float = 30.0
    transaction_checks_max: int = 15

    def level_delay_ms(self, level: int) -> int:
        """Levels count from 1, and those past the last mean the last."""
        return int(1000 * self.delay_levels[min(max(level, 1), len(self.delay_levels)) - 1])
