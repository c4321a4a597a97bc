"""Assembles the pipeline of each connection."""

from typing import Any

from zope.interface import implementer

from qmesh.broker import Broker
from qmesh.net import ByteToMessageDecoder, ChannelPipeline, HandlerContext
from qmesh.protocols.amqp.negotiation import IVersionServer
from qmesh.protocols.amqp10.server.connection import Connection
from qmesh.protocols.amqp10.wire.decoder import decode


@implementer(IVersionServer)
class Amqp10Server:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def install(self, header: bytes, pipeline: ChannelPipeline) -> None:
        pipeline.add_last(FrameDecoder(batch=True))
        pipeline.add_last(Connection(self._broker, pipeline.channel, header), loop=self._broker.loop)


class FrameDecoder(ByteToMessageDecoder):
    """Bad input is an `AmqpError` for `exception_caught`."""

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        position, self.needed = decode(data, start, out)
        return position
