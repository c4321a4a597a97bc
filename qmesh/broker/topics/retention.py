"""When a topic's messages go: once old and read by everyone, or when a limit that the user set says so."""

from twisted.logger import Logger

from qmesh.broker.context import Context
from qmesh.broker.store import Table
from qmesh.broker.topics.partition import Partition
from qmesh.broker.topics.topic import Topic

_log = Logger()
READ_MARKS = Table("read marks", tuple[int], int)  # stream id -> Partition.read_below


def enforce_retention(context: Context, topic: Topic) -> None:
    now_ms = context.scheduler.now_ms()
    limits = topic.settings
    stored_bytes = topic.stored_bytes if limits.bytes_max is not None else 0
    for partition in topic.partitions:
        if partition.first == partition.end:
            continue
        if not topic.cursors and partition.read_below > context.store.table(READ_MARKS).get((partition.stream.id,), 0):
            context.store.put(READ_MARKS, (partition.stream.id,), partition.read_below)
        if limits.bytes_max is not None and stored_bytes > limits.bytes_max:
            partition.trim(_offset_keeping(partition, partition.stream.live_bytes * limits.bytes_max // stored_bytes))
        if limits.age_ms_max is not None:
            _trim_older(partition, now_ms - limits.age_ms_max, even_unread=True)
        if context.store.low_on_space:
            partition.trim(_read_by_all_below(partition))
        elif _read_by_all_below(partition) > partition.first:
            _trim_older(partition, now_ms - context.settings.retention_ms, even_unread=False)


def _read_by_all_below(partition: Partition) -> int:
    """A group that has an offset anywhere in the topic holds all of a partition in which it has none yet."""
    offsets = (cursor.get(partition.index, 0) for cursor in partition.topic.cursors.values())
    return min(offsets, default=partition.read_below)


def _trim_older(partition: Partition, time_ms: int, even_unread: bool) -> None:
    def trim(offset: int) -> None:
        partition.trim(offset if even_unread else min(offset, _read_by_all_below(partition)))

    def failed(error: Exception) -> None:
        _log.error("Retention left {topic} as it is: {error}", topic=partition.topic, error=error)

    partition.offset_at(time_ms, trim, failed)


def _offset_keeping(partition: Partition, size: int) -> int:
    for extent in reversed(partition.stream.extents):
        live_bytes = extent.live_bytes
        if live_bytes > size:
            return extent.end - extent.live_count * size // live_bytes
        size -= live_bytes
    return partition.first
