"""`x-stream-offset`: where a stream's consumer starts."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Final

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.queues.arguments import CHECKS, interval_ms
from qmesh.broker.runtime.scheduler import Scheduler
from qmesh.broker.topics.partition import Failed, Partition

STREAM_OFFSET: Final = "x-stream-offset"
"""The name of the consumer's argument, and of the header in which each delivery has its offset."""

Seek = Callable[[Callable[[int], None], Failed], None]
"""Finds an offset, and may call back before it returns."""


def parse_offset(value: object, partition: Partition, scheduler: Scheduler, subject: object) -> Seek:
    """An offset that the stream doesn't have stands for the nearer of its two ends."""
    next_offset = partition.stream.next_offset
    match value:
        case "first":
            offset = partition.first
        case "last":
            offset = partition.last_live_below(next_offset)
        case "next":
            offset = next_offset
        case int() if not isinstance(value, bool):
            offset = min(max(value, partition.first), next_offset)
        case datetime():
            return partial(partition.offset_at, scheduler.from_client(round(value.timestamp() * 1000)))
        case str() if CHECKS["max-age"].passes(value):
            return partial(partition.offset_at, scheduler.now_ms() - interval_ms(value))
        case _:
            raise PreconditionFailedError(
                f"invalid arg '{STREAM_OFFSET}' for {subject}: "
                "expected 'first', 'last', 'next', an offset, a timestamp, or an interval such as '7D'"
            )
    return lambda found, failed: found(offset)
