"""Tracks the messages that a connection has published, so that its `no-local` consumers can skip them."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import TypeVar

from qmesh.broker import Message

T = TypeVar("T")


class OwnMessages:
    """Recognises a connection's latest messages by their log positions, for `no-local`."""

    COUNT_MAX = 100_000

    def __init__(self) -> None:
        self._positions = array("q")
        self._expected: list[Message] = []

    def watch(self, publishes: Iterable[tuple[T, Message]]) -> Iterator[tuple[T, Message]]:
        """Note each message just before it is published, since a consumer may be offered it at once."""
        for publish in publishes:
            self._expected.append(publish[1])
            yield publish

    def __enter__(self) -> None:
        """Goes around the `publish_many` of the watched messages."""

    def __exit__(self, *_: object) -> None:
        self._note_positions()

    def __contains__(self, message: Message) -> bool:
        self._note_positions()
        after = bisect_right(self._positions, message.position)
        return after > 0 and self._positions[after - 1] == message.position

    def _note_positions(self) -> None:
        if self._expected:
            self._positions.extend(sorted([each.position for each in self._expected if each.position]))
            self._expected.clear()
            if len(self._positions) >= 2 * self.COUNT_MAX:
                del self._positions[: -self.COUNT_MAX]
