"""Assembles the pipeline of each connection."""

from qmesh.broker import Broker
from qmesh.net import ChannelPipeline
from qmesh.protocols.amqp.negotiation import LOGIN_FRAME_BYTES_MAX
from qmesh.protocols.amqp09.handlers import CommandDecoder
from qmesh.protocols.amqp09.server.connection import Connection
from qmesh.protocols.amqp09.wire.decoder import Limits
from qmesh.protocols.amqp09.wire.dialects import DIALECT_BY_HEADER


def install(broker: Broker, header: bytes, pipeline: ChannelPipeline) -> None:
    dialect = DIALECT_BY_HEADER[header]
    decoding = CommandDecoder(dialect, Limits(LOGIN_FRAME_BYTES_MAX, broker.settings.message_bytes_max))
    connection = Connection(broker, pipeline.channel, dialect, decoding.decoder)
    pipeline.add_last(decoding).add_last(connection, loop=broker.loop)
