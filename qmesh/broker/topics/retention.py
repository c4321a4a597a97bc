"""Retention: a topic's messages are deleted once they are old and every group has passed them, or at a set limit.

On a low disk they go at any age, once every group has passed them and somebody has received them.
"""

from collections.abc import Callable
from functools import partial

from twisted.logger import Logger

from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.context import Context
from qmesh.broker.store import Entry, Table
from qmesh.broker.topics.filters import EVERYTHING, Filter
from qmesh.broker.topics.partition import Partition
from qmesh.broker.topics.topic import Topic, TopicPartition

_log = Logger()
READ_MARKS = Table("read marks", tuple[int], int)  # stream id -> TopicPartition.read_below
_PRUNE_COUNT = 4096  # comparisons of a message with a filter, in one turn
_PRUNE_BYTES = 4 << 20


class Retention:
    def __init__(self, context: Context, matches: Callable[[Filter, Message], bool]) -> None:
        self._context = context
        self._matches = matches

    def enforce(self, topic: Topic) -> None:
        store, now_ms = self._context.store, self._context.scheduler.now_ms()
        limits = topic.settings
        stored_bytes = topic.stored_bytes if limits.bytes_max is not None else 0
        for partition in topic.partitions:
            _save_deliveries(partition)
            if partition.first == partition.end:
                continue
            if not topic.cursors and partition.read_below > store.table(READ_MARKS).get((partition.stream.id,), 0):
                store.put(READ_MARKS, (partition.stream.id,), partition.read_below)
            if limits.bytes_max is not None and stored_bytes > limits.bytes_max:
                share = partition.stream.live_bytes * limits.bytes_max // stored_bytes
                partition.trim(_offset_keeping(partition, share))
            if limits.age_ms_max is not None:
                _trim_older(partition, now_ms - limits.age_ms_max, even_unread=True)
            if store.low_on_space:
                self._remove_received(partition)
            if partition.passed_below > partition.first:
                _trim_older(partition, now_ms - self._context.settings.retention_ms, even_unread=False)

    def _remove_received(self, partition: TopicPartition) -> None:
        by_filter, passed_below = partition.delivered.by_filter, min(partition.passed_below, partition.end)
        if not by_filter:
            partition.trim(passed_below)
            return
        bounds = by_filter[EVERYTHING].bounds if EVERYTHING in by_filter else ()
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            if (start := partition.next_live(start)) < (end := min(end, passed_below)):
                partition.remove_ranges([start, end])
        if not partition.is_being_pruned and by_filter.keys() != {EVERYTHING}:
            self._prune(partition)

    def _prune(self, partition: TopicPartition) -> None:
        """Remove the messages that were received through a filter, one read after another."""
        delivered, passed_below = partition.delivered, min(partition.passed_below, partition.end)
        start = partition.next_live(delivered.checked_below)
        partition.is_being_pruned = start < passed_below and self._context.store.low_on_space and not partition.deleted

        def was_received(offset: int, message: Message) -> bool:
            return any(offset in read and self._matches(each, message) for each, read in delivered.by_filter.items())

        def loaded(entries: list[Entry]) -> None:
            passed_below = partition.passed_below  # A reset may have moved it back meanwhile.
            if entries := [entry for entry in entries if entry[0] < passed_below and not partition.deleted]:
                if delivered.checked_below == start:  # or else a consumer has read earlier messages meanwhile
                    delivered.checked_below = entries[-1][0] + 1
                partition.remove(*[offset for offset, message in entries if was_received(offset, message)])
            self._context.loop.execute(self._prune, partition)

        def failed(error: Exception) -> None:
            partition.is_being_pruned = False
            _report(partition, error)

        if partition.is_being_pruned:
            delivered.checked_below = start
            partition.read(start, _PRUNE_COUNT // len(delivered.by_filter), _PRUNE_BYTES, loaded, failed)


def _save_deliveries(partition: TopicPartition) -> None:
    delivered = partition.delivered
    for wanted, read in list(delivered.by_filter.items()):
        if wanted != EVERYTHING and max(read.bounds, default=0) <= partition.first:
            delivered.forget(wanted)
    delivered.save()


def _trim_older(partition: TopicPartition, time_ms: int, even_unread: bool) -> None:
    def trim(offset: int) -> None:
        partition.trim(offset if even_unread else min(offset, partition.passed_below))

    partition.offset_at(time_ms, trim, partial(_report, partition))


def _report(partition: TopicPartition, error: Exception) -> None:
    _log.error("Retention left {topic} as it is: {error}", topic=partition.topic, error=error)


def _offset_keeping(partition: Partition, size: int) -> int:
    for extent in reversed(partition.stream.extents):
        live_bytes = extent.live_bytes
        if live_bytes > size:
            return extent.end - extent.live_count * size // live_bytes
        size -= live_bytes
    return partition.first
