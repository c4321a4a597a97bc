"""The open frames of both ends: the virtual host, and the limits."""

from qmesh.protocols.amqp.identity import OWN_PROPERTIES, RABBITMQ_VERSION
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition
from qmesh.protocols.amqp10.wire.frames import FRAME_BYTES_MAX, FRAME_BYTES_MIN
from qmesh.protocols.amqp10.wire.performatives import Open
from qmesh.protocols.amqp10.wire.values import Symbol

IDLE_SECONDS = 60
"""What clients are told. They are dropped after twice that, as 2.4.5 advises."""
CLIENT_IDLE_MS_MIN = 100
CONTAINER_ID = "qmesh"

# RabbitMQ's own clients refuse any other product, and compare `node` with a queue's leader.
_PROPERTIES = {"product": "RabbitMQ", "version": RABBITMQ_VERSION, "node": CONTAINER_ID, **OWN_PROPERTIES}
_HOST_PREFIX = "vhost:"


def our_open(channel_max: int) -> Open:
    return Open(
        container_id=CONTAINER_ID,
        max_frame_size=FRAME_BYTES_MAX,
        channel_max=channel_max,
        idle_time_out=IDLE_SECONDS * 1000,
        offered_capabilities=("ANONYMOUS-RELAY", "LINK_PAIR_V1_0"),
        properties={Symbol(name): value for name, value in _PROPERTIES.items()},
    )


def check_open(request: Open) -> None:
    if request.max_frame_size < FRAME_BYTES_MIN:
        raise AmqpError(Condition.INVALID_FIELD, f"max-frame-size must be at least {FRAME_BYTES_MIN}")
    if 0 < request.idle_time_out < CLIENT_IDLE_MS_MIN:
        raise AmqpError(Condition.INVALID_FIELD, f"idle-time-out must be 0, or at least {CLIENT_IDLE_MS_MIN} ms")


def virtual_host_of(request: Open) -> str:
    hostname = request.hostname or ""
    return hostname.removeprefix(_HOST_PREFIX) if hostname.startswith(_HOST_PREFIX) else "/"


def client_properties_of(request: Open) -> dict[str, str]:
    """The client's properties that are text, which is all that an operator reads."""
    texts = {str(name): str(value) for name, value in (request.properties or {}).items() if isinstance(value, str)}
    return {"connection_name": request.container_id, **texts}
