"""Pulls one queue into a consumer's inbox, and saves how far the consumer has come in it. Used on the loop."""

import contextlib
from collections.abc import Callable

from twisted.internet.defer import DeferredLock

from qmesh.client.errors import ClientError
from qmesh.client.rocketmq.brokers import Pulled
from qmesh.client.rocketmq.inbox import Inbox, QueueBuffer
from qmesh.client.rocketmq.offsets import OffsetStore
from qmesh.client.tasks import Backoff, Tasks, ThrottledLogger, Wakeup, Work, log, sleep
from qmesh.net import EventLoop, RejectedError
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Response

PULL_COUNT_MAX = 256

Pull = Callable[[MessageQueue, int, int], Work[Pulled]]
"""Takes a queue, an offset and a count, and waits a while for messages."""


class QueueReader:
    """`to_commit` is the next offset to save. It follows the finished messages, unless the user commits manually."""

    def __init__(
        self,
        loop: EventLoop,
        queue: MessageQueue,
        offset: int,
        *,
        inbox: Inbox,
        pull: Pull,
        store: OffsetStore,
        on_fill: Callable[[], None],
        throttled_log: ThrottledLogger,
    ) -> None:
        self.queue = queue
        self.to_commit = offset
        self.saved: int | None = offset
        self._loop = loop
        self._inbox = inbox
        self._pull = pull
        self._store = store
        self._on_fill = on_fill
        self._throttled_log = throttled_log
        self._changed = Wakeup(loop)
        self._saving = DeferredLock()
        self._pulling = Tasks(loop)
        self.buffer = QueueBuffer(queue, offset, self._report_change)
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
            if (offset := self.to_commit) != self.saved:
                await self._store.save(self.queue, offset)
                self.saved = offset

    def _report_change(self) -> None:
        with contextlib.suppress(RejectedError):  # A handler has outlived its consumer.
            self._loop.execute(self._changed.set)

    async def _keep_pulling(self) -> None:
        backoff, buffer = Backoff(), self.buffer
        while buffer.is_open:
            if not (room := self._inbox.room(buffer)):
                await self._changed.wait()
                continue
            offset = buffer.next_offset
            try:
                pulled = await self._pull(self.queue, offset, min(room, PULL_COUNT_MAX))
            except ClientError as error:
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
            self._inbox.restart(self.buffer, pulled.next_offset)
        self._inbox.fill(self.buffer, pulled.messages, pulled.next_offset)
        if pulled.messages:
            self._on_fill()
