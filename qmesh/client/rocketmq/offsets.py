"""Where a consumer's progress is kept: on the brokers for a group that shares the queues, or else by the consumer."""

import os
from pathlib import Path

import msgspec
from twisted.internet.defer import DeferredLock

from qmesh.client.errors import ClientError, ConfigurationError
from qmesh.client.rocketmq.brokers import Brokers
from qmesh.client.rocketmq.consumer_config import ConsumerConfig
from qmesh.net import ChannelFuture
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue


class BrokerOffsets:
    def __init__(self, brokers: Brokers, config: ConsumerConfig) -> None:
        self._brokers = brokers
        self._group = config.group
        self._starts_first = config.start_from == "first"

    async def load(self, queue: MessageQueue) -> int | None:
        return await self._brokers.committed_offset(self._group, queue, zero_will_do=self._starts_first)

    async def save(self, queue: MessageQueue, offset: int) -> None:
        await self._brokers.commit_offset(self._group, queue, offset)


class LocalOffsets:
    """A broadcast consumer's offsets, in memory and, given a path, in a JSON file. Building one reads the file."""

    def __init__(self, path: Path | None) -> None:
        self.offsets: dict[MessageQueue, int] = {}
        self._path = path
        self._written: dict[MessageQueue, int] = {}
        self._writing = DeferredLock()
        if path is not None:
            try:
                if path.exists():
                    self.offsets = dict(msgspec.json.decode(path.read_bytes(), type=list[tuple[MessageQueue, int]]))
                self._write(path, dict(self.offsets))
            except (OSError, msgspec.DecodeError, ClientError) as error:
                raise ConfigurationError(f"the offsets file {path} can't be used: {error}") from None

    async def load(self, queue: MessageQueue) -> int | None:
        return self.offsets.get(queue)

    async def save(self, queue: MessageQueue, offset: int) -> None:
        self.offsets[queue] = offset
        async with self._writing:
            if self._path is not None and self._written.get(queue) != self.offsets[queue]:
                await ChannelFuture.in_thread("qmesh-client-offsets", self._write, self._path, dict(self.offsets))

    def _write(self, path: Path, offsets: dict[MessageQueue, int]) -> None:
        draft = path.with_name(f"{path.name}.new")
        try:
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(list(offsets.items())))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            raise ClientError(f"offsets could not be saved: {error}") from None
        self._written = offsets


OffsetStore = BrokerOffsets | LocalOffsets
