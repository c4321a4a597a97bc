"""Turns what a user publishes into an envelope, for the bus and its outboxes alike."""

from collections.abc import Mapping
from datetime import timedelta

import attrs

from qmesh import telemetry
from qmesh.events import codec
from qmesh.events.envelopes import DELAY_SECONDS_MAX, Envelope
from qmesh.events.errors import InvalidEvent
from qmesh.events.event import Key, type_name


def prepare(published: object, key: Key | None, headers: Mapping[str, str] | None) -> tuple[str, Envelope]:
    """The event's id and its envelope. `key` replaces the event's own, and `headers` are added to its own."""
    event = codec.as_event(published)
    if key is not None:
        event = attrs.evolve(event, key=key)
    if headers is not None:
        event = attrs.evolve(event, headers=codec.checked_headers(event.headers) | codec.checked_headers(headers))
    if telemetry.has_context() and (context := telemetry.context_headers(codec.checked_headers(event.headers))):
        event = attrs.evolve(event, headers={**event.headers, **context})
    return event.id, Envelope(type_name(event.type), codec.encode(event), key=event.key)


def delay_seconds(delay: float | timedelta) -> float:
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if not isinstance(seconds, (int, float)) or not 0 <= seconds <= DELAY_SECONDS_MAX:
        raise InvalidEvent(f"delay is {delay!r}: give seconds or a timedelta, from 0 to 3 days")
    return seconds
