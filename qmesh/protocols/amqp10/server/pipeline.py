"""Assembles the pipeline of each connection."""

from typing import Any

from qmesh.broker import Broker
from qmesh.net import ByteToMessageDecoder, ChannelPipeline, HandlerContext
from qmesh.protocols.amqp10.server.connection import Connection
from qmesh.protocols.amqp10.wire.decoder import decode


def install(broker: Broker, header: bytes, pipeline: ChannelPipeline) -> None:
    pipeline.add_last(FrameDecoder(batch=True))
    pipeline.add_last(Connection(broker, pipeline.channel, header), loop=broker.loop)


class FrameDecoder(ByteToMessageDecoder):
    """Bad input is an `AmqpError` for `exception_caught`."""

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        position, self.needed = decode(data, start, out)
        return position
