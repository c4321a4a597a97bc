"""The broker's side of AMQP 0-9-1, 0-9 and 0-8.

channel's loop:  LoginLimits, VersionNegotiator, then CommandDecoder, HeartbeatHandler
core's loop:     Connection -> AmqpChannel -> Definitions, Publisher, Deliveries, Transaction
"""

from qmesh.protocols.amqp09.server.codec import AmqpCodec
from qmesh.protocols.amqp09.server.server import AmqpServer

__all__ = ["AmqpCodec", "AmqpServer"]
