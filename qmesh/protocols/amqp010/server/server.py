"""Assembles the pipeline of each connection."""

from zope.interface import implementer

from qmesh.broker import Broker
from qmesh.net import ChannelPipeline
from qmesh.protocols.amqp.negotiation import LOGIN_FRAME_BYTES_MAX, IVersionServer
from qmesh.protocols.amqp010.handlers import SegmentDecoder
from qmesh.protocols.amqp010.server.connection import Connection
from qmesh.protocols.amqp010.wire.decoder import Limits


@implementer(IVersionServer)
class Amqp010Server:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def install(self, header: bytes, pipeline: ChannelPipeline) -> None:
        small = LOGIN_FRAME_BYTES_MAX
        decoding = SegmentDecoder(Limits(small, self._broker.settings.message_bytes_max, segment_bytes_max=small))
        connection = Connection(self._broker, pipeline.channel, decoding.decoder)
        pipeline.add_last(decoding).add_last(connection, loop=self._broker.loop)
