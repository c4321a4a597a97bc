"""Pulls one queue into a consumer's inbox, and commits its offset. Used on the loop.

A broker that restarts empty, or Apache's after a restore, gives old offsets to new messages. To notice that, the reader
keeps a mark: a time, and the offset that the queue had reached by then. After an outage it asks for the offset at that
time. If the answer is lower, the new messages begin there.
"""

import time
from collections.abc import Callable

from twisted.internet.defer import DeferredLock

from qmesh.client.errors import BrokerError, ClientError
from qmesh.client.rocketmq.brokers import Pulled
from qmesh.client.rocketmq.consumer_config import ConsumerConfig
from qmesh.client.rocketmq.inbox import Inbox, QueueBuffer
from qmesh.client.rocketmq.instance import ClientInstance
from qmesh.client.rocketmq.message import epoch_ms
from qmesh.client.rocketmq.offsets import OffsetAtTime, OffsetStore
from qmesh.client.tasks import Backoff, Tasks, ThrottledLogger, Wakeup, log, sleep
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Response

PULL_COUNT_MAX = 256
LONG_POLL_SECONDS = 15.0
MARK_SECONDS = 10.0


class QueueReader:
    """`to_commit` is the next offset to save. It follows the finished messages, unless the user commits manually."""

    def __init__(
        self,
        instance: ClientInstance,
        config: ConsumerConfig,
        inbox: Inbox,
        store: OffsetStore,
        on_fill: Callable[[], None],
        throttled_log: ThrottledLogger,
        queue: MessageQueue,
        offset: int,
    ) -> None:
        self.queue = queue
        self.to_commit = offset
        self.saved: int | None = offset
        self._mark = store.mark_of(queue) or OffsetAtTime()
        self._marked_at = 0.0
        self.may_be_rewound = bool(self._mark.offset)
        self._loop = instance.loop
        self._brokers = instance.brokers
        self._config = config
        self._inbox = inbox
        self._store = store
        self._on_fill = on_fill
        self._throttled_log = throttled_log
        self._changed = Wakeup(self._loop)
        self._saving = DeferredLock()
        self._pulling = Tasks(self._loop)
        self.buffer = QueueBuffer(queue, offset, lambda: self._loop.try_execute(self._changed.set))
        inbox.add(self.buffer)

    @property
    def position(self) -> int:
        return self._inbox.position(self.buffer)

    @property
    def is_saving(self) -> bool:
        return bool(self._saving.locked)

    def start(self) -> None:
        self._pulling.spawn(self._keep_pulling())

    def seek(self, offset: int) -> None:
        self._pulling.cancel()
        self._inbox.restart(self.buffer, offset)
        if self.buffer.is_open:
            self.start()

    def stop(self) -> None:
        self._pulling.cancel()
        self._inbox.remove(self.buffer)

    async def until_idle(self, deadline: Callable[[], float]) -> None:
        """After `stop`, wait until no handler has a message of this queue, or until the deadline, which may move."""
        while self.buffer.taken and (left := deadline() - self._loop.clock.seconds()) > 0:
            await self._changed.wait(min(left, 0.25))

    async def save(self) -> None:
        # One at a time, or an older offset could overtake a newer one inside the broker.
        async with self._saving:
            await self._follow_rewind()
            if (offset := self.to_commit) != self.saved:
                await self._store.save(self.queue, offset, self._mark)
                self.saved = offset

    async def _keep_pulling(self) -> None:
        backoff, buffer, group = Backoff(), self.buffer, self._config.group
        subscription = self._config.subscriptions[self.queue.topic]
        while buffer.is_open:
            if not (room := self._inbox.room(buffer)):
                await self._changed.wait()
                continue
            try:
                if self.may_be_rewound:
                    async with self._saving:
                        await self._follow_rewind()
                await self._renew_mark()
                offset, count = buffer.next_offset, min(room, PULL_COUNT_MAX)
                pulled = await self._brokers.pull(group, self.queue, offset, subscription, count, LONG_POLL_SECONDS)
            except ClientError as error:
                self.may_be_rewound |= not isinstance(error, BrokerError) or error.code == Response.TOPIC_NOT_EXIST
                self._throttled_log.warn(f"The topic {self.queue.topic!r} can't be read for now", error)
                await sleep(self._loop, backoff.next())
                continue
            self._accept(pulled, offset)
            if pulled.next_offset == offset:
                await sleep(self._loop, backoff.next() / 5)  # A broker may have long polls turned off.
            else:
                backoff.reset()

    def _accept(self, pulled: Pulled, offset: int) -> None:
        if pulled.code == Response.PULL_OFFSET_MOVED and pulled.next_offset != offset:
            log.warning(
                "The broker moved %s from offset %d to %d: messages have expired or were lost, or someone reset it",
                self.queue,
                offset,
                pulled.next_offset,
            )
        if pulled.next_offset < offset:
            self._rewind(pulled.next_offset)
        self._inbox.fill(self.buffer, pulled.messages, pulled.next_offset)
        if pulled.messages:
            last = pulled.messages[-1]
            self._mark = OffsetAtTime(last.record.store_time + 1, last.offset + 1)
            self._marked_at = self._loop.clock.seconds()
            self._on_fill()

    async def _renew_mark(self) -> None:
        """Learn the offset at the present time, to detect a broker's data loss later, if no message has shown it."""
        mark, now = self._mark, self._loop.clock.seconds()
        if self.buffer.next_offset > mark.offset and (not mark.offset or now >= self._marked_at + MARK_SECONDS):
            time_ms = epoch_ms(time.time()) + 1
            self._mark = OffsetAtTime(time_ms, await self._brokers.offset_at(self.queue, time_ms))
            self._marked_at = now

    async def _follow_rewind(self) -> None:
        if self.may_be_rewound and self._mark.offset:
            offset = await self._brokers.offset_at(self.queue, self._mark.time_ms)
            if offset < min(self._mark.offset, self.buffer.next_offset):
                log.warning("The broker has lost the messages of %s from offset %d on", self.queue, offset)
                self._rewind(min(offset, self.position))
        self.may_be_rewound = False

    def _rewind(self, offset: int) -> None:
        self._inbox.restart(self.buffer, offset)
        self.to_commit, self._mark = min(self.to_commit, offset), OffsetAtTime()
        self._loop.execute(self._changed.set)
