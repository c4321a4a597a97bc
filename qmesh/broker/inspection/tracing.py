"""Where did my message go? This searches the log, newest first, by way of its key indexes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Final

import attrs

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, synced
from qmesh.broker.errors import NotFoundError, PreconditionFailedError
from qmesh.broker.inspection.access_scope import AccessScope
from qmesh.broker.inspection.dead_letters import describe_death, describe_failure, last_death
from qmesh.broker.inspection.pages import SEARCH_BYTES_MAX, Paging, View, from_cursor, to_cursor
from qmesh.broker.inspection.places import MARKS_MAX, Copy, Places
from qmesh.broker.inspection.views import Decoded, Viewer
from qmesh.broker.messages.codecs import NeutralMessage
from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.timers import Destination, unwrap
from qmesh.broker.store.history import NoRecordError, Query, Stored
from qmesh.broker.topics.codec import ORIGIN_MESSAGE_ID
from qmesh.broker.topics.keys import keys_by_kind, needles_for
from qmesh.topic_names import DEAD_LETTER_PREFIX, owner_of

KEY_BYTES_MAX: Final = 1024
_DECODED_MAX = 20_000  # for one page, since a short key is in many bodies
_DECODED_PER_JOB = 128


@attrs.frozen
class Trace:
    items: list[View]
    cursor: str | None
    searched_bytes: int
    remaining_bytes: int
    whole_since_ms: int | None
    """Settled messages from before then may have left the log. None if nothing has."""


async def trace(broker: Broker, scope: AccessScope, key: str, paging: Paging) -> Trace:
    if not 0 < len(key.encode()) <= KEY_BYTES_MAX:
        raise PreconditionFailedError(f"give a message's key or id, of 1 to {KEY_BYTES_MAX} bytes")
    await synced(broker)
    end = broker.store.synced_position
    position, *marks = from_cursor(paging.cursor, 1, MARKS_MAX) if paging.cursor else [end]
    search, places = _Search(broker, key, paging, min(position, end)), Places(broker, scope, marks)
    items = []
    while search.goes_on:
        for copy in await in_background(broker, search.step):
            if found := places.of(copy):
                items.append(_with_places(broker, copy, found))
            else:
                search.viewer.room += 1
    cursor = to_cursor(search.position, *places.marks) if search.position else None
    remaining_bytes = await in_background(broker, broker.store.history.bytes_before, search.position)
    whole_since_ms = await in_background(broker, _whole_since_ms, broker, end, broker.scheduler.now_ms())
    return Trace(items, cursor, search.searched_bytes, remaining_bytes, whole_since_ms)


async def find_message(broker: Broker, scope: AccessScope, position: int, paging: Paging) -> tuple[View, bytes]:
    """The copy at a position, as a trace shows it, and its whole body. The user must read one of its places."""
    await synced(broker)
    end, viewer = broker.store.synced_position, Viewer(broker.codecs, paging)

    def read() -> tuple[Copy, bytes] | None:
        with suppress(NoRecordError):  # as when the position lies within a record
            stored = next(iter(broker.store.history.after(position, end, [b""]).found), None)
            if stored and stored.message.position == position:
                opened = _Opened.of(broker, viewer, stored)
                return opened.as_copy(broker, viewer, "position"), opened.neutral.body
        return None

    found = await in_background(broker, read) if position < end else None
    if not (found and (places := Places(broker, scope, []).of(found[0]))):
        raise NotFoundError(f"no message that you may read is at {position}: it may have left the log")
    return _with_places(broker, found[0], places), found[1]


def _with_places(broker: Broker, copy: Copy, places: list[View]) -> View:
    """A group's dead letter gets its `death` here, since only its topic says that it is one."""
    group = owner_of(places[0]["name"], DEAD_LETTER_PREFIX) if places[0]["kind"] == "topic" else None
    if group is None or copy.destination is not None:
        return copy.view | {"places": places}
    return copy.view | {"places": places, "death": describe_failure(broker, group, copy.stored.message, copy.view)}


