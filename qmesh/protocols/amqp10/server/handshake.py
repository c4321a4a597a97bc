"""The terms of a connection: who the client is, its virtual host, and its limits."""

import platform

from qmesh import __version__
from qmesh.broker import Broker, User, VirtualHost
from qmesh.protocols.amqp import sasl
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition
from qmesh.protocols.amqp10.wire.frames import FRAME_BYTES_MAX, FRAME_BYTES_MIN
from qmesh.protocols.amqp10.wire.performatives import Open, SaslMechanisms
from qmesh.protocols.amqp10.wire.values import Symbol

CHANNEL_MAX = 2047
IDLE_SECONDS = 60
"""What clients are told. They are dropped after twice that, as 2.4.5 advises."""
CLIENT_IDLE_MS_MIN = 100

MECHANISMS = SaslMechanisms(sasl.MECHANISMS)
OPEN = Open(
    container_id="qmesh",
    max_frame_size=FRAME_BYTES_MAX,
    channel_max=CHANNEL_MAX,
    idle_time_out=IDLE_SECONDS * 1000,
    offered_capabilities=("ANONYMOUS-RELAY",),
    properties={
        Symbol("product"): "qmesh",
        Symbol("version"): __version__,
        Symbol("platform"): f"Python {platform.python_version()}",
    },
)
_HOST_PREFIX = "vhost:"


class Handshake:
    user: User
    host: VirtualHost

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.is_complete = False
        self.channel_max = CHANNEL_MAX
        self.frame_bytes_max = FRAME_BYTES_MIN
        """For the frames that we send."""

    def open(self, request: Open) -> None:
        if request.max_frame_size < FRAME_BYTES_MIN:
            raise AmqpError(Condition.INVALID_FIELD, f"max-frame-size must be at least {FRAME_BYTES_MIN}")
        if 0 < request.idle_time_out < CLIENT_IDLE_MS_MIN:
            raise AmqpError(Condition.INVALID_FIELD, f"idle-time-out must be 0, or at least {CLIENT_IDLE_MS_MIN} ms")
        hostname = request.hostname or ""
        names_host = hostname.startswith(_HOST_PREFIX)
        self.host = self._broker.virtual_host(hostname.removeprefix(_HOST_PREFIX) if names_host else "/")
        self.channel_max = min(request.channel_max, CHANNEL_MAX)
        self.frame_bytes_max = min(request.max_frame_size, FRAME_BYTES_MAX)
        self.is_complete = True
