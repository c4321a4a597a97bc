"""A consumer's group, subscriptions and settings."""

from datetime import datetime
from typing import Literal

import attrs

from qmesh.bus_names import HandlerLabel
from qmesh.client.errors import ConfigurationError
from qmesh.client.rocketmq.encoding import check_group
from qmesh.protocols.rocketmq.wire.bodies import ConsumerData, Subscription

Position = Literal["first", "last"] | datetime
"""A position in a queue: its first message, just after its last, or the first message stored at or after a time."""


def check_position(place: Position) -> Position:
    if place not in ("first", "last") and not isinstance(place, datetime):
        raise ConfigurationError(f'a place to read from is "first", "last" or a datetime, not {place!r}')
    return place


@attrs.frozen(kw_only=True)
class ConsumerConfig:
    """`grace` is how many seconds a queue that is given up waits for its running handlers."""

    group: str = attrs.field(converter=check_group)
    subscriptions: dict[str, Subscription]
    start_from: Position = attrs.field(converter=check_position)
    broadcast: bool = False
    ordered: bool = False
    commit_interval: float = 1.0
    manual_commit: bool = False
    grace: float = 0.0
    handler: HandlerLabel | None = None

    @property
    def uses_locks(self) -> bool:
        return self.ordered and not self.broadcast

    def heartbeat_data(self) -> ConsumerData:
        start = {"first": "FIRST_OFFSET", "last": "LAST_OFFSET"}.get(str(self.start_from), "TIMESTAMP")
        return ConsumerData(
            self.group,
            "CONSUME_ACTIVELY" if self.manual_commit else "CONSUME_PASSIVELY",
            "BROADCASTING" if self.broadcast else "CLUSTERING",
            f"CONSUME_FROM_{start}",
            list(self.subscriptions.values()),
            qmesh_handler=self.handler,
        )
