"""A consumer group's configuration."""

from typing import Annotated, Literal

import msgspec

from qmesh.broker.store import Table
from qmesh.broker.topics.topics import DELAY_MS_MAX

_Delay = Annotated[int, msgspec.Meta(ge=0, le=DELAY_MS_MAX)]


class ExponentialRetryPolicy(msgspec.Struct, frozen=True):
    """Times are in ms."""

    initial: _Delay = 5000
    max: _Delay = 7_200_000
    multiplier: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 2

    def delay_ms(self, retry_count: int) -> int:
        return min(self.max, self.initial * int(self.multiplier ** min(retry_count, 64)))


class CustomizedRetryPolicy(msgspec.Struct, frozen=True):
    next: Annotated[tuple[_Delay, ...], msgspec.Meta(min_length=1, max_length=64)]
    """The wait in ms before each retry. The last one repeats."""

    def delay_ms(self, retry_count: int) -> int:
        return self.next[min(retry_count, len(self.next) - 1)]


class GroupRetryPolicy(msgspec.Struct, frozen=True, rename="camel"):
    type: Literal["CUSTOMIZED", "EXPONENTIAL"] = "CUSTOMIZED"
    exponential_retry_policy: ExponentialRetryPolicy | None = None
    customized_retry_policy: CustomizedRetryPolicy | None = None

    @property
    def chosen(self) -> ExponentialRetryPolicy | CustomizedRetryPolicy | None:
        """None if the group leaves its back-off to the broker."""
        if self.type == "EXPONENTIAL":
            return self.exponential_retry_policy or ExponentialRetryPolicy()
        return self.customized_retry_policy


class GroupSettings(msgspec.Struct, rename="camel"):
    """The names are RocketMQ's, also on disk. Those from `broker_id` on are only kept for an operator's tools."""

    group_name: str
    consume_enable: bool = True
    consume_broadcast_enable: bool = True
    retry_queue_nums: int = 1
    """With none, a failed message is a dead letter at once."""
    retry_max_times: int = 16
    group_retry_policy: GroupRetryPolicy = GroupRetryPolicy()
    consume_message_orderly: bool = False
    """Whether members that pop get the messages of each message group one at a time."""
    broker_id: int = 0
    consume_from_min_enable: bool = True
    which_broker_when_consume_slowly: int = 1
    notify_consumer_ids_changed_enable: bool = True

    @property
    def retries_max(self) -> int:
        return self.retries_max_for(None)

    def retries_max_for(self, consumers: int | None) -> int:
        """A consumer's own limit, if it has one, overrides the group's."""
        if self.retry_queue_nums <= 0:
            return 0
        return self.retry_max_times if consumers is None else consumers


GROUPS = Table("rocketmq groups", tuple[str], GroupSettings)
"""By the group's name. The table keeps its name from store format 1."""
