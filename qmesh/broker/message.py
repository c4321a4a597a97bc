"""A message as the core sees it: an opaque payload, and the few facts that queues need."""

from enum import IntEnum

import msgspec

NO_TTL = -1


class Format(IntEnum):
    """How a payload is encoded. The numbers are stored on disk."""

    AMQP_0_9_1 = 1
    AMQP_0_10 = 2
    AMQP_1_0 = 3
    ROCKETMQ = 4


class Message(msgspec.Struct, gc=False):
    """Belongs to the core once published: the store fills in `time_ms` and `position`."""

    format: int
    payload: bytes
    """Everything its protocol needs to deliver it. Never empty."""
    body_bytes: int
    ttl_ms: int = NO_TTL
    priority: int = 0
    time_ms: int = 0
    """When it was stored or, in the timers' stream, when it is due."""
    position: int = 0
    """Its name in the log: unique in this broker, and unchanged by restarts and compaction."""
