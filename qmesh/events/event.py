"""Events, and the names of their types."""

import dataclasses
import enum
import functools
import os
import random
import re
import time
from datetime import UTC, datetime
from typing import Any, TypeAlias

import attrs

from qmesh.events.errors import InvalidEvent

EventType: TypeAlias = str | enum.Enum | type
"""A name, an enum member, or an attrs class or dataclass whose instances are published."""

# A name serves unchanged as a RocketMQ tag and as part of a Redis key.
NAME = re.compile(r"[\w.:/-]{1,200}")
NAME_RULE = "1 to 200 letters, digits and _ . : / -"

_random = random.Random()


def _new_id() -> str:
    """An id that is unique even after a fork. `uuid4` would release the GIL, which breaks up batches of sends."""
    return f"{time.time_ns():016x}{_random.getrandbits(64) ^ os.getpid():016x}"


@attrs.frozen
class Event:
    """Something that happened: `actor` did `type` to a thing that belongs to `owner`."""

    type: str | enum.Enum
    actor: Any = None
    owner: Any = None
    data: Any = attrs.Factory(dict)
    id: str = attrs.field(factory=_new_id, kw_only=True)
    time: datetime = attrs.field(factory=functools.partial(datetime.now, UTC), kw_only=True)


def is_event_class(candidate: object) -> bool:
    if not isinstance(candidate, type) or issubclass(candidate, Event):
        return False
    return attrs.has(candidate) or dataclasses.is_dataclass(candidate)


def type_name(event_type: object) -> str:
    """The name that an event type has in JSON."""
    if is_event_class(event_type):
        assert isinstance(event_type, type)
        # Not inherited, or a subclass would pass for its parent. On a slotted class, a field of that name is no name.
        declared = vars(event_type).get("event_type")
        event_type = declared if isinstance(declared, str | enum.Enum) else event_type.__name__
    if isinstance(event_type, enum.Enum):
        event_type = event_type.value if isinstance(event_type.value, str) else event_type.name
    if not isinstance(event_type, str):
        raise InvalidEvent(
            f"{event_type!r:.100} is not an event type: use a string, an enum member, an attrs class or a dataclass"
        )
    if not NAME.fullmatch(event_type):
        raise InvalidEvent(f"{event_type!r:.100} cannot name an event type: use {NAME_RULE}")
    return event_type
