"""Events, and the names of their types."""

import dataclasses
import enum
import functools
import os
import random
import re
import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias

import attrs
import msgspec

from qmesh.bus_names import NAME_PATTERN
from qmesh.events.errors import InvalidEvent
from qmesh.events.models import is_model

EventType: TypeAlias = str | enum.Enum | type
"""A name, an enum member, or an event class: a dataclass, attrs class, msgspec struct or Pydantic model."""
Key: TypeAlias = str | int | uuid.UUID

KEY_LENGTH_MAX = 255

NAME = re.compile(NAME_PATTERN)
EVENT_CLASSES = "a dataclass, an attrs class, a msgspec struct or a Pydantic model"
NAME_RULE = "1 to 200 letters, digits and _ . : / -"

_random = random.Random()


def _new_id() -> str:
    """An id that is unique even after a fork. `uuid4` would release the GIL, which breaks up batches of sends."""
    return f"{time.time_ns():016x}{_random.getrandbits(64) ^ os.getpid():016x}"


def _as_key(key: Key | None) -> str | None:
    if key is None:
        return None
    if not isinstance(key, Key) or len(text := str(key)) > KEY_LENGTH_MAX or not text.isprintable():
        raise InvalidEvent(
            f"{key!r:.100} cannot be a key: use a whole number, a UUID or up to {KEY_LENGTH_MAX} printable characters"
        )
    return text


@attrs.frozen(slots=False)  # A frozen class with slots takes twice as long to build.
class Event:
    """Something that happened: `actor` did `type` to a thing that belongs to `owner`.

    An ordered handler gets the events of one `key` in the order of their publishing.
    """

    type: str | enum.Enum
    actor: Any = None
    owner: Any = None
    data: Any = attrs.Factory(dict)
    id: str = attrs.field(factory=_new_id, kw_only=True)
    time: datetime = attrs.field(factory=functools.partial(datetime.now, UTC), kw_only=True)
    key: str | None = attrs.field(default=None, converter=_as_key, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, hash=False)


def is_event_class(candidate: object) -> bool:
    if not isinstance(candidate, type) or issubclass(candidate, Event):
        return False
    return (
        attrs.has(candidate)
        or dataclasses.is_dataclass(candidate)
        or issubclass(candidate, msgspec.Struct)
        or is_model(candidate)
    )


def type_name(event_type: object) -> str:
    """The name that an event type has in JSON."""
    if type(event_type) is str and NAME.fullmatch(event_type):
        return event_type
    if is_event_class(event_type):
        assert isinstance(event_type, type)
        # Not inherited, or a subclass would pass for its parent. On a slotted class, a field of that name is no name.
        declared = vars(event_type).get("event_type")
        event_type = declared if isinstance(declared, str | enum.Enum) else event_type.__name__
    if isinstance(event_type, enum.Enum):
        event_type = event_type.value if isinstance(event_type.value, str) else event_type.name
    if not isinstance(event_type, str):
        raise InvalidEvent(
            f"{event_type!r:.100} is not an event type: use a string, an enum member, or {EVENT_CLASSES}"
        )
    if not NAME.fullmatch(event_type):
        raise InvalidEvent(f"{event_type!r:.100} cannot name an event type: use {NAME_RULE}")
    return event_type
