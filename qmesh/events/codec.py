"""Events to JSON and back. Which class to build is the handler's choice, never the message's.

{"type": "like", "id": "9f1c…", "time": "2030-01-02T03:04:05.678901Z", "actor": 1, "owner": 2, "data": {"post": 7}}

`key` and `headers` are there only if the event has them.
"""

import dataclasses
import enum
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from datetime import datetime
from types import NoneType
from typing import Annotated, Any

import attrs
import msgspec

from qmesh.events import models
from qmesh.events.errors import InvalidEvent, UndecodableEvent
from qmesh.events.event import EVENT_CLASSES, Event, EventType, is_event_class, type_name

EVENT_BYTES_MAX = 2**20
NESTING_MAX = 64


class _StoredEvent(msgspec.Struct):
    type: str
    id: str
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    actor: Any = None
    owner: Any = None
    data: msgspec.Raw = msgspec.Raw(b"{}")
    key: str | msgspec.UnsetType | None = msgspec.UNSET
    headers: dict[str, str] | msgspec.UnsetType | None = msgspec.UNSET


class _PlainEvent(_StoredEvent):
    """Is read in one pass, for a handler that takes no class."""

    data: Any = {}


class _StoredKey(msgspec.Struct):
    key: str | None = None


_decode_stored = msgspec.json.Decoder(_StoredEvent).decode
_decode_plain = msgspec.json.Decoder(_PlainEvent).decode
_decode_key = msgspec.json.Decoder(_StoredKey).decode
_encode = msgspec.json.Encoder(enc_hook=models.encode_model).encode


def as_event(published: object) -> Event:
    """The event itself, or one that carries an instance of the user's own class as its data."""
    if isinstance(published, Event):
        return published
    if not is_event_class(type(published)):
        raise InvalidEvent(f"cannot publish {published!r:.100}: pass an Event, or an instance of {EVENT_CLASSES}")
    actor, owner = getattr(published, "actor", None), getattr(published, "owner", None)
    return Event(type_name(type(published)), actor, owner, published, key=getattr(published, "event_key", None))


def encode(event: Event) -> bytes:
    name = type_name(event.type)
    if not isinstance(event.id, str):
        raise InvalidEvent(f"id is of type {type(event.id).__name__}: give a string")
    if not isinstance(event.time, datetime) or event.time.utcoffset() is None:
        raise InvalidEvent("time must be a datetime with a time zone, such as datetime.now(UTC)")
    _check(event.data, "data", NESTING_MAX)
    if not _are_simple((event.actor, event.owner, event.id)):
        for field in "actor", "owner", "id":
            _check(getattr(event, field), field, NESTING_MAX)
    data = _encode(event.data)
    stored = _StoredEvent(name, event.id, event.time, event.actor, event.owner, msgspec.Raw(data))
    if event.key is not None:
        stored.key = event.key
    if event.headers:
        stored.headers = checked_headers(event.headers)
    body = _encode(stored)
    if len(body) > EVENT_BYTES_MAX:
        raise InvalidEvent(
            f"the event takes {len(body):,} bytes and the limit is {EVENT_BYTES_MAX:,}: "
            "store the data elsewhere and publish its key"
        )
    if type(event.data) is not dict and is_event_class(type(event.data)) and not models.is_model(type(event.data)):
        _check_readable(data, type(event.data))
    return body


def decode(body: bytes, event_type: EventType | None = None) -> Event:
    """The event as a handler of `event_type` sees it: with its enum member as the type, or its class as the data."""
    try:
        if isinstance(event_type, type):
            stored = _decode_stored(body)
            data: Any = msgspec.json.decode(stored.data, type=event_type, dec_hook=models.decode_model)
        else:
            stored = _decode_plain(body)
            data = stored.data
        kind = event_type if type(event_type) is not str and isinstance(event_type, enum.Enum) else stored.type
        key, headers = None if stored.key is msgspec.UNSET else stored.key, stored.headers or {}
        return Event(kind, stored.actor, stored.owner, data, id=stored.id, time=stored.time, key=key, headers=headers)
    except Exception as error:  # The user's validators run here, and may raise anything.
        wanted = event_type.__name__ if isinstance(event_type, type) else "an event"
        raise UndecodableEvent(f"cannot read this as {wanted}: {error}") from error


def key_of(body: bytes) -> str | None:
    """An encoded event's key. It is None too if the body is no event."""
    try:
        return _decode_key(body).key
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def checked_headers(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping) or not all(isinstance(text, str) for pair in headers.items() for text in pair):
        raise InvalidEvent(f"headers is {headers!r:.100}: give a dict whose names and values are strings")
    _check(checked := dict(headers), "headers", NESTING_MAX)
    return checked


def _check(value: Any, path: str, depth: int) -> None:
    """Raise an error that names the field that JSON cannot carry. The encoder names none, and turns NaN into null."""
    if depth and type(value) is dict and _are_simple(value.values()) and _are_simple(value, kinds=()):
        return  # Most data is such a flat dict, and its paths would cost more to spell than it does to encode.
    if _are_simple((value,)):
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidEvent(f"{path} is {value}, which JSON cannot carry: use None or a string")
    if not depth:
        raise InvalidEvent(f"{path:.100}… contains itself or is nested over {NESTING_MAX} deep: flatten it")
    if models.is_model(type(value)):
        value = models.plain_values(value, path)
    for part, part_path in _parts(value, path):
        _check(part, part_path, depth - 1)


def _are_simple(values: Iterable[object], kinds: Container[type] = (int, bool, NoneType)) -> bool:
    """Whether each is ASCII text or of one of these kinds."""
    for value in values:  # noqa: SIM110
        if not (value.isascii() if type(value) is str else type(value) in kinds):
            return False
    return True


def _parts(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    if isinstance(value, dict):
        for key, part in value.items():
            if not (type(key) is str and key.isascii()):
                _check_encodable({key: None}, f"the key {key!r:.100} in {path}")
            yield part, f"{path}[{key!r:.100}]"
    elif isinstance(value, list | tuple | set | frozenset):
        for index, part in enumerate(value):
            yield part, f"{path}[{index}]"
    elif attrs.has(type(value)):
        for name, part in attrs.asdict(value, recurse=False).items():
            if name.startswith("_"):
                raise InvalidEvent(f"{path}.{name} is private, and would be left out: drop the underscore")
            yield part, f"{path}.{name}"
    elif dataclasses.is_dataclass(type(value)):
        for field in dataclasses.fields(value):
            yield getattr(value, field.name), f"{path}.{field.name}"
    elif isinstance(value, msgspec.Struct):
        for name, part in msgspec.structs.asdict(value).items():
            if part is not msgspec.UNSET:
                yield part, f"{path}.{name}"
    else:
        _check_encodable(value, f"{path}, of type {type(value).__name__},")


def _check_encodable(value: object, what: str) -> None:
    try:
        msgspec.json.encode(value)
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        raise InvalidEvent(f"{what} cannot be written as JSON ({error}): pass an id or plain values") from None


def _check_readable(data: bytes, event_class: type) -> None:
    try:
        msgspec.json.decode(data, type=event_class, dec_hook=models.decode_model)
    except (msgspec.ValidationError, TypeError, NameError) as error:
        raise InvalidEvent(
            f"a handler could not read this {event_class.__name__} back ({error}): fix the value or its annotation"
        ) from None
