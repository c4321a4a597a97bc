"""The handlers of event buses: how far behind each is, and its dead letters, which can be listed and replayed."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import suppress

import attrs

from qmesh import bus_names
from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of, synced
from qmesh.broker.errors import BlockedError, NotFoundError
from qmesh.broker.inspection.browsing import offset_and_state
from qmesh.broker.inspection.bus_letters import TAGS, LetterIndex, about
from qmesh.broker.inspection.pages import READ_BYTES, READ_BYTES_MAX, MessagePage, Paging, View, from_cursor, to_cursor
from qmesh.broker.inspection.replay import REPLAY_COUNT_MAX, Replayed
from qmesh.broker.inspection.views import Viewer, jsonable
from qmesh.broker.messages.message import Message
from qmesh.broker.store import Entry
from qmesh.broker.store.errors import StoreError
from qmesh.broker.topics.topic import TopicPartition
from qmesh.bus_names import BusNames

_READ_COUNT = 128


@attrs.define
class BusHandler:
    bus: str
    name: str
    groups: dict[str, str] = attrs.Factory(dict)
    """Its consumer groups, each with the event type whose progress it stores."""
    letters: Counter[str] = attrs.Factory(Counter)
    """The number of its dead letters, by group."""
    lag: int = 0

    @property
    def dead_letters(self) -> int:
        return self.letters.total()

    def add_type(self, event_type: str) -> str:
        self.groups[group := BusNames(self.bus).group(self.name, event_type)] = event_type
        return group

    def describe(self) -> View:
        return {
            "bus": self.bus,
            "name": self.name,
            "types": sorted(self.groups.values()),
            "groups": sorted(self.groups),
            "lag": self.lag,
            "dead_letters": self.dead_letters,
        }


class BusHandlers:
    """Keep one for as long as the broker runs, because it remembers what it has read of the dead letters."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._indexes: dict[TopicPartition, LetterIndex] = {}

    async def all(self) -> list[BusHandler]:
        """Those that a worker has named in a heartbeat, and those that have dead letters."""
        handlers: dict[tuple[str, str], BusHandler] = {}

        def handler_of(bus: str, name: str) -> BusHandler:
            return handlers.setdefault((bus, name), BusHandler(bus, name))

        prefix, groups = bus_names.DEAD_TOPIC_PREFIX, self._broker.groups
        self._indexes = {partition: index for partition, index in self._indexes.items() if not partition.deleted}
        for bus in [topic.name.removeprefix(prefix) for topic in self._broker.topics if topic.name.startswith(prefix)]:
            for index in self._indexes_of(bus):
                with suppress(StoreError, OSError):  # The metrics must outlast a bad disk. A listing tells of it.
                    await index.catch_up()
                for name, event_type, count in index.counts():
                    handler = handler_of(bus, name)
                    handler.letters[handler.add_type(event_type)] += count
        for label in groups.bus_labels.values():
            for event_type in label.types:
                if BusNames(label.bus).group(label.handler, event_type) in groups.settings:  # or else it was retired
                    handler_of(label.bus, label.handler).add_type(event_type)
        for handler in handlers.values():
            handler.lag = self._lag(handler)
        return list(handlers.values())

    async def by_group(self) -> dict[str, View]:
        """What to add to the views of the handlers' consumer groups."""
        return {
            group: {"bus": handler.bus, "handler": handler.name, "dead_letters": handler.letters[group]}
            for handler in await self.all()
            for group in handler.groups
        }

    def _lag(self, handler: BusHandler) -> int:
        """All its groups pass every message, so in each partition only the one that is furthest behind counts."""
        names, broker = BusNames(handler.bus), self._broker
        groups = [group for group in handler.groups if group in broker.groups.settings]
        topics = filter(None, map(broker.topics.get, (names.events_topic, names.later_topic)))
        return sum(max(map(each.lag_of, groups), default=0) for topic in topics for each in topic.partitions)

    def _indexes_of(self, bus: str) -> list[LetterIndex]:
        topic = self._broker.topics.get(BusNames(bus).dead_topic)
        partitions = topic.partitions if topic else []
        return [self._indexes.setdefault(each, LetterIndex(self._broker, each)) for each in partitions]

    async def _read(self, bus: str) -> list[LetterIndex]:
        for index in (indexes := self._indexes_of(bus)):
            await index.catch_up()
        return indexes

    async def _batches(
        self, bus: str, handler: str, start: list[int]
    ) -> AsyncGenerator[tuple[LetterIndex, list[Entry]], None]:
        """A handler's letters, from a partition and an offset on."""
        if not any((each.bus, each.name) == (bus, handler) for each in await self.all()):
            raise NotFoundError(f"the bus {bus!r} has no handler {handler!r}: `qmesh handler list` shows the names")
        first, offset = start
        for index in (await self._read(bus))[first:]:
            while not index.partition.deleted and (offsets := index.offsets(handler, offset, _READ_COUNT)):
                entries = await result_of(self._broker.store.read, index.partition.stream, offsets, READ_BYTES)
                offset = (entries[-1][0] if entries else offsets[0]) + 1
                yield index, entries
            offset = 0

    async def letters(self, bus: str, handler: str, paging: Paging) -> MessagePage:
        viewer, page = Viewer(self._broker.codecs, paging), MessagePage()

        def describe(entries: list[Entry]) -> list[View]:
            return [viewer.view(letter) | {"death": self._death(letter)} for _, letter in entries if viewer.room]

        start = from_cursor(paging.cursor, 2) if paging.cursor else [0, 0]
        async for index, entries in self._batches(bus, handler, start):
            views = await in_background(self._broker, describe, entries)
            for view, (offset, _) in zip(views, entries, strict=False):
                view["headers"].pop(bus_names.ABOUT, None)
                page.items.append(view | offset_and_state(index.partition, offset))
            if len(views) < len(entries):
                page.cursor = to_cursor(index.partition.index, entries[len(views)][0])
                break
        return page

    def _death(self, letter: Message) -> View:
        what = about(self._broker, letter)
        return {
            "kind": "handler",
            "name": what.handler,
            "reason": jsonable(bus_names.reason_of(what.error)),
            "count": what.attempts,
            "time_ms": letter.time_ms,
            "type": what.type,
            "error": jsonable(what.error),
        }

    async def replay_one(self, bus: str, handler: str, position: int) -> Replayed:
        await synced(self._broker)
        indexes = {index.partition.stream: index for index in await self._read(bus)}
        found = await result_of(self._broker.store.locate, position, indexes)
        if found is None or not self._replay(bus, handler, indexes[found[0]], found[1]):
            raise NotFoundError(f"handler {handler!r} has no dead letter at {position}: it may have been replayed")
        return Replayed(1)

    async def replay_all(self, bus: str, handler: str, cursor: str | None) -> Replayed:
        """Replay the letters that were there at the first call, so that it ends even if they all fail again."""
        ceiling, *start = from_cursor(cursor, 3) if cursor else [self._broker.store.position, 0, 0]
        result, read_count, read_bytes = Replayed(), 0, 0
        async for index, entries in self._batches(bus, handler, start):
            for offset, letter in entries:
                here = to_cursor(ceiling, index.partition.index, offset)
                if read_count >= REPLAY_COUNT_MAX or read_bytes >= READ_BYTES_MAX:
                    return attrs.evolve(result, cursor=here)
                read_count, read_bytes = read_count + 1, read_bytes + len(letter.payload)
                try:
                    result.replayed += letter.position < ceiling and self._replay(bus, handler, index, (offset, letter))
                except BlockedError:
                    if not result.replayed:
                        raise
                    return attrs.evolve(result, cursor=here)
            await synced(self._broker)
        return result

    def _replay(self, bus: str, handler: str, index: LetterIndex, entry: Entry) -> bool:
        """Move a letter, in one atomic step, to where only its handler reads it. False if it has gone already."""
        (offset, letter), names, topics = entry, BusNames(bus), self._broker.topics
        if index.offsets(handler, offset, 1) != [offset] or index.partition.deleted:
            return False
        later, properties = topics.find(names.later_topic), topics.codec.properties(letter)
        properties[TAGS] = names.retry_tag(handler, about(self._broker, letter).type)
        del properties[bus_names.ABOUT]
        message = topics.codec.readdress(letter, later.name, properties, 0)
        with self._broker.atomic():
            # An ordered handler's letter lies in its key's partition.
            later.publish(index.partition.index % later.settings.partition_count, message)
            index.partition.remove(offset)
        index.forget(offset)
        return True
