"""Where did my message go? Publishing keeps no index of keys, so this searches the log, newest first."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Final
from zlib import crc32

import attrs

from qmesh.broker.broker import Broker
from qmesh.broker.deferreds import in_background, synced
from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.inspection.access_scope import AccessScope
from qmesh.broker.inspection.dead_letters import describe_death, last_death
from qmesh.broker.inspection.pages import SEARCH_BYTES_MAX, Paging, View, from_cursor, to_cursor
from qmesh.broker.inspection.places import MARKS_MAX, Copy, Places
from qmesh.broker.inspection.views import Viewer
from qmesh.broker.messages.codecs import NeutralMessage
from qmesh.broker.messages.message import Message
from qmesh.broker.runtime.timers import unwrap
from qmesh.broker.store.history import Stored
from qmesh.broker.topics.codec import KEYS, ORIGIN_MESSAGE_ID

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
                items.append(copy.view | {"places": found})
            else:
                search.viewer.room += 1
    cursor = to_cursor(search.position, *places.marks) if search.position else None
    remaining_bytes = await in_background(broker, broker.store.history.bytes_before, search.position)
    whole_since_ms = await in_background(broker, _whole_since_ms, broker, end, broker.scheduler.now_ms())
    return Trace(items, cursor, search.searched_bytes, remaining_bytes, whole_since_ms)


class _Search:
    """Finds the copies that have the key."""

    def __init__(self, broker: Broker, key: str, paging: Paging, position: int) -> None:
        self._history = broker.store.history
        self._timers_id = broker.timers.stream.id
        self._key = key
        self._named_position = broker.topics.codec.position_of(key)
        self._needles = [key.encode()]
        if self._named_position is not None:
            self._needles.append(self._named_position.to_bytes(8, "little"))
        with suppress(ValueError):  # AMQP 0-10 and 1.0 carry these as 16 bytes
            self._needles.append(uuid.UUID(key).bytes)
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
            found, self._resume, size = self._history.before(self.position, self._needles)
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
        is_delayed = stored.targets[0][0] == self._timers_id
        destination, message = unwrap(stored.message) if is_delayed else (None, stored.message)
        decoded = self.viewer.decode(message)
        neutral = decoded if isinstance(decoded, NeutralMessage) else NeutralMessage(body=b"")
        death = last_death(neutral)
        if (matched := self._match(message, neutral, death)) is None:
            return None
        view = self.viewer.view(message, decoded) | {"matched": matched, "death": death and describe_death(death)}
        if is_delayed:
            view["stored_ms"] = None
        fingerprint = crc32(neutral.body, crc32(repr((neutral.message_id, neutral.correlation_id)).encode()))
        return Copy(stored, destination, view, neutral.exchange, death["queue"] if death else None, fingerprint)

    def _match(self, message: Message, neutral: NeutralMessage, death: View | None) -> str | None:
        key, earlier_keys = self._key, death and death.get("routing-keys")
        matches = {
            "offset_id": message.position == self._named_position,
            "message_id": key == neutral.message_id,
            "correlation_id": key == neutral.correlation_id,
            "key": key in _keys_of(neutral),
            "routing_key": key in (neutral.routing_key, *neutral.extra_keys)
            or (isinstance(earlier_keys, list) and key in earlier_keys),
        }
        return next((name for name, is_match in matches.items() if is_match), None)


def _keys_of(message: NeutralMessage) -> list[str]:
    """The keys that its producer gave it, and the offset id of the message that it is a retry of."""
    values = (message.headers.get(name) for name in (KEYS, ORIGIN_MESSAGE_ID))
    return [key for value in values if isinstance(value, str) for key in value.split()]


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
