"""The event bus: publish what happened now, and let handlers act on it later, in this process or another."""

from qmesh.events.bus import EventBus
from qmesh.events.envelopes import DeadLetter
from qmesh.events.errors import BackendError, DrainTimeout, EventBusError, HandlerError, InvalidEvent, UndecodableEvent
from qmesh.events.event import Event
from qmesh.events.interfaces import IEventHandler
from qmesh.events.runners import current_event
from qmesh.handler_errors import Reject, Retry

__all__ = [
    "BackendError",
    "DeadLetter",
    "DrainTimeout",
    "Event",
    "EventBus",
    "EventBusError",
    "HandlerError",
    "IEventHandler",
    "InvalidEvent",
    "Reject",
    "Retry",
    "UndecodableEvent",
    "current_event",
]
