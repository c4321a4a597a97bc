"""An event as it waits in the outbox's table."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Final, NamedTuple

from qmesh.events.envelopes import DELAY_SECONDS_MAX, Envelope
from qmesh.events.event import Key
from qmesh.events.publishing import delay_seconds, prepare

TABLE: Final = "qmesh_outbox"


class Row(NamedTuple):
    id: int
    type: str
    key: str | None
    body: bytes
    due: float | None
    """When a delayed event may be handled, in seconds since the epoch."""

    @property
    def envelope(self) -> Envelope:
        return Envelope(self.type, bytes(self.body), key=self.key)

    @property
    def delay(self) -> float:
        return 0 if self.due is None else min(max(self.due - time.time(), 0), DELAY_SECONDS_MAX)


def new_row(
    bus: str, event: object, delay: float | timedelta, key: Key | None, headers: Mapping[str, str] | None
) -> tuple[str, dict[str, Any]]:
    """The event's id, and the columns to insert."""
    event_id, envelope = prepare(event, key, headers)
    due = time.time() + seconds if (seconds := delay_seconds(delay)) else None
    return event_id, {"bus": bus, "type": envelope.type, "key": envelope.key, "body": envelope.body, "due": due}
