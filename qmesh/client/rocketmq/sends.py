"""One send, and its request and response on the wire."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from qmesh.client.errors import BrokerError, ClientError
from qmesh.client.rocketmq.message import SendResult, SendStatus
from qmesh.client.rocketmq.routes import NEW_TOPIC_QUEUES
from qmesh.client.tasks import Backoff
from qmesh.net import Address
from qmesh.net.lean_future import LeanFuture
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.records import BatchEntry, encode_batch
from qmesh.topic_names import DEFAULT_TOPIC

Pick = Callable[[Sequence[MessageQueue]], MessageQueue]

STORED: dict[int, SendStatus] = {status.value: status for status in SendStatus}
"""The response codes that mean the broker has the message."""

MERGE_BYTES_MAX = 128 * 1024

_NEW_TOPIC_QUEUES = str(NEW_TOPIC_QUEUES)


class Send:
    """A message or a batch on its way. With a `pick`, it goes to the queue picked and to no other."""

    code: int = Request.SEND_MESSAGE_V2
    sys_flag = 0
    pick: Pick | None = None
    is_ordered = False
    is_oneway = False
    may_merge = False
    has_timer = False
    """Whether it has a delay that RocketMQ 4 would ignore."""
    parts: Sequence["Send"] = ()
    """The sends that `merge` has put into this one."""
    is_watched = False
    """Whether a caller is waiting, so that a failure needs no log line and doesn't stop its queue."""

    deadline = 0.0
    queue: MessageQueue
    address: Address
    failed_at: frozenset[str] = frozenset()
    backoff: Backoff | None = None
    last_error: ClientError | None = None

    def __init__(
        self,
        topic: str,
        entry: BatchEntry,
        message_ids: Sequence[str],
        timeout: float,
        future: LeanFuture[Any] | None,
    ) -> None:
        self.topic = topic
        self.entry = entry
        self.message_ids = message_ids
        self.timeout = timeout
        self.future = future
        self.size = len(entry.body) + len(entry.properties)

    def results(self, response: Command) -> list[SendResult]:
        status, queue = STORED[response.code], self.queue
        try:
            fields = response.fields
            offset, offset_ids = int(fields["queueOffset"]), fields["msgId"]
            if (queue_id := int(fields["queueId"])) != queue.queue_id:
                queue = MessageQueue(queue.topic, queue.broker_name, queue_id)
            if len(self.message_ids) == 1:
                return [SendResult(self.message_ids[0], queue, offset, offset_ids, status)]
            pairs = enumerate(zip(self.message_ids, offset_ids.split(","), strict=True), offset)
            return [SendResult(message_id, queue, at, offset_id, status) for at, (message_id, offset_id) in pairs]
        except (KeyError, ValueError):
            raise BrokerError(f"{self.address} answered a send without saying where it is", response.code) from None

    def succeed(self, results: list[SendResult]) -> None:
        if self.future is not None:
            self.future.set_result(self._value_of(results))

    def fail(self, error: BaseException) -> None:
        if self.future is not None:
            self.future.set_exception(error)

    def _value_of(self, results: list[SendResult]) -> object:
        return results[0]


class BatchSend(Send):
    code = Request.SEND_BATCH_MESSAGE

    def _value_of(self, results: list[SendResult]) -> object:
        return results


class ReplySend(Send):
    """The send of a reply. It has no `SendResult`, since a broker may pass a reply on without storing it."""

    code = Request.SEND_REPLY_MESSAGE_V2

    def results(self, response: Command) -> list[SendResult]:
        return []

    def _value_of(self, results: list[SendResult]) -> object:
        return None


def as_batch(entries: Sequence[BatchEntry]) -> BatchEntry:
    return BatchEntry(encode_batch(entries), "")


def merge(waiting: deque[Send]) -> Send:
    """Take the first of one queue's sends, and those behind it that can share its batch, as one request."""
    head = waiting.popleft()
    parts, size = [head], head.size
    while head.may_merge and waiting and waiting[0].may_merge and waiting[0].timeout == head.timeout:
        if (size := size + waiting[0].size) > MERGE_BYTES_MAX:
            break
        parts.append(waiting.popleft())
    if len(parts) == 1:
        merged = Send(head.topic, head.entry, head.message_ids, head.timeout, None)
        merged.code, merged.sys_flag, merged.has_timer = head.code, head.sys_flag, head.has_timer
    else:
        message_ids = [send.message_ids[0] for send in parts]
        merged = BatchSend(head.topic, as_batch([send.entry for send in parts]), message_ids, head.timeout, None)
    merged.parts, merged.queue, merged.deadline = parts, head.queue, head.deadline
    merged.pick, merged.is_ordered = head.pick, head.is_ordered
    return merged


def send_request(
    group: str, queue: MessageQueue, entry: BatchEntry, sys_flag: int, code: int = Request.SEND_MESSAGE_V2
) -> Command:
    """The fields have the one-letter names of `SEND_FIELDS`."""
    fields = {
        "a": group,
        "b": queue.topic,
        "c": DEFAULT_TOPIC,
        "d": _NEW_TOPIC_QUEUES,
        "e": str(queue.queue_id),
        "f": str(sys_flag),
        "g": str(time.time_ns() // 1_000_000),
        "h": str(entry.flag),
        "i": entry.properties,
        "n": queue.broker_name,
    }
    if code == BatchSend.code:
        fields["m"] = "true"
    return Command(code, fields, entry.body)
