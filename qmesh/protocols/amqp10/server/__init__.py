"""Maps AMQP 1.0 onto the core."""

from qmesh.protocols.amqp10.server.codec import Amqp10Codec
from qmesh.protocols.amqp10.server.server import Amqp10Server

__all__ = ["Amqp10Codec", "Amqp10Server"]