class _Search:
    """Finds the copies that have the key."""

    def __init__(self, broker: Broker, key: str, paging: Paging, position: int) -> None:
        self._broker = broker
        self._history = broker.store.history
        # A pasted id may have spaces around it, and a JMS client shows `ID:` before an id that has none on the wire.
        self._keys = [key, key := key.strip() or key, key := key.removeprefix("ID:") or key]
        self._named_position = broker.topics.codec.position_of(key)
        positions = [] if self._named_position is None else [self._named_position]
        needles = needles_for(key) + [position.to_bytes(8, "little") for position in positions]
        self._query = Query(needles, self._keys, positions)
        self._candidates: Iterator[Stored] | None = None
        self._resume = self._decoded_count = self.searched_bytes = 0
        self.viewer = Viewer(broker.codecs, paging)
        self.position = position

    @property
    def goes_on(self) -> bool:
        is_spent = self.searched_bytes >= SEARCH_BYTES_MAX or self._decoded_count >= _DECODED_MAX
        return bool(self.position and self.viewer.room and not is_spent)

    def step(self) -> list[Copy]:
        """Search one chunk of the log. Call it off the loop."""
        if self._candidates is None:
            found, self._resume, size = self._history.before(self.position, self._query)
            self._candidates = iter(found)
            self.searched_bytes += size
        copies = []
        for stored in self._candidates:
            self.position = stored.message.position
            self._decoded_count += 1
            if copy := self._examine(stored):
                copies.append(copy)
            if not (self.viewer.room and self._decoded_count % _DECODED_PER_JOB):
                return copies
        self.position, self._candidates = self._resume, None
        return copies

    def _examine(self, stored: Stored) -> Copy | None:
        opened = _Opened.of(self._broker, self.viewer, stored)
        if (matched := self._match(opened)) is None:
            return None
        return opened.as_copy(self._broker, self.viewer, matched)

    def _match(self, opened: "_Opened") -> str | None:
        if opened.message.position == self._named_position:
            return "offset_id"
        kinds = keys_by_kind(opened.neutral)
        return next((name for name, values in kinds.items() if any(key in values for key in self._keys)), None)


@attrs.frozen
class _Opened:
    """A stored copy, taken out of its envelope if it is delayed, and decoded. Use it off the loop."""

    stored: Stored
    destination: Destination | None
    message: Message
    decoded: Decoded

    @classmethod
    def of(cls, broker: Broker, viewer: Viewer, stored: Stored) -> "_Opened":
        is_delayed = stored.targets[0][0] == broker.timers.stream.id
        destination, message = unwrap(stored.message) if is_delayed else (None, stored.message)
        return cls(stored, destination, message, viewer.decode(message))

    @property
    def neutral(self) -> NeutralMessage:
        return self.decoded if isinstance(self.decoded, NeutralMessage) else NeutralMessage(body=b"")

    def as_copy(self, broker: Broker, viewer: Viewer, matched: str) -> Copy:
        neutral, death = self.neutral, last_death(self.neutral)
        view = viewer.view(self.message, self.decoded) | {"matched": matched, "death": death and describe_death(death)}
        if self.destination is not None:
            view["stored_ms"] = None
        origin: int | str | None = self.message.origin or None
        if origin is None and isinstance(first := neutral.headers.get(ORIGIN_MESSAGE_ID), str):
            origin = first if first == neutral.message_id else broker.topics.codec.position_of(first)
        died_in = death["queue"] if death else None
        return Copy(self.stored, self.destination, view, neutral.exchange, died_in, neutral.message_id, origin)


def _whole_since_ms(broker: Broker, end: int, now_ms: int) -> int | None:
    """About the time since which compaction has removed nothing, or None if it never has. Call it off the loop."""
    history, timers_id = broker.store.history, broker.timers.stream.id
    if not (position := history.whole_from()):
        return None
    for _ in range(8):
        if position < end:
            found, position, _ = history.after(position, end, [b""])
            for stored in found:
                if stored.targets[0][0] != timers_id:
                    return stored.message.time_ms
    return now_ms
