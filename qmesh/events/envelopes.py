"""The values that pass between the bus and a back end, which never looks inside an event."""

from datetime import datetime
from typing import Any

import attrs

from qmesh.events import codec
from qmesh.events.event import Event

DELAY_SECONDS_MAX = 3 * 24 * 3600  # The longest timer that Apache RocketMQ accepts.


@attrs.frozen(order=True)
class Subscription:
    """One handler's interest in one event type, which is the unit of progress.

    Were progress kept per handler, a worker of the old release would step over the type that the new release adds.
    """

    handler: str
    type: str


@attrs.frozen
class Envelope:
    """An encoded event, for every handler of its type or, as a retry or a replay, for one."""

    type: str
    body: bytes
    handler: str | None = None
    failures: int = 0


@attrs.define
class Delivery:
    """An event that a consumer has lent to its handler. `receipt` is the consumer's own.

    It has a `suspect_key`, the same in every worker, if a worker may have died while it held the event.
    """

    type: str
    body: bytes
    failures: int
    receipt: Any
    suspect_key: str | None = None


@attrs.frozen
class DeadLetter:
    """An event that `handler` gave up on at `time`, with the traceback of its last attempt."""

    id: str
    handler: str
    type: str
    attempts: int
    time: datetime
    error: str
    body: bytes = attrs.field(repr=False)

    @property
    def event(self) -> Event:
        """The decoded body. Raises `UndecodableEvent` if the body is no event."""
        return codec.decode(self.body)
