"""A consumer group's configuration."""

import msgspec

from qmesh.broker.store import Table


class GroupSettings(msgspec.Struct, rename="camel"):
    """The names are RocketMQ's, also on disk. Those after `retry_max_times` are only kept for an operator's tools."""

    group_name: str
    consume_enable: bool = True
    consume_broadcast_enable: bool = True
    retry_queue_nums: int = 1
    """With none, a failed message is a dead letter at once."""
    retry_max_times: int = 16
    consume_from_min_enable: bool = True
    consume_message_orderly: bool = False
    broker_id: int = 0
    which_broker_when_consume_slowly: int = 1
    notify_consumer_ids_changed_enable: bool = True


GROUPS = Table("rocketmq groups", tuple[str], GroupSettings)
"""By the group's name. The table keeps its name from store format 1."""
