"""Assembles the pipeline of each connection."""

from qmesh.broker import Broker
from qmesh.net import ChannelPipeline
from qmesh.protocols.amqp.negotiation import LOGIN_FRAME_BYTES_MAX
from qmesh.protocols.amqp010.handlers import SegmentDecoder
from qmesh.protocols.amqp010.server.connection import Connection
from qmesh.protocols.amqp010.wire.decoder import Limits


def install(broker: Broker, header: bytes, pipeline: ChannelPipeline) -> None:
    small = LOGIN_FRAME_BYTES_MAX
    decoding = SegmentDecoder(Limits(small, broker.settings.message_bytes_max, segment_bytes_max=small))
    connection = Connection(broker, pipeline.channel, decoding.decoder)
    pipeline.add_last(decoding).add_last(connection, loop=broker.loop)
