"""Where a consumer's progress is kept: on the brokers for a group that shares the queues, or else by the consumer."""

from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
from twisted.internet.defer import DeferredLock

from qmesh import platforms
from qmesh.client.errors import ClientError, ConfigurationError
from qmesh.client.rocketmq.brokers import Brokers
from qmesh.client.rocketmq.consumer_config import ConsumerConfig
from qmesh.net import ChannelFuture
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue


class OffsetAtTime(NamedTuple):
    """The offset that a queue had reached by some time, which shows later whether its broker has lost data."""

    time_ms: int = 0
    offset: int = 0


class _SavedOffset(msgspec.Struct, array_like=True, frozen=True):
    queue: MessageQueue
    offset: int
    mark: OffsetAtTime = OffsetAtTime()


class OffsetStore(Protocol):
    async def load(self, queue: MessageQueue) -> int | None: ...

    def mark_of(self, queue: MessageQueue) -> OffsetAtTime | None: ...

    async def save(self, queue: MessageQueue, offset: int, mark: OffsetAtTime) -> None: ...


class BrokerOffsets:
    def __init__(self, brokers: Brokers, config: ConsumerConfig) -> None:
        self._brokers = brokers
        self._group = config.group
        self._starts_first = config.start_from == "first"

    async def load(self, queue: MessageQueue) -> int | None:
        return await self._brokers.committed_offset(self._group, queue, zero_will_do=self._starts_first)

    def mark_of(self, queue: MessageQueue) -> OffsetAtTime | None:
        """None, since a broker that loses messages loses the offsets past them too."""
        return None

    async def save(self, queue: MessageQueue, offset: int, mark: OffsetAtTime) -> None:
        await self._brokers.commit_offset(self._group, queue, offset)


class LocalOffsets:
    """A broadcast consumer's offsets, in memory and, given a path, in a JSON file. Building one reads the file."""

    def __init__(self, path: Path | None) -> None:
        self.offsets: dict[MessageQueue, int] = {}
        self._marks: dict[MessageQueue, OffsetAtTime] = {}
        self._path = path
        self._written: list[_SavedOffset] = []
        self._writing = DeferredLock()
        if path is not None:
            try:
                rows = msgspec.json.decode(path.read_bytes(), type=list[_SavedOffset]) if path.exists() else []
                self._write(path, rows)
            except (OSError, msgspec.DecodeError, ClientError) as error:
                raise ConfigurationError(f"the offsets file {path} can't be used: {error}") from None
            for row in rows:
                self.offsets[row.queue], self._marks[row.queue] = row.offset, row.mark

    async def load(self, queue: MessageQueue) -> int | None:
        return self.offsets.get(queue)

    def mark_of(self, queue: MessageQueue) -> OffsetAtTime | None:
        return self._marks.get(queue)

    async def save(self, queue: MessageQueue, offset: int, mark: OffsetAtTime) -> None:
        self.offsets[queue], self._marks[queue] = offset, mark
        if self._path is not None:
            async with self._writing:
                rows = [_SavedOffset(each, saved, self._marks[each]) for each, saved in self.offsets.items()]
                if rows != self._written:
                    await ChannelFuture.in_thread("qmesh-client-offsets", self._write, self._path, rows)

    def _write(self, path: Path, rows: list[_SavedOffset]) -> None:
        draft = path.with_name(f"{path.name}.new")
        try:
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(rows))
                file.flush()
                platforms.sync_file(file.fileno())
            platforms.retry_while_in_use(lambda: draft.replace(path))
        except OSError as error:
            raise ClientError(f"offsets could not be saved: {error}") from None
        self._written = rows
