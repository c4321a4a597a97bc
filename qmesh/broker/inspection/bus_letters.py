"""An event bus's dead letters, which it keeps in one topic among tombstones and notes, by handler and event type."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import Final

import msgspec

from qmesh import bus_names
from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, result_of
from qmesh.broker.errors import BrokerError
from qmesh.broker.inspection.pages import READ_BYTES
from qmesh.broker.messages.message import Message
from qmesh.broker.store import Entry
from qmesh.broker.topics.topic import TopicPartition

TAGS: Final = "TAGS"
_READ_COUNT: Final = 256


class About(msgspec.Struct):
    handler: bus_names.Name
    type: bus_names.Name
    attempts: int
    error: str


def about(broker: Broker, letter: Message) -> About:
    return msgspec.json.decode(broker.topics.codec.properties(letter).get(bus_names.ABOUT, ""), type=About)


class LetterIndex:
    """The offsets of the letters in one partition, at eight bytes each. It reads every message once, when asked to."""

    def __init__(self, broker: Broker, partition: TopicPartition) -> None:
        self._broker = broker
        self.partition = partition
        self._offsets: dict[tuple[str, str], array[int]] = {}  # By handler and type.
        self._read_to = 0

    async def catch_up(self) -> None:
        partition, end = self.partition, self.partition.end
        while not partition.deleted and (start := partition.next_live(self._read_to)) < end:
            entries: list[Entry] = await result_of(partition.read, start, _READ_COUNT, READ_BYTES)
            for offset, meaning in await in_background(self._broker, self._interpret, entries):
                if offset < self._read_to:
                    continue  # Another request has read it meanwhile.
                self._read_to = offset + 1
                if isinstance(meaning, About):
                    self._offsets.setdefault((meaning.handler, meaning.type), array("q")).append(offset)
                elif meaning is not None:
                    self.forget(meaning)
        for subscription, offsets in list(self._offsets.items()):
            del offsets[: bisect_left(offsets, partition.first)]
            if not offsets:
                del self._offsets[subscription]

    def _interpret(self, entries: list[Entry]) -> list[tuple[int, About | int | None]]:
        return [(offset, self._meaning(message)) for offset, message in entries]

    def _meaning(self, message: Message) -> About | int | None:
        """What a letter is about, or the offset that a tombstone removes. Anyone who may write can send others."""
        broker = self._broker
        try:
            tag = message.format == broker.topics.format and broker.topics.codec.properties(message).get(TAGS)
            if tag == bus_names.TOMBSTONE:
                return int(broker.codecs.decode(message).body)
            return about(broker, message) if tag == bus_names.LETTER else None
        except (BrokerError, ValueError, msgspec.DecodeError):
            return None

    def forget(self, offset: int) -> None:
        for offsets in self._offsets.values():
            if (index := bisect_left(offsets, offset)) < len(offsets) and offsets[index] == offset:
                del offsets[index]
                return

    def counts(self) -> Iterator[tuple[str, str, int]]:
        """Each handler and type that has letters, with their number."""
        for (handler, event_type), offsets in self._offsets.items():
            if count := len(offsets) - bisect_left(offsets, self._first):
                yield handler, event_type, count

    def offsets(self, handler: str, start: int, count: int) -> list[int]:
        """Those of a handler's first letters, from `start` on."""
        found: list[int] = []
        for (name, _), offsets in self._offsets.items():
            if name == handler:
                index = bisect_left(offsets, max(start, self._first))
                found += offsets[index : index + count]
        return sorted(found)[:count]

    @property
    def _first(self) -> int:
        """A bus lists from the offset of the group that has the topic's name."""
        topic = self.partition.topic
        return max(self.partition.first, topic.committed(topic.name, self.partition.index) or 0)
