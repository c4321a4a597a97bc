"""Offsets: a queue's bounds, what groups have stored, and resetting that."""

from collections.abc import Callable, Mapping
from typing import Final

from qmesh.broker import Broker, Partition
from qmesh.broker.deferreds import result_of, synced
from qmesh.protocols.rocketmq.server.catalog import Catalog
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.holds import Holds
from qmesh.protocols.rocketmq.server.members import Members
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.settings import RocketMQSettings
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command

_SAVE_WITHIN_MS: Final = 200


class Offsets:
    """A live group learns of a reset at its next pull. Until then its commits are stale, and are ignored."""

    def __init__(self, broker: Broker, settings: RocketMQSettings, catalog: Catalog, members: Members) -> None:
        self._broker = broker
        self._broker_name = settings.broker_name
        self._catalog = catalog
        self._members = members
        self.holds = Holds(broker, members)
        self._unsaved: dict[tuple[str, Partition], int] = {}
        self.resets: dict[tuple[str, Partition], int] = {}
        self.on_reset: Callable[[], None] = lambda: None
        self.handlers: Handlers = {
            Request.QUERY_CONSUMER_OFFSET: self._query,
            Request.UPDATE_CONSUMER_OFFSET: self._update,
            Request.GET_MIN_OFFSET: self._bound,
            Request.GET_MAX_OFFSET: self._bound,
            Request.SEARCH_OFFSET_BY_TIMESTAMP: self._search,
            Request.INVOKE_BROKER_TO_RESET_OFFSET: self._reset,
        }

    def commit(self, group: str, partition: Partition, offset: int) -> None:
        """It waits for the next `save`. Most come with a pull, and a sync for each would cost more than the pull."""
        self.follow_filter(group, partition)
        # An offset past the end is from before the topic was made anew, and storing it would skip messages.
        is_current = 0 <= offset <= partition.end and not self._awaits_reset(group, partition)
        if is_current and not self.holds.absorb(group, partition, offset):
            if not self._unsaved:
                self._broker.scheduler.call_later(_SAVE_WITHIN_MS, self.save)
            self._unsaved[group, partition] = offset

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        for (group, partition), offset in unsaved.items():
            if not partition.topic.deleted:
                partition.topic.commit(group, partition.index, offset)

    def reset(self, group: str, offsets: Mapping[Partition, int]) -> None:
        self.save()
        for partition, offset in offsets.items():
            partition.topic.commit(group, partition.index, offset)
            self.holds.release(group, partition)
            if group in self._members.consumer_groups:
                self.resets[group, partition] = offset
        self.on_reset()

    def forget_group(self, group: str) -> None:
        self.save()
        self.holds.release_group(group)
        for topic in self._broker.topics:
            topic.forget_group(group)

    def follow_filter(self, group: str, partition: Partition) -> None:
        """A filter that has stood by and now takes over resets the group to the place that was kept for it."""
        if self.holds.hand_over(group, partition):
            self.resets[group, partition] = self.position(group, partition) or 0

    def sweep(self) -> None:
        self.holds.sweep()
        self.resets = {
            (group, partition): offset
            for (group, partition), offset in self.resets.items()
            if self._awaits_reset(group, partition) and not partition.topic.deleted
        }

    def _awaits_reset(self, group: str, partition: Partition) -> bool:
        return (group, partition) in self.resets and group in self._members.consumer_groups

    def position(self, group: str, partition: Partition) -> int | None:
        self.save()
        self.follow_filter(group, partition)
        offset = self.holds.position(group, partition)
        return partition.topic.committed(group, partition.index) if offset is None else offset

    def _find(self, request: Command) -> Partition | None:
        return self._catalog.partition(request.text("topic"), request.integer("queueId"))

    def _query(self, connection: Connection, request: Command) -> Command:
        """As upstream, a new group starts at 0 while the queue still has its first message.

        Otherwise a consumer that starts together with its topic would miss the first sends.
        """
        group, partition = request.text("consumerGroup"), self._find(request)
        offset = self.position(group, partition) if partition else None
        if offset is None and request.boolean("setZeroIfNotFound", True) and not (partition and partition.first):
            offset = 0
        if offset is None:
            raise Refusal(Response.QUERY_NOT_FOUND, f"the group {quoted(group)} has stored no offset for this queue")
        return request.reply(fields={"offset": str(offset)})

    async def _update(self, connection: Connection, request: Command) -> Command:
        partition = self._catalog.topic(request.text("topic")).partition(request.integer("queueId"))
        offset = request.integer("commitOffset")
        self.commit(self._catalog.group(request.text("consumerGroup")).group_name, partition, offset)
        self.save()
        if not request.is_oneway:
            await synced(self._broker)
        return request.reply()

    def _bound(self, connection: Connection, request: Command) -> Command:
        partition = self._find(request)
        first, end = (partition.first, partition.end) if partition else (0, 0)
        return request.reply(fields={"offset": str(first if request.code == Request.GET_MIN_OFFSET else end)})

    async def _search(self, connection: Connection, request: Command) -> Command:
        partition, time_ms = self._find(request), request.integer("timestamp")
        if partition is None:
            offset = 0
        elif request.fields.get("boundaryType", "").upper() == "UPPER":
            offset = max(await result_of(partition.offset_at, time_ms + 1) - 1, partition.first)
        else:
            offset = await result_of(partition.offset_at, time_ms)
        return request.reply(fields={"offset": str(offset)})

    async def _reset(self, connection: Connection, request: Command) -> Command:
        topic, group = self._catalog.topic(request.text("topic")), request.text("group")
        if group not in self._catalog.groups:
            raise Refusal(Response.SUBSCRIPTION_GROUP_NOT_EXIST, f"the group {quoted(group)} does not exist")
        queue_id = request.integer("queueId", -1)
        partitions = [topic.partition(queue_id)] if queue_id >= 0 else list(topic.partitions)
        offsets = {partition: await self._reset_target(request, partition) for partition in partitions}
        if queue_id < 0 and not request.boolean("isForce"):
            for partition, offset in offsets.items():
                if (stored := self.position(group, partition)) is not None:
                    offsets[partition] = min(offset, stored)
        self.reset(group, offsets)
        await synced(self._broker)
        table = {MessageQueue(topic.name, self._broker_name, each.index): offset for each, offset in offsets.items()}
        return request.reply(body=encode_body({"offsetTable": table}))

    async def _reset_target(self, request: Command, partition: Partition) -> int:
        offset, time_ms = request.integer("offset", -1), request.integer("timestamp")
        if offset == -1:
            return partition.end if time_ms < 0 else await result_of(partition.offset_at, time_ms)
        if not partition.first <= offset <= partition.end:
            raise Malformed(f"the offset {offset} is outside the queue, which has {partition.first} to {partition.end}")
        return offset
