"""For `twistd qmesh-worker app.worker:bus`, which relays the outbox and runs the handlers."""

from app import handlers
from app.events import bus

__all__ = ["bus", "handlers"]
