"""Reading chosen entries, in batches of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import result_of
from qmesh.broker.inspection.pages import READ_BYTES, READ_BYTES_MAX
from qmesh.broker.messages.message import Message
from qmesh.broker.store import Stream

T = TypeVar("T")
_BATCH_COUNT_MAX = 256


def batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Leaves out the items beyond what one page may read."""
    batch: list[T] = []
    batch_bytes = total_bytes = 0
    for item in items:
        batch.append(item)
        batch_bytes += size_of(item)
        if batch_bytes >= READ_BYTES or len(batch) == _BATCH_COUNT_MAX:
            yield batch
            batch, batch_bytes, total_bytes = [], 0, total_bytes + batch_bytes
            if total_bytes >= READ_BYTES_MAX:
                return
    if batch:
        yield batch


async def read_live(broker: Broker, stream: Stream, offsets: list[int]) -> dict[int, Message]:
    found: dict[int, Message] = {}
    while unread := sorted(offset for offset in offsets if offset not in found and stream.is_live(offset)):
        found.update(await result_of(broker.store.read, stream, unread, READ_BYTES_MAX))
    return found
